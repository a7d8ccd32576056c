"""A running `sluice serve`, and plain HTTP to it."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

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


def body_for(path, text, limit=None, **more):
    """The user's one message, and the usual tools, in a route's dialect."""
    messages = [{"role": "user", "content": text}]
    forms = {
        COMPLETIONS: {"prompt": text},
        CHAT: {"messages": messages, "tools": [{"type": "function", "function": tool} for tool in TOOLS]},
        RESPONSES: {"input": messages, "tools": [{"type": "function"} | tool for tool in TOOLS]},
        MESSAGES: {
            "messages": messages,
            "tools": [
                {"name": t["name"], "description": t.get("description"), "input_schema": t.get("parameters")}
                for t in TOOLS
            ],
        },
    }
    return (
        forms[path]
        | ({"max_output_tokens" if path == RESPONSES else "max_tokens": limit} if limit else {})
        | more
    )


def nonce():
    """Text that no prefix cache has seen."""
    return uuid.uuid4().hex


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def events_of(response):
    for line in response:
        if line.startswith(b"data: "):
            yield "[DONE]" if line == b"data: [DONE]\n" else json.loads(line[6:])


class Server:
    def __init__(self, process, log):
        self.process, self.log_path = process, log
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
        connection.request(method or ("GET" if body is None else "POST"), path, payload, headers or {})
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
def serve(*flags, program=SLUICE, env=None):
    """It must end cleanly, unless the test has ended it. Prefixes go to disk only in a --cache-dir."""
    flags = [*map(str, flags), "--port", "0"] + ([] if "--cache-dir" in flags or env else ["--no-disk-cache"])
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [program, "serve", *flags], stdin=subprocess.DEVNULL, stderr=log, env=os.environ | (env or {})
        )
        try:
            server = Server(process, Path(log.name))
            yield server
            if process.poll() is None:
                server.stop()
        finally:
            process.kill()
            process.wait()
