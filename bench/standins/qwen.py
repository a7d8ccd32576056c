"""Qwen3, dense or with experts, and Qwen3.5's hybrid with experts. Both in Q4_K_M."""

from collections.abc import Iterator

import numpy as np

from .blocks import Q4_K
from .gguf_file import Keys, Tensor
from .weights import BACKGROUND, SHARPNESS, Weights, norm, q4_k_m_dtype, vector

EXPERTS_RMS, GATED_ATTENTION_RMS, DELTA_RMS = 0.27, 0.42, 0.6
ATTENTION_PERIOD, CONV_KERNEL, KEY_HEADS, VALUE_HEADS, DELTA_HEAD_DIM = 4, 4, 16, 32, 128
VALUE_DIM = VALUE_HEADS * DELTA_HEAD_DIM
CONV_DIM = 2 * KEY_HEADS * DELTA_HEAD_DIM + VALUE_DIM


class Qwen3(Weights):
    @property
    def architecture(self) -> str:
        return "qwen3moe" if self.shape.experts else "qwen3"

    def settings(self) -> Keys:
        return self.common_settings(40960, self.shape.intermediate_size * (self.shape.active or 1), 1e6)

    def state_bytes(self, tokens: int) -> int:
        return self.shape.layers * tokens * self.kv_bytes_per_token()

    def attention(
        self, i: int, gain: np.ndarray, gated: bool = False, sharpness: float = 1
    ) -> Iterator[Tensor]:
        s = self.shape
        q, kv = s.heads * s.head_dim, s.kv_heads * s.head_dim
        yield self.projection("attn_q", 2 * q if gated else q)
        yield self.projection("attn_k", kv)
        yield self.projection("attn_v", kv, q4_k_m_dtype(i, s.layers))
        yield norm("attn_q_norm.weight", s.head_dim, sharpness)
        yield norm("attn_k_norm.weight", s.head_dim)
        yield self.matrix("attn_output", Q4_K, q, gain)

    def feed_forward(self, i: int) -> Iterator[Tensor]:
        s = self.shape
        if s.experts:
            yield self.router(i)
        yield from self.mlp(
            "_exps" if s.experts else "", q4_k_m_dtype(i, s.layers), self.down_gain(i, EXPERTS_RMS), s.experts
        )

    def layer(self, i: int) -> Iterator[Tensor]:
        yield norm("attn_norm.weight", self.shape.hidden_size)
        yield from self.attention(i, np.full(self.shape.hidden_size, BACKGROUND))
        yield norm("ffn_norm.weight", self.shape.hidden_size)
        yield from self.feed_forward(i)


class Qwen35Moe(Qwen3):
    architecture = "qwen35moe"

    def settings(self) -> Keys:
        return self.common_settings(262144, self.shape.intermediate_size, 1e7) | {
            "expert_shared_feed_forward_length": self.shape.intermediate_size,
            "full_attention_interval": ATTENTION_PERIOD,
            "rope.dimension_count": self.shape.head_dim // 4,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": CONV_KERNEL,
            "ssm.state_size": DELTA_HEAD_DIM,
            "ssm.group_count": KEY_HEADS,
            "ssm.time_step_rank": VALUE_HEADS,
            "ssm.inner_size": VALUE_DIM,
        }

    def state_bytes(self, tokens: int) -> int:
        attending = self.shape.layers // ATTENTION_PERIOD
        recurrent = 4 * (VALUE_DIM * DELTA_HEAD_DIM + (CONV_KERNEL - 1) * CONV_DIM)
        return attending * tokens * self.kv_bytes_per_token() + (self.shape.layers - attending) * recurrent

    def gated_deltanet(self, i: int) -> Iterator[Tensor]:
        yield self.projection("attn_qkv", CONV_DIM, q4_k_m_dtype(i, self.shape.layers))
        yield self.projection("attn_gate", VALUE_DIM)
        yield self.projection("ssm_alpha", VALUE_HEADS)
        yield self.projection("ssm_beta", VALUE_HEADS)
        yield vector("ssm_a", -np.geomspace(0.01, 1, VALUE_HEADS))
        yield vector("ssm_dt.bias", np.zeros(VALUE_HEADS))
        yield vector("ssm_conv1d.weight", self.normal(CONV_DIM, CONV_KERNEL) / CONV_KERNEL**0.5)
        yield norm("ssm_norm.weight", DELTA_HEAD_DIM)
        yield self.matrix("ssm_out", Q4_K, VALUE_DIM, self.mixer_gain(i, DELTA_RMS))

    def layer(self, i: int) -> Iterator[Tensor]:
        s = self.shape
        yield norm("attn_norm.weight", s.hidden_size)
        if (i + 1) % ATTENTION_PERIOD:
            yield from self.gated_deltanet(i)
        else:
            yield from self.attention(i, self.mixer_gain(i, GATED_ATTENTION_RMS), True, SHARPNESS)
        yield norm("post_attention_norm.weight", s.hidden_size)
        yield from self.feed_forward(i)
        yield vector("ffn_gate_inp_shexp.weight", self.normal(s.hidden_size) / s.hidden_size**0.5)
        yield from self.mlp("_shexp", q4_k_m_dtype(i, s.layers), np.full(s.hidden_size, BACKGROUND))
