"""GGUF's weight types: random rows drawn directly as blocks, and plain quantization of chosen rows."""

import numpy as np

F32, Q5_0, Q8_0, Q4_K, Q6_K, MXFP4 = 0, 6, 8, 12, 14, 39
# The values and the bytes in one block of each type.
BLOCKS = {F32: (1, 4), Q5_0: (32, 22), Q8_0: (32, 34), Q4_K: (256, 144), Q6_K: (256, 210), MXFP4: (32, 17)}
FALLBACKS = {Q4_K: Q5_0, Q6_K: Q8_0}


def dtype_for_row(dtype: int, columns: int) -> int:
    """Falls back as llama-quantize does, when a row is not a whole number of blocks."""
    return FALLBACKS[dtype] if columns % BLOCKS[dtype][0] else dtype


def f16_bytes(values: np.ndarray) -> np.ndarray:
    return values.astype("<f2").reshape(-1, 1).view(np.uint8)


def random_blocks(rng: np.random.Generator, dtype: int, row_rms: np.ndarray, columns: int) -> np.ndarray:
    """Returns zero-mean random rows of the given RMS. Each divisor is the RMS of a type's random codes."""
    length, block_size = BLOCKS[dtype]
    rms = np.repeat(row_rms, columns // length)
    size = len(rms) * block_size
    blocks = rng.bit_generator.random_raw((size + 7) // 8).view(np.uint8)[:size].reshape(len(rms), -1)
    if dtype == Q6_K:
        blocks[:, 208:] = f16_bytes(rms / 1368)
    elif dtype == Q4_K:
        step = (rms / 168).astype("<f2").astype(np.float32)
        blocks[:, 0:2], blocks[:, 2:4] = f16_bytes(step), f16_bytes(step * 7.5)
        blocks[:, 8:12] = blocks[:, 4:8]  # each minimum equals its scale, which centres the values
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    elif dtype == MXFP4:
        # Scales are powers of two, so a row mixes the two that are nearest.
        blocks[:, 0] = np.repeat(127 + np.log2(row_rms / 3.16), columns // length) + blocks[:, 0] / 256
    else:
        if dtype == Q8_0:
            blocks[blocks == 128] = 129  # no quantizer writes -128, and kernels rely on that
        signs = blocks[:, 1] & 128  # scales of random sign centre the values
        blocks[:, :2] = np.repeat(
            f16_bytes(row_rms / (73.9 if dtype == Q8_0 else 9.25)), columns // length, 0
        )
        blocks[:, 1] |= signs
    return blocks


def quantize(dtype: int, rows: np.ndarray) -> np.ndarray:
    length, block_size = BLOCKS[dtype]
    x = rows.reshape(-1, length)
    step = np.abs(x).max(axis=1) / {Q4_K: 7.5, Q6_K: 31, Q8_0: 127}[dtype]
    blocks = np.empty((len(x), block_size), np.uint8)
    if dtype == Q8_0:
        blocks[:, :2], blocks[:, 2:] = f16_bytes(step), np.rint(x / step[:, None]).astype(np.int8)
    elif dtype == Q4_K:
        q = np.clip(np.rint(x / step[:, None] + 7.5), 0, 15).astype(np.uint8).reshape(-1, 4, 2, 32)
        blocks[:, 0:2], blocks[:, 2:4] = f16_bytes(step / 63), f16_bytes(step / 63 * 7.5)
        blocks[:, 4:16] = 255
        blocks[:, 16:] = (q[:, :, 0] | q[:, :, 1] << 4).reshape(-1, 128)
    else:
        q = (np.rint(x / step[:, None]) + 32).astype(np.uint8).reshape(-1, 2, 4, 32)
        low, high = q & 15, q >> 4
        blocks[:, :128] = (low[:, :, :2] | low[:, :, 2:] << 4).reshape(-1, 128)
        blocks[:, 128:192] = np.sum([high[:, :, i] << 2 * i for i in range(4)], axis=0).reshape(-1, 64)
        blocks[:, 192:208] = 64
        blocks[:, 208:] = f16_bytes(step / 64)
    return blocks
