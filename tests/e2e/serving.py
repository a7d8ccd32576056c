"""A running `sluice serve`, and plain HTTP to it."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

from generation import ONE_THREAD
from harness import SLUICE

WEATHER = {
    "name": "weather",
    "description": "The forecast",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}},
}
TOOLS = [WEATHER, {"name": "clock"}, {"name": "write"}]
CHAT, COMPLETIONS, RESPONSES, MESSAGES = (
    f"/v1/{name}" for name in ("chat/completions", "completions", "responses", "messages")
)
CONVERSATIONAL = [CHAT, RESPONSES, MESSAGES]
KEY = "open sesame"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


def body_for(path, text, limit=None, offered=TOOLS, **more):
    """The user's one message, and the usual tools, in the form of a route's API."""
    messages = [{"role": "user", "content": text}]
    forms = {
        COMPLETIONS: {"prompt": text},
        CHAT: {"messages": messages, "tools": [{"type": "function", "function": tool} for tool in offered]},
        RESPONSES: {"input": messages, "tools": [{"type": "function"} | tool for tool in offered]},
        MESSAGES: {
            "messages": messages,
            "tools": [
                {"name": t["name"], "description": t.get("description"), "input_schema": t.get("parameters")}
                for t in offered
            ],
        },
    }
    return (
        forms[path]
        | ({"max_output_tokens" if path == RESPONSES else "max_tokens": limit} if limit else {})
        | more
    )


def agent_turn(path, number):
    """Four messages: a question, a call, its result and an answer."""
    name, call, arguments = f"tool_{number % 10}", f"call{number:05}", {"path": f"src/{number}.c", "line": 7}
    result = f"Line {number} of the file says that the gate is open.\n" * 8
    function = {"name": name, "arguments": json.dumps(arguments)}
    middle = {
        CHAT: [
            {"role": "assistant", "tool_calls": [{"id": call, "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": call, "content": result},
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": call} | function,
            {"type": "function_call_output", "call_id": call, "output": result},
        ],
        MESSAGES: [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": call, "name": name, "input": arguments}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call, "content": result}]},
        ],
    }
    question, answer = f"What does file {number} say about the gate?", "It says that the gate is open."
    return [{"role": "user", "content": question}, *middle[path], {"role": "assistant", "content": answer}]


def agent_body(path, messages, tools):
    """A long conversation of an agent's, with that many messages before the last."""
    fields = {f"field_{n}": {"type": "string", "description": "What to look for. " * 3} for n in range(5)}
    tool = {
        "description": "Does one thing well. " * 20,
        "parameters": {"type": "object", "properties": fields},
    }
    body = body_for(path, "Go on.", offered=[{"name": f"tool_{n}"} | tool for n in range(tools)])
    history = [message for number in range(messages // 4) for message in agent_turn(path, number)]
    key = "input" if path == RESPONSES else "messages"
    return body | {key: history + body[key]}


def nonce():
    """Text that no prefix cache has seen."""
    return uuid.uuid4().hex


def eventually(condition, seconds=60, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return result


def own_home(folder, hub=None):
    """An environment with no models but those in folder/models, and no hub but the mock."""
    (folder / "models").mkdir(exist_ok=True)
    places = {"HOME": "", "HF_HOME": "hf", "HF_HUB_CACHE": "hf/hub", "XDG_CACHE_HOME": "cache"}
    places |= {"OLLAMA_MODELS": "ollama", "LLAMA_CACHE": "llama", "SLUICE_MODEL_DIRS": "models"}
    network = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"} if hub else {"HF_HUB_OFFLINE": "1"}
    return {name: str(folder / place) for name, place in places.items()} | network | {"no_proxy": "127.0.0.1"}


def events_of(response):
    for line in response:
        if line.startswith(b"data: "):
            yield "[DONE]" if line == b"data: [DONE]\n" else json.loads(line[6:])


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), 30)


def head(length, more=""):
    return f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n{more}\r\n".encode()


def status_of(connection):
    """None if the server has hung up."""
    with contextlib.suppress(ConnectionError):
        return int(line[9:12]) if (line := connection.recv(4096)) else None


class Server:
    def __init__(self, process, log, headers):
        self.process, self.log_path, self.headers = process, log, headers
        found = eventually(
            lambda: re.search(r"listening on (http://\S+:(\d+))", self.log()) or process.poll() is not None
        )
        assert process.poll() is None, self.log()
        self.url, self.port = found[1], int(found[2])

    def log(self):
        return self.log_path.read_text()

    def send(self, path, body=None, headers=None, method=None):
        """The connection, with the request sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        payload = json.dumps(body) if isinstance(body, dict) else body
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, payload, self.headers | (headers or {}))
        return connection

    @contextlib.contextmanager
    def open(self, *arguments, **options):
        with (
            contextlib.closing(self.send(*arguments, **options)) as connection,
            connection.getresponse() as response,
        ):
            yield response

    def ask(self, *arguments, **options):
        with self.open(*arguments, **options) as response:
            return response.status, json.loads(response.read())

    def reply(self, *arguments, **options):
        status, reply = self.ask(*arguments, **options)
        assert status == 200, reply
        return reply

    def refusal(self, *arguments, status=400, **options):
        found, reply = self.ask(*arguments, **options)
        assert found == status, reply
        return reply["error"]

    def stream(self, path, body):
        with self.open(path, body | {"stream": True}) as response:
            assert response.status == 200, response.read()
            return list(events_of(response))

    def health(self):
        return self.ask("/health")[1]

    def metric(self, name):
        with self.open("/metrics") as response:
            return float(re.search(rf"^sluice_{name} (\S+)$", response.read().decode(), re.M)[1])

    def assert_prompt(self, path, body, expected):
        """A raw prompt that is as long, and is all in the prefix cache, has the same tokens."""
        usage = self.reply(path, body)["usage"]
        count = usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
        raw = self.reply(COMPLETIONS, {"prompt": expected, "max_tokens": 1})["usage"]
        assert (raw["prompt_tokens"], raw["prompt_tokens_details"]["cached_tokens"]) == (count, count - 1)

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(60) == 0, self.log()


@contextlib.contextmanager
def serve(*flags, program=SLUICE, env=None, command="serve", admin=False):
    """It must end cleanly, unless the test has ended it. Prefixes go to disk only in a --cache-dir.

    With `admin` it has a key, which each request sends, so that they may load by path and download.
    """
    disk = [] if "--cache-dir" in flags or env else ["--no-disk-cache"]
    flags = [*map(str, (*ONE_THREAD, *flags)), "--port", "0", *disk, *(["--api-key", KEY] if admin else [])]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [program, command, *flags], stdin=subprocess.DEVNULL, stderr=log, env=os.environ | (env or {})
        )
        try:
            server = Server(process, Path(log.name), {"x-api-key": KEY} if admin else {})
            yield server
            if process.poll() is None:
                server.stop()
        finally:
            process.kill()
            process.wait()
