"""Plain quantizers, or stand-ins, for the types that the gguf package can decode but not encode."""

import zlib

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants


def _half(values):
    return values.astype("<f2").view(np.uint8)


def _steps(values, step, low, high):
    return np.clip(np.rint(values / np.where(step == 0, 1, step)), low, high).astype(np.int16)


def _scaled(values, most):
    """A 16-bit step for each block, and the values as whole multiples of it."""
    step = (np.abs(values).max(axis=1, keepdims=True) / most).astype(np.float16).astype(np.float32)
    return step, _steps(values, step, -most, most)


def _with_minimum(blocks, bits):
    top = 2**bits - 1
    groups = blocks.reshape(-1, 8, 32)
    floor = np.minimum(groups.min(axis=2), 0)
    step, scales = _scaled((groups.max(axis=2) - floor) / top, 63)
    min_step, mins = _scaled(-floor, 63)
    q = _steps(groups + (min_step * mins)[..., None], (step * scales)[..., None], 0, top)

    packed = [
        scales[:, :4] | scales[:, 4:] >> 4 << 6,
        mins[:, :4] | mins[:, 4:] >> 4 << 6,
        scales[:, 4:] & 15 | (mins[:, 4:] & 15) << 4,
    ]
    if bits == 5:
        packed.append(sum(q[:, i] >> 4 << i for i in range(8)))
    packed.append((q[:, 0::2] & 15 | (q[:, 1::2] & 15) << 4).reshape(-1, 128))
    return np.hstack([_half(step), _half(min_step), *packed])


def _symmetric(blocks):
    groups = blocks.reshape(-1, 16, 16)
    # The extreme maps to -32, so scales take both signs, as in real files.
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(axis=2, keepdims=True), axis=2)[..., 0]
    step, scales = _scaled(extreme / -32, 127)
    q = (_steps(groups, (step * scales)[..., None], -32, 31) + 32).reshape(-1, 2, 4, 32)
    low = q[:, :, :2] & 15 | (q[:, :, 2:] & 15) << 4
    high = sum(q[:, :, i] >> 4 << 2 * i for i in range(4))
    return np.hstack([low.reshape(-1, 128), high.reshape(-1, 64), scales, _half(step)])


def _put_steps(blocks, kind, steps):
    if kind == GGMLQuantizationType.IQ1_M:
        nibbles = steps.astype("<f2").view("<u2") >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    elif kind == GGMLQuantizationType.Q2_K:
        blocks[:, -4:] = _half(steps * [1, 1.5])  # which centres the weights on zero
    elif kind == GGMLQuantizationType.Q3_K:
        blocks[:, -2:] = _half(steps)
    else:
        blocks[:, :2] = _half(steps)


def _lookalike(rows, kind):
    """Random blocks, each with the size of the values that it replaces, and nothing else of them."""
    length, size = GGML_QUANT_SIZES[kind]
    values = rows.reshape(-1, length)
    blocks = np.random.default_rng(zlib.crc32(rows.tobytes())).integers(0, 256, (len(values), size), np.uint8)
    _put_steps(blocks, kind, np.ones((len(blocks), 1)))
    wanted, found = (
        np.linalg.norm(x, axis=1, keepdims=True) for x in (values, quants.dequantize(blocks, kind))
    )
    _put_steps(blocks, kind, wanted / found)
    return blocks


def quantize(rows, kind):
    """As gguf.quants.quantize, with Q4_K, Q5_K and Q6_K too. Q2_K, Q3_K and the IQ types get lookalikes."""
    if kind == GGMLQuantizationType.Q6_K:
        blocks = _symmetric(rows.reshape(-1, 256))
    elif kind in (GGMLQuantizationType.Q4_K, GGMLQuantizationType.Q5_K):
        blocks = _with_minimum(rows.reshape(-1, 256), bits=int(kind.name[1]))
    elif kind.name.startswith(("Q2_K", "Q3_K", "IQ")):
        blocks = _lookalike(rows, kind)
    else:
        return quants.quantize(rows, kind)
    return blocks.astype(np.uint8).reshape(quants.quant_shape_to_byte_shape(rows.shape, kind))
