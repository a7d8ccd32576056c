"""gpt-oss, as in ggml-org's files: MXFP4 experts, and Q8_0 for the other matrices."""

from collections.abc import Iterator

import numpy as np

from .blocks import MXFP4, Q8_0
from .gguf_file import Keys, Tensor
from .weights import SHARPNESS, Weights, norm, vector

EXPERTS_RMS, ATTENTION_RMS = 0.55, 0.8
WINDOW = 128
YARN_FACTOR = 32.0
YARN_AMPLITUDE = 1 + 0.1 * np.log(YARN_FACTOR)  # of queries and of keys


class GptOss(Weights):
    architecture = "gpt-oss"
    file_type = 38
    embedding_dtype = output_dtype = Q8_0

    def settings(self) -> Keys:
        return self.common_settings(131072, self.shape.intermediate_size, 1.5e5, 1e-5) | {
            "attention.sliding_window": WINDOW,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": YARN_FACTOR,
            "rope.scaling.original_context_length": 4096,
        }

    def state_bytes(self, tokens: int) -> int:
        return self.shape.layers // 2 * (tokens + min(tokens, WINDOW)) * self.kv_bytes_per_token()

    def matrices(self, i: int) -> Iterator[Tensor]:
        s = self.shape
        q, kv = s.heads * s.head_dim, s.kv_heads * s.head_dim
        yield self.matrix("attn_q", Q8_0, s.hidden_size, np.full(q, SHARPNESS / YARN_AMPLITUDE**2))
        yield self.projection("attn_k", kv, Q8_0)
        yield self.projection("attn_v", kv, Q8_0)
        yield self.matrix("attn_output", Q8_0, q, self.mixer_gain(i, ATTENTION_RMS))
        yield self.router(i)
        yield from self.mlp("_exps", MXFP4, self.down_gain(i, EXPERTS_RMS), s.experts, MXFP4)

    def layer(self, i: int) -> Iterator[Tensor]:
        yield norm("attn_norm.weight", self.shape.hidden_size)
        yield vector("attn_sinks.weight", self.normal(self.shape.heads))
        yield norm("post_attention_norm.weight", self.shape.hidden_size)
        for matrix in self.matrices(i):
            yield matrix
            yield vector(matrix.name.replace(".weight", ".bias"), self.normal(*matrix.dims[:0:-1]) * 1e-3)
