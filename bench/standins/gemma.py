"""Gemma 4 with experts, in Q4_K_M.

Its output is its embedding, which alone would make every token follow itself. So a token's embedding also
holds its successor's identity, and the last layer's MLP moves that to where the output reads.
"""

from collections.abc import Iterator

import numpy as np

from .blocks import Q4_K, Q6_K, Q8_0, quantize
from .gguf_file import Keys, Tensor
from .weights import IDENTITY, SHARPNESS, Weights, mixed, norm, vector

MLP_WIDTH, WINDOW, GLOBAL_PERIOD, GLOBAL_KV_HEADS, GLOBAL_HEAD_SIZE = 2112, 1024, 6, 2, 512
SUCCESSOR = slice(-256, None)


def slides(layer: int) -> bool:
    return (layer + 1) % GLOBAL_PERIOD != 0


def chosen(name: str, kind: int, rows: np.ndarray) -> Tensor:
    return Tensor(name + ".weight", rows.shape[::-1], kind, lambda: iter([quantize(kind, rows)]))


class Gemma4(Weights):
    architecture = "gemma4"

    def settings(self) -> Keys:
        s = self.shape
        pattern = [slides(i) for i in range(s.layers)]
        keys = self.common_settings(262144, MLP_WIDTH, 1e6)
        for name in "attention.key_length", "attention.value_length", "rope.dimension_count":
            keys |= {name: GLOBAL_HEAD_SIZE, name + "_swa": s.head_size}
        return keys | {
            "attention.head_count_kv": [s.kv_heads if each else GLOBAL_KV_HEADS for each in pattern],
            "attention.sliding_window": WINDOW,
            "attention.sliding_window_pattern": pattern,
            "attention.shared_kv_layers": 0,
            "embedding_length_per_layer_input": 0,
            "final_logit_softcapping": 30.0,
            "rope.freq_base_swa": 1e4,
        }

    def state_bytes(self, tokens: int) -> int:
        window = min(tokens, WINDOW) * self.token_bytes()
        whole = tokens * 4 * GLOBAL_KV_HEADS * GLOBAL_HEAD_SIZE
        return sum(window if slides(i) else whole for i in range(self.shape.layers))

    def embedding_rows(self) -> Iterator[np.ndarray]:
        successor = np.argsort(self.predecessor)
        for tokens, rows in zip(self.token_chunks(), super().embedding_rows(), strict=True):
            rows[:, SUCCESSOR] = self.identity[successor[tokens]]
            yield rows

    def ends(self) -> Iterator[Tensor]:
        reading = np.zeros(self.shape.width)
        reading[IDENTITY] = 0.03
        yield vector("output_norm.weight", reading)
        pairs = np.arange(GLOBAL_HEAD_SIZE // 2)
        yield vector("rope_freqs.weight", np.where(pairs < len(pairs) // 4, 1, 1e30))
        yield self.table("token_embd.weight", Q6_K, self.embedding_rows())

    def post_norm(self, name: str, gain: np.ndarray) -> Tensor:
        """The engine scales the embedding by the root of the width, so what is added to it has to match."""
        return vector(name, gain * self.shape.width**0.5)

    def attention(self, i: int) -> Iterator[Tensor]:
        s = self.shape
        size, kv_heads = (s.head_size, s.kv_heads) if slides(i) else (GLOBAL_HEAD_SIZE, GLOBAL_KV_HEADS)
        yield self.inward("attn_q", s.heads * size)
        yield self.inward("attn_k", kv_heads * size)
        if slides(i):
            yield self.inward(
                "attn_v", kv_heads * size, mixed(i - i // GLOBAL_PERIOD, s.layers - s.layers // GLOBAL_PERIOD)
            )
        yield norm("attn_q_norm.weight", size, SHARPNESS / size**0.5)
        yield norm("attn_k_norm.weight", size)
        yield self.matrix("attn_output", Q4_K, s.heads * size, np.ones(s.width))
        yield self.post_norm("post_attention_norm.weight", self.mixer_gain(i, 1))

    def dense_mlp(self, i: int) -> Iterator[Tensor]:
        yield self.matrix("ffn_down", mixed(i, self.shape.layers), MLP_WIDTH, np.ones(self.shape.width))
        yield self.inward("ffn_gate", MLP_WIDTH)
        yield self.inward("ffn_up", MLP_WIDTH)

    def moving_mlp(self) -> Iterator[Tensor]:
        """Over many random directions u, the sum of u * gelu(u . x) * (u . x) points along x."""
        directions = self.normal(MLP_WIDTH, 256) / 16
        inward, down = self.normal(2, MLP_WIDTH, self.shape.width) * 1e-3
        inward[:, SUCCESSOR] = down[:, IDENTITY] = directions
        yield chosen("ffn_down", Q8_0, down.T)
        yield chosen("ffn_gate", Q4_K, inward)
        yield chosen("ffn_up", Q4_K, inward)

    def layer(self, i: int) -> Iterator[Tensor]:
        s, last = self.shape, i == self.shape.layers - 1
        yield norm("attn_norm.weight", s.width)
        yield from self.attention(i)
        for name in "ffn_norm", "post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2":
            yield norm(name + ".weight", s.width)
        yield from self.moving_mlp() if last else self.dense_mlp(i)
        yield self.router(i)
        yield norm("ffn_gate_inp.scale", s.width, s.width**0.5)
        yield self.matrix("ffn_down_exps", mixed(i, s.layers), s.ffn, np.ones(s.width), s.experts)
        yield norm("ffn_down_exps.scale", s.experts)
        yield self.inward("ffn_gate_up_exps", 2 * s.ffn, stack=s.experts)
        gain = self.down_gain(i, 1)
        if last:
            gain[IDENTITY] = 2
        yield self.post_norm("post_ffw_norm.weight", gain)
        yield norm("layer_output_scale.weight", 1)
