"""Gemma 4 with experts, in Q4_K_M.

Its output matrix is tied to its embedding, which alone would make every token follow itself. So a token's
embedding also holds its successor's identity, and the last layer's MLP moves that to where the output reads.
"""

from collections.abc import Iterator

import numpy as np

from .blocks import Q4_K, Q6_K, Q8_0, quantize
from .gguf_file import Keys, Tensor
from .weights import IDENTITY, SHARPNESS, Weights, norm, q4_k_m_dtype, vector

DENSE_MLP_SIZE, WINDOW, GLOBAL_PERIOD, GLOBAL_KV_HEADS, GLOBAL_HEAD_DIM = 2112, 1024, 6, 2, 512
SUCCESSOR = slice(-256, None)


def is_sliding(layer: int) -> bool:
    return (layer + 1) % GLOBAL_PERIOD != 0


def quantized_matrix(name: str, dtype: int, rows: np.ndarray) -> Tensor:
    return Tensor(name + ".weight", rows.shape[::-1], dtype, lambda: iter([quantize(dtype, rows)]))


class Gemma4(Weights):
    architecture = "gemma4"

    def settings(self) -> Keys:
        s = self.shape
        pattern = [is_sliding(i) for i in range(s.layers)]
        keys = self.common_settings(262144, DENSE_MLP_SIZE, 1e6)
        for name in "attention.key_length", "attention.value_length", "rope.dimension_count":
            keys |= {name: GLOBAL_HEAD_DIM, name + "_swa": s.head_dim}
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
        window = min(tokens, WINDOW) * self.kv_bytes_per_token()
        whole = tokens * 4 * GLOBAL_KV_HEADS * GLOBAL_HEAD_DIM
        return sum(window if is_sliding(i) else whole for i in range(self.shape.layers))

    def embedding_rows(self) -> Iterator[np.ndarray]:
        successor = np.argsort(self.predecessor)
        for tokens, rows in zip(self.token_chunks(), super().embedding_rows(), strict=True):
            rows[:, SUCCESSOR] = self.identity[successor[tokens]]
            yield rows

    def global_tensors(self) -> Iterator[Tensor]:
        reading = np.zeros(self.shape.hidden_size)
        reading[IDENTITY] = 0.03
        yield vector("output_norm.weight", reading)
        pairs = np.arange(GLOBAL_HEAD_DIM // 2)
        yield vector("rope_freqs.weight", np.where(pairs < len(pairs) // 4, 1, 1e30))
        yield self.table("token_embd.weight", Q6_K, self.embedding_rows())

    def post_norm(self, name: str, gain: np.ndarray) -> Tensor:
        """The engine scales the embedding by the root of the width, so what is added to it has to match."""
        return vector(name, gain * self.shape.hidden_size**0.5)

    def attention(self, i: int) -> Iterator[Tensor]:
        s = self.shape
        size, kv_heads = (s.head_dim, s.kv_heads) if is_sliding(i) else (GLOBAL_HEAD_DIM, GLOBAL_KV_HEADS)
        yield self.projection("attn_q", s.heads * size)
        yield self.projection("attn_k", kv_heads * size)
        if is_sliding(i):
            yield self.projection(
                "attn_v",
                kv_heads * size,
                q4_k_m_dtype(i - i // GLOBAL_PERIOD, s.layers - s.layers // GLOBAL_PERIOD),
            )
        yield norm("attn_q_norm.weight", size, SHARPNESS / size**0.5)
        yield norm("attn_k_norm.weight", size)
        yield self.matrix("attn_output", Q4_K, s.heads * size, np.ones(s.hidden_size))
        yield self.post_norm("post_attention_norm.weight", self.mixer_gain(i, 1))

    def dense_mlp(self, i: int) -> Iterator[Tensor]:
        yield self.matrix(
            "ffn_down", q4_k_m_dtype(i, self.shape.layers), DENSE_MLP_SIZE, np.ones(self.shape.hidden_size)
        )
        yield self.projection("ffn_gate", DENSE_MLP_SIZE)
        yield self.projection("ffn_up", DENSE_MLP_SIZE)

    def successor_mlp(self) -> Iterator[Tensor]:
        """Over many random directions u, the sum of u * gelu(u . x) * (u . x) points along x."""
        directions = self.normal(DENSE_MLP_SIZE, 256) / 16
        inward, down = self.normal(2, DENSE_MLP_SIZE, self.shape.hidden_size) * 1e-3
        inward[:, SUCCESSOR] = down[:, IDENTITY] = directions
        yield quantized_matrix("ffn_down", Q8_0, down.T)
        yield quantized_matrix("ffn_gate", Q4_K, inward)
        yield quantized_matrix("ffn_up", Q4_K, inward)

    def layer(self, i: int) -> Iterator[Tensor]:
        s, last = self.shape, i == self.shape.layers - 1
        yield norm("attn_norm.weight", s.hidden_size)
        yield from self.attention(i)
        for name in "ffn_norm", "post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2":
            yield norm(name + ".weight", s.hidden_size)
        yield from self.successor_mlp() if last else self.dense_mlp(i)
        yield self.router(i)
        yield norm("ffn_gate_inp.scale", s.hidden_size, s.hidden_size**0.5)
        yield self.matrix(
            "ffn_down_exps", q4_k_m_dtype(i, s.layers), s.intermediate_size, np.ones(s.hidden_size), s.experts
        )
        yield norm("ffn_down_exps.scale", s.experts)
        yield self.projection("ffn_gate_up_exps", 2 * s.intermediate_size, experts=s.experts)
        gain = self.down_gain(i, 1)
        if last:
            gain[IDENTITY] = 2
        yield self.post_norm("post_ffw_norm.weight", gain)
        yield norm("layer_output_scale.weight", 1)
