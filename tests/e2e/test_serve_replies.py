"""The memory of replies that are long, many or slowly read. None is lost for another's sake."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from generation import plan
from serving import CHAT, COMPLETIONS, body_for, events_of, eventually, serve


def scored(tokens, **more):
    return body_for(CHAT, "@forever", tokens, logprobs=True, top_logprobs=20, tools=[], **more)


def chosen(choices):
    return [
        entry["token"] for choice in choices for entry in (choice["logprobs"] or {"content": []})["content"]
    ]


@pytest.fixture(scope="module")
def tight(scripted_model):
    """Its weights have next to no room to give, so replies have little but the 11M of request memory."""
    budget = plan(scripted_model, "--tokens", 6000)["smallest_budget"] + (22 << 20)
    with serve(scripted_model, "--budget", f"{budget}B") as server:
        yield server


def test_whole_replies_that_fit_one_at_a_time_all_come(tight):
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: tight.reply(CHAT, scored(1000)), range(4)))
    assert [len(chosen(reply["choices"])) for reply in replies] == [1000] * 4


def test_a_whole_reply_takes_from_the_weights_what_the_request_memory_lacks(server):
    before = server.reply("/engine")["memory"]["other"]
    assert len(chosen(server.reply(CHAT, scored(2500))["choices"])) == 2500
    eventually(lambda: server.reply("/engine")["memory"]["other"] == before)


def test_a_whole_reply_that_cannot_fit_alone_is_not_told_to_try_again(tight):
    assert "stream it, or raise the budget" in tight.refusal(CHAT, scored(5000), status=413)["message"]


def test_a_stream_gives_back_what_it_has_sent(tight):
    choices = [event["choices"][0] for event in tight.stream(CHAT, scored(3000))[:-1]]
    assert choices[-1]["finish_reason"] == "length"
    assert "".join(chosen(choices)) == "".join(choice["delta"].get("content", "") for choice in choices)
    assert len(chosen(choices)) == 3000


def test_streams_that_are_read_late_are_whole_and_come_in_slices(tight):
    body = {"prompt": "<|forever|>", "max_tokens": 2000, "logprobs": 20, "stream": True}
    before = tight.metric("generated_tokens_total")
    with contextlib.ExitStack() as stack:
        responses = [stack.enter_context(tight.open(COMPLETIONS, body)) for _ in range(4)]
        eventually(lambda: tight.metric("generated_tokens_total") == before + 8000)
        for response in responses:
            choices = [event["choices"][0] for event in list(events_of(response))[:-1]]
            assert sum(len(choice["logprobs"]["tokens"]) for choice in choices) == 2000
            assert max(len(json.dumps(choice)) for choice in choices) < 16 << 10


def test_a_reply_is_paused_while_an_upload_holds_its_memory(tight):
    """Each upload holds twice what has come of it."""
    with contextlib.ExitStack() as uploads, ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            upload = tight.send(CHAT, bytes(1_500_000), {"Content-Length": "2000000"})
            uploads.callback(upload.close)
        eventually(lambda: tight.ask(CHAT, scored(1, padding="x" * 1_000_000))[0] == 429)
        reply = pool.submit(tight.reply, CHAT, scored(1500))
        eventually(lambda: tight.health()["waiting"] == 1 and tight.metric("kv_bytes") > 1500 * 128)
        assert not reply.done()
        uploads.close()
        assert len(chosen(reply.result()["choices"])) == 1500
