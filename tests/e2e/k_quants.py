"""Plain quantizers for the types that the gguf package can decode but not encode."""

import numpy as np
from gguf import GGMLQuantizationType, quants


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


def quantize(rows, kind):
    """As gguf.quants.quantize, with Q4_K, Q5_K and Q6_K too."""
    if kind == GGMLQuantizationType.Q6_K:
        blocks = _symmetric(rows.reshape(-1, 256))
    elif kind in (GGMLQuantizationType.Q4_K, GGMLQuantizationType.Q5_K):
        blocks = _with_minimum(rows.reshape(-1, 256), bits=int(kind.name[1]))
    else:
        return quants.quantize(rows, kind)
    return blocks.astype(np.uint8).reshape(quants.quant_shape_to_byte_shape(rows.shape, kind))
