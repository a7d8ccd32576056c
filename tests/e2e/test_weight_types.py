"""Each weight type decodes exactly as the gguf package does. test_kernels.c ties the products to that."""

import subprocess

import gguf
import numpy as np
import pytest
from harness import BUILD


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K"])
def test_random_blocks(name):
    kind = gguf.GGMLQuantizationType[name]
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(kind).integers(0, 256, (2**20 // length, size), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.quants.dequantize(blocks, kind)
    tool = subprocess.run(
        [BUILD / "tests/decode_weights", name], input=blocks.tobytes(), capture_output=True, check=True
    )
    actual = np.frombuffer(tool.stdout, np.float32).reshape(expected.shape)
    sound = np.isfinite(expected).all(axis=1)
    assert sound.mean() > 0.9
    assert np.array_equal(actual[sound], expected[sound])
    assert not np.isfinite(actual[~sound]).any()
