#!/usr/bin/env python3
"""CPU time and peak memory of reading text and headers, at a usual size and at ten times it.

It needs GNU time, and a build with -DSLUICE_TESTS=ON. Figures are those above an input of the smallest size.
"""

import json
import random
import resource
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import BUILD, make_parser, markdown_table, safetensors_header
from standin import tokenizer
from standins.gguf_file import write_gguf

Job = tuple[list[str | Path], str]  # a program in the build with its arguments, and its input

TEMPLATE = (
    "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)
VOCABULARY = 20_000
HI = {"role": "user", "content": "Hi"}


def words(count: int) -> str:
    """Returns random words of one token each."""
    choose = random.Random(count).choices
    return "".join(" " + "".join(choose("abcdefghijklmnopqrstuvwxyz", k=3)) for _ in range(count))


def tool(number: int) -> dict[str, Any]:
    properties = {f"p{i}": {"type": "string", "description": words(10)} for i in range(8)}
    schema = {"type": "object", "properties": properties}
    return {
        "type": "function",
        "function": {"name": f"f{number}", "description": words(100), "parameters": schema},
    }


@dataclass
class Inputs:
    folder: Path
    template: str

    def turn(self, template: str = "", **request: Any) -> Job:
        path = self.folder / "vocabulary.gguf"
        keys = tokenizer(VOCABULARY) | {"tokenizer.chat_template": template or self.template}
        with path.open("wb") as file:
            write_gguf(file, keys, [])
        return ["tests/chat_turn", path], json.dumps({"messages": [HI]} | request)

    def prompt(self, count: int) -> Job:
        return self.turn(messages=[{"role": "user", "content": words(count)}])

    def messages(self, count: int) -> Job:
        call = {"id": "a", "function": {"name": "f0", "arguments": json.dumps({"p0": words(20)})}}
        four = [
            {"role": "user", "content": words(100)},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": words(200)},
            {"role": "assistant", "content": words(100)},
        ]
        return self.turn(messages=[*four * (count // 4), HI], tools=[tool(0)])

    def tools(self, count: int) -> Job:
        return self.turn(tools=[tool(i) for i in range(count)])

    def reply(self, marker: str, text: str) -> Job:
        """Parses a reply four bytes at a time. A marker in the template selects the tool-call format."""
        return self.turn(TEMPLATE + f"{{# {marker} #}}", tools=[tool(0)], reply=text, step=4)

    def json_call(self, count: int) -> Job:
        call = {"name": "f0", "arguments": {"p0": words(count // 2), "p1": list(range(count // 4))}}
        return self.reply("", f"<tool_call>{json.dumps(call)}</tool_call>")

    def xml_call(self, count: int) -> Job:
        return self.reply("<function=", f"<function=f0><parameter=p0>{words(count)}</parameter></function>")

    def tensors(self, count: int) -> Job:
        """Opens a checkpoint that has a tensor for each matrix of each expert, in 60 layers."""
        layers, experts, width = 60, max(count // 180, 1), 32
        config = {"model_type": "mixtral", "num_hidden_layers": layers, "num_local_experts": experts}
        config |= {"hidden_size": width, "intermediate_size": width, "num_experts_per_tok": 1}
        config |= {"num_attention_heads": 1, "num_key_value_heads": 1}
        square = [f"self_attn.{part}_proj" for part in "qkvo"]
        square += [f"block_sparse_moe.experts.{e}.w{w}" for e in range(experts) for w in (1, 2, 3)]
        layer = {name: [width, width] for name in square} | {"block_sparse_moe.gate": [experts, width]}
        layer |= {"input_layernorm": [width], "post_attention_layernorm": [width]}
        shapes = {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
        shapes |= {"model.embed_tokens": [2, width], "model.norm": [width], "lm_head": [2, width]}
        header, size = safetensors_header({f"{name}.weight": shape for name, shape in shapes.items()}, "BF16")
        with (self.folder / "model.safetensors").open("wb") as file:
            file.write(header)
            file.truncate(len(header) + size)
        (self.folder / "config.json").write_text(json.dumps(config))
        (self.folder / "tokenizer.json").write_text('{"model": {"vocab": {"a": 0}, "merges": []}}')
        return ["sluice", "generate", self.folder, "--raw", "--max-tokens", "1", "--threads", "1"], "a"


CASES: dict[str, tuple[Callable[[Inputs, int], Job], int]] = {
    "Tokens in one message": (Inputs.prompt, 20_000),
    "Messages": (Inputs.messages, 100),
    "Tools": (Inputs.tools, 20),
    "Pieces of a streamed call in JSON": (Inputs.json_call, 3_000),
    "Pieces of a streamed call in XML": (Inputs.xml_call, 3_000),
    "Tensors, to the first token": (Inputs.tensors, 6_000),
}


def measure(build: Path, job: Job, runs: int) -> tuple[float, float]:
    """Returns the least milliseconds and MiB. A child's peak RSS starts at its parent's, so the program is
    started by GNU time, which is small."""
    (program, *arguments), text = job
    figures = []
    for _ in range(runs):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command = ["/usr/bin/time", "-f", "%M", build / program, *arguments]
        done = subprocess.run(command, input=text.encode(), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        if done.returncode:
            raise SystemExit(done.stderr.decode())
        seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        figures.append((1000 * seconds, int(done.stderr.split()[-1]) / 1024))
    return min(time for time, _ in figures), min(memory for _, memory in figures)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--build", type=Path, default=BUILD)
    parser.add_argument("--template", type=Path, help="a model's chat template, in place of a plain one")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    template = args.template.read_text() if args.template else TEMPLATE
    print(markdown_table(["Input", "Size", "ms", "MiB", "Ten times", "ms", "MiB"], []), end="")
    for name, (make, size) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            inputs = Inputs(Path(folder), template)
            least_time, least_memory = measure(args.build, make(inputs, 1), args.runs)
            cells = [name]
            for count in (size, 10 * size):
                time, memory = measure(args.build, make(inputs, count), args.runs)
                cells += [
                    f"{count:,}",
                    f"{max(time - least_time, 0):,.0f}",
                    f"{max(memory - least_memory, 0):.1f}",
                ]
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
