"""The text, and windows onto it."""

from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

SHORTEST = 1000  # bytes, so that the held-out tenth has a full window


class TextError(Exception):
    """The file cannot be trained on."""


def read(path: Path | None) -> bytearray:
    if path is None:
        # The topics repeat one another, and a repeated paragraph would leak into the held-out text.
        paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
        return bytearray("\n\n".join(paragraphs).encode())
    try:
        path = path.expanduser()
        with path.open("rb") as file:  # in place, so that the text is in memory only once
            text = bytearray(path.stat().st_size)
            del text[file.readinto(text) :]
            text += file.read()  # A pipe has no size.
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from None
    if len(text) < SHORTEST:
        size = f"has only {len(text)} bytes" if text else "is empty"
        raise TextError(f"{path} {size}; the demo needs at least {SHORTEST} bytes")
    return text


def hold_out(text: bytearray) -> tuple[Tensor, Tensor]:
    """The first nine tenths, and the last."""
    data = torch.frombuffer(text, dtype=torch.uint8)
    return data[: len(data) * 9 // 10], data[len(data) * 9 // 10 :]


def every_window(text: Tensor, length: int, batch_size: int) -> Iterator[Tensor]:
    """Batches in which each byte but the first is a target once."""
    windows = text.unfold(0, length, length - 1)
    yield from windows.split(batch_size)
    if len(rest := text[len(windows) * (length - 1) :]) > 1:
        yield rest[None]
