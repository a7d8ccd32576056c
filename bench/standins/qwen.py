"""Qwen3, dense or with experts, and Qwen3.5's hybrid with experts. Both in Q4_K_M."""

from collections.abc import Iterator

import numpy as np

from .blocks import Q4_K
from .gguf_file import Keys, Tensor
from .weights import BACKGROUND, SHARPNESS, Weights, mixed, norm, vector

EXPERTS_RMS, GATED_ATTENTION_RMS, DELTA_RMS = 0.27, 0.42, 0.6
ATTENTION_PERIOD, TAPS, KEY_HEADS, VALUE_HEADS, DELTA_SIZE = 4, 4, 16, 32, 128
VALUES = VALUE_HEADS * DELTA_SIZE
CONVOLVED = 2 * KEY_HEADS * DELTA_SIZE + VALUES


class Qwen3(Weights):
    @property
    def architecture(self) -> str:
        return "qwen3moe" if self.shape.experts else "qwen3"

    def settings(self) -> Keys:
        return self.common_settings(40960, self.shape.ffn * (self.shape.active or 1), 1e6)

    def state_bytes(self, tokens: int) -> int:
        return self.shape.layers * tokens * self.token_bytes()

    def attention(
        self, i: int, gain: np.ndarray, gated: bool = False, sharpness: float = 1
    ) -> Iterator[Tensor]:
        s = self.shape
        q, kv = s.heads * s.head_size, s.kv_heads * s.head_size
        yield self.inward("attn_q", 2 * q if gated else q)
        yield self.inward("attn_k", kv)
        yield self.inward("attn_v", kv, mixed(i, s.layers))
        yield norm("attn_q_norm.weight", s.head_size, sharpness)
        yield norm("attn_k_norm.weight", s.head_size)
        yield self.matrix("attn_output", Q4_K, q, gain)

    def feed_forward(self, i: int) -> Iterator[Tensor]:
        s = self.shape
        if s.experts:
            yield self.router(i)
        yield from self.mlp(
            "_exps" if s.experts else "", mixed(i, s.layers), self.down_gain(i, EXPERTS_RMS), s.experts
        )

    def layer(self, i: int) -> Iterator[Tensor]:
        yield norm("attn_norm.weight", self.shape.width)
        yield from self.attention(i, np.full(self.shape.width, BACKGROUND))
        yield norm("ffn_norm.weight", self.shape.width)
        yield from self.feed_forward(i)


class Qwen35Moe(Qwen3):
    architecture = "qwen35moe"

    def settings(self) -> Keys:
        return self.common_settings(262144, self.shape.ffn, 1e7) | {
            "expert_shared_feed_forward_length": self.shape.ffn,
            "full_attention_interval": ATTENTION_PERIOD,
            "rope.dimension_count": self.shape.head_size // 4,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": TAPS,
            "ssm.state_size": DELTA_SIZE,
            "ssm.group_count": KEY_HEADS,
            "ssm.time_step_rank": VALUE_HEADS,
            "ssm.inner_size": VALUES,
        }

    def state_bytes(self, tokens: int) -> int:
        attending = self.shape.layers // ATTENTION_PERIOD
        recurrent = 4 * (VALUES * DELTA_SIZE + (TAPS - 1) * CONVOLVED)
        return attending * tokens * self.token_bytes() + (self.shape.layers - attending) * recurrent

    def delta(self, i: int) -> Iterator[Tensor]:
        yield self.inward("attn_qkv", CONVOLVED, mixed(i, self.shape.layers))
        yield self.inward("attn_gate", VALUES)
        yield self.inward("ssm_alpha", VALUE_HEADS)
        yield self.inward("ssm_beta", VALUE_HEADS)
        yield vector("ssm_a", -np.geomspace(0.01, 1, VALUE_HEADS))
        yield vector("ssm_dt.bias", np.zeros(VALUE_HEADS))
        yield vector("ssm_conv1d.weight", self.normal(CONVOLVED, TAPS) / TAPS**0.5)
        yield norm("ssm_norm.weight", DELTA_SIZE)
        yield self.matrix("ssm_out", Q4_K, VALUES, self.mixer_gain(i, DELTA_RMS))

    def layer(self, i: int) -> Iterator[Tensor]:
        s = self.shape
        yield norm("attn_norm.weight", s.width)
        if (i + 1) % ATTENTION_PERIOD:
            yield from self.delta(i)
        else:
            yield from self.attention(i, self.mixer_gain(i, GATED_ATTENTION_RMS), True, SHARPNESS)
        yield norm("post_attention_norm.weight", s.width)
        yield from self.feed_forward(i)
        yield vector("ffn_gate_inp_shexp.weight", self.normal(s.width) / s.width**0.5)
        yield from self.mlp("_shexp", mixed(i, s.layers), np.full(s.width, BACKGROUND))
