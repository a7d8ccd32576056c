"""Fixtures that tests share. They import torch only when used, since that takes seconds."""

import functools

import pytest
from tiny_configs import CONFIGS


@pytest.fixture(scope="session")
def checkpoint():
    """checkpoint(name): the random Checkpoint for one of tiny_configs.CONFIGS."""
    import checkpoints
    import torch

    torch.set_num_threads(1)
    return functools.cache(lambda name: checkpoints.random_checkpoint(CONFIGS[name]))


@pytest.fixture(scope="session")
def saved(checkpoint, tmp_path_factory):
    """saved(name, dtype): that checkpoint's folder. Tests share it, so none may change it."""

    @functools.cache
    def save(name, dtype="F32"):
        return checkpoint(name).save(tmp_path_factory.mktemp(name) / "model", dtype)

    return save


@pytest.fixture(scope="session")
def tiny(saved):
    """A folder for tests that only need some model."""
    return saved("llama")
