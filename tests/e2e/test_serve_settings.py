"""Other servers' names for a request's settings: each is honoured, or refused if it would do something."""

import json

import pytest
from scripted import HELLO
from serving import CHAT, COMPLETIONS, CONVERSATIONAL, MESSAGES, RESPONSES, body_for, serve

ROUTES = [COMPLETIONS, *CONVERSATIONAL]

# A value that does nothing, and one that would.
LACKED = {
    "grammar": ("", 'root ::= "yes"'),
    "json_schema": (None, {}),
    "response_format": ({"type": "text"}, {"type": "json_object"}),
    "guided_json": (None, {"type": "object"}),
    "guided_regex": (None, "a+"),
    "guided_choice": ([], ["a"]),
    "guided_grammar": ("", "start: /a/"),
    "structured_outputs": ({}, {"choice": ["a"]}),
    "format": ("", "json"),
    "logit_bias": ([], {"7": -100}),
    "bad_words": ([], ["a"]),
    "allowed_token_ids": (None, [1]),
    "stop_token_ids": ([], [1]),
    "typical_p": (1, 0.9),
    "tfs_z": (1.0, 0.9),
    "top_a": (0, 0.1),
    "top_n_sigma": (-1, 1),
    "xtc_probability": (0, 0.5),
    "dry_multiplier": (0.0, 0.8),
    "dynatemp_range": (0, 0.5),
    "mirostat": (0, 2),
    "adaptive_target": (-1, 0),
    "min_keep": (0, 2),
    "samplers": (
        ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "temperature"],
        ["temperature", "min_p"],
    ),
    "ignore_eos": (False, True),
    "min_tokens": (0, 5),
    "n_cmpl": (1, 2),
    "n_probs": (0, 3),
    "n_indent": (0, 4),
    "t_max_predict_ms": (-1, 100),
    "reasoning_budget_tokens": (-1, 100),
    "use_beam_search": (False, True),
    "include_stop_str_in_output": (False, True),
    "skip_special_tokens": (True, False),
    "truncate_prompt_tokens": (None, 10),
    "lora": ([], [{"id": 0, "scale": 1}]),
    "chat_template": (None, "{{ messages }}"),
    "web_search_options": (None, {}),
    "mcp_servers": ([], [{"name": "a"}]),
}
ONLY_TUNING = {"mirostat_tau": 5, "dry_base": 1.75, "xtc_threshold": 0.1, "repeat_last_n": 64, "n_keep": 0}


def generated(reply):
    return reply["usage"].get("completion_tokens") or reply["usage"]["output_tokens"]


@pytest.mark.parametrize("path", ROUTES)
def test_what_is_lacking_is_refused_by_name_unless_it_does_nothing(server, path):
    body = body_for(path, "<|hello|>")
    neutral = {key: values[0] for key, values in LACKED.items()} | ONLY_TUNING | {"repeat_penalty": 1}
    reply = server.reply(path, body | neutral)
    assert (HELLO in json.dumps(reply), reply["x_sluice"]["warnings"]) == (True, [])
    for key, (_, value) in LACKED.items():
        assert key in server.refusal(path, body | neutral | {key: value})["message"]
    assert "mirostat" in server.refusal(path, body | {"options": {"mirostat": 1}})["message"]
    assert "repeat_last_n" in server.refusal(path, body | neutral | {"presence_penalty": -1})["message"]
    assert (
        "add_special" in server.refusal(path, body | {"add_special_tokens": path != COMPLETIONS})["message"]
    )


@pytest.mark.parametrize("path", ROUTES)
def test_every_name_of_the_limit_and_the_stops(server, path):
    body = body_for(path, "<|hello|>")
    names = ["max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict"]
    for limit in [
        *({name: 2} for name in names),
        {"options": {"num_predict": 2}},
        {"max_tokens": 2, "n_predict": -1},
    ]:
        assert generated(server.reply(path, body | limit)) == 2, limit
    for stop in ({"stop": ", how"}, {"stop_sequences": [", how"]}, {"options": {"stop": [", how"]}}):
        assert '"Hello there"' in json.dumps(server.reply(path, body | stop))


@pytest.mark.parametrize("path", ROUTES)
def test_a_limit_of_minus_one_is_none(server, path):
    body = body_for(path, "<|long|>" if path == COMPLETIONS else "@long")
    whole = generated(server.reply(path, body | {"max_tokens": 1000}))
    assert whole > 16
    for key in ("max_output_tokens" if path == RESPONSES else "max_tokens", "n_predict"):
        assert generated(server.reply(path, body | {key: -1})) == whole


def test_other_names_sample_alike(tiny):
    usual = {"temperature": 1.0, "seed": 3}
    with serve(tiny) as server:

        def text(**settings):
            return server.reply(COMPLETIONS, {"prompt": " the gate the gate"} | settings)["choices"][0][
                "text"
            ]

        plain, penalized = text(**usual), text(**usual, repetition_penalty=5)
        assert plain != penalized
        assert text(**usual, repeat_penalty=5) == text(options=usual | {"repeat_penalty": 5}) == penalized
        assert text(**usual, repeat_penalty=5, repetition_penalty=1, repeat_last_n=-1) == penalized
        assert text(**usual, repeat_penalty=5, repeat_last_n=0) == plain
        assert text(**usual, repeat_penalty=5, repeat_last_n=1000) == penalized
        assert text(**usual, repeat_penalty=5, repeat_last_n=1) != penalized
        assert text(**usual, do_sample=False) == text(temperature=0) != plain


@pytest.mark.parametrize(
    ("path", "settings", "warned"),
    [
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, ["budget_tokens"]),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 99}, "max_tokens": 100}, []),
        (
            MESSAGES,
            {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}},
            [],
        ),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, ["compact_20260112"]),
        (RESPONSES, {"text": {"verbosity": "low"}}, ["verbosity"]),
        (CHAT, {"verbosity": "medium"}, []),
    ],
)
def test_hints_that_agents_send_are_not_refused(server, path, settings, warned):
    warnings = server.reply(path, body_for(path, "hi") | settings)["x_sluice"]["warnings"]
    assert [warning.split("'")[1] for warning in warnings] == warned
