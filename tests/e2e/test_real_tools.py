"""A pretrained model calls a tool, gets its result and answers, through the official clients.

SLUICE_TEST_TOOL_MODEL names another model on the hub, such as HuggingFaceTB/SmolLM2-1.7B-Instruct.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from harness import hub_model
from serving import serve

MODEL = os.environ.get("SLUICE_TEST_TOOL_MODEL", "ibm-granite/granite-3.1-1b-a400m-instruct")
TOOL = {"name": "get_weather", "description": "Get the weather in a city."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"Paris": "17 degrees", "Oslo": "4 degrees", "Rome": "26 degrees"}
SETTINGS = {"model": "any", "max_tokens": 80, "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def server():
    with serve(hub_model(MODEL), "--budget", "4G") as running:
        yield running


def openai_loop(server, question, streamed):
    """Returns the cities that the model asked about, and its answer."""
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]

    def ask(messages):
        with openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0) as client:
            if not streamed:
                return client.chat.completions.create(messages=messages, tools=tools, **SETTINGS).choices[0]
            with client.chat.completions.stream(messages=messages, tools=tools, **SETTINGS) as stream:
                return stream.get_final_completion().choices[0]

    messages = [{"role": "user", "content": question}]
    first = ask(messages)
    assert first.finish_reason == "tool_calls", first
    calls = first.message.tool_calls
    cities = [json.loads(call.function.arguments)["city"] for call in calls]
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": WEATHER[city]}
        for call, city in zip(calls, cities, strict=True)
    ]
    last = ask([*messages, first.message, *results])
    assert last.finish_reason == "stop", last
    return cities, last.message.content


def anthropic_loop(server, question, streamed):
    tools = [TOOL | {"input_schema": SCHEMA}]

    def ask(messages):
        with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
            if not streamed:
                return client.messages.create(messages=messages, tools=tools, **SETTINGS)
            with client.messages.stream(messages=messages, tools=tools, **SETTINGS) as stream:
                return stream.get_final_message()

    messages = [{"role": "user", "content": question}]
    first = ask(messages)
    assert first.stop_reason == "tool_use", first
    calls = [block for block in first.content if block.type == "tool_use"]
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": WEATHER[call.input["city"]]}
        for call in calls
    ]
    last = ask(
        [*messages, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    )
    assert last.stop_reason == "end_turn", last
    return [call.input["city"] for call in calls], last.content[0].text


LOOPS = [(loop, streamed) for loop in (openai_loop, anthropic_loop) for streamed in (False, True)]


@pytest.fixture(scope="module")
def outcomes(server):
    """The loops run at once, since a batch of four takes little longer than one reply."""
    with ThreadPoolExecutor(len(LOOPS)) as pool:
        question = "What is the weather in Paris?"
        return {(loop, streamed): pool.submit(loop, server, question, streamed) for loop, streamed in LOOPS}


@pytest.mark.parametrize(("loop", "streamed"), LOOPS)
def test_a_tool_loop(outcomes, loop, streamed):
    cities, answer = outcomes[loop, streamed].result()
    assert cities == ["Paris"]
    assert "17" in answer


@pytest.mark.skipif(os.environ.get("SLUICE_TEST_FULL") != "1", reason="SLUICE_TEST_FULL is not 1")
@pytest.mark.parametrize(("loop", "streamed"), [(openai_loop, False), (anthropic_loop, True)])
def test_two_calls_at_once(server, loop, streamed):
    cities, answer = loop(server, "Compare the weather of Oslo and Rome.", streamed)
    assert cities == ["Oslo", "Rome"]
    assert "4" in answer and "26" in answer
