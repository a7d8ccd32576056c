"""Sluice runs language models that are larger than memory.

with sluice.load("HuggingFaceTB/SmolLM2-135M-Instruct", budget="200M") as model:
    for text in model.stream("Why is the sky blue?"):
        print(text, end="")
"""

from . import _native
from ._model import Chat, Model, Stream, load
from ._values import EngineOptions, Error, Message, Progress, Reply, TurnOptions

__all__ = [
    "Chat",
    "EngineOptions",
    "Error",
    "Message",
    "Model",
    "Progress",
    "Reply",
    "Stream",
    "TurnOptions",
    "load",
]
__version__: str = _native.library.sl_version().decode()
