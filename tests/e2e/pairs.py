"""Holds a run with speculation against one without."""

import json

from generation import SAMPLED, generate
from tiny_tokenizer import prompt_of

# The reply crosses into a second page of keys and values, and drafts go on into a third and a fourth.
REQUEST = ("--raw", "--prompt", prompt_of(50), "--max-tokens", 80)
BASELINE = ("--mode", "baseline")
PENALTIES = ("--repetition-penalty", 1.3, "--presence-penalty", 0.4, "--frequency-penalty", 0.3)
PENALISED = (*SAMPLED, "--top-p", 0.95, "--min-p", 0.01, *PENALTIES)
SAMPLINGS = {"greedy": ("--temperature", 0), "penalised": PENALISED}


class Pair:
    def __init__(self, model, drafter):
        self.model, self.drafter, self.baselines = model, drafter, {}

    def baseline(self, request):
        if request not in self.baselines:
            self.baselines[request] = generate(self.model, *REQUEST, *request, *BASELINE)
        return self.baselines[request]

    def run(self, request, policy):
        return generate(self.model, *REQUEST, *request, "--drafter", self.drafter, *policy)

    def check(self, request, policy):
        plain, result = self.baseline(request), self.run(request, policy)
        assert (result.tokens, result.text) == (plain.tokens, plain.text)
        assert result.logits.tobytes() == plain.logits.tobytes()
        assert result.metrics["finish_reason"] == plain.metrics["finish_reason"]
        return result


def passes_of(folder):
    return [json.loads(line) for line in (folder / "passes").read_text().splitlines()]
