"""Where records go: JSON Lines, and TensorBoard."""

import importlib.util
import json
import math
from typing import Any

from stepfn.checkpoint.files import PathLike, as_path
from stepfn.errors import ArgumentError
from stepfn.loop._logger import Record


class JsonLines:
    """A sink that appends each record to a file, as one line of strict JSON.

    Args:
        path: The file. NaN and infinity are written as `null`.

    Examples:
        >>> from pathlib import Path
        >>> loop.JsonLines("log.jsonl")({"loss": 0.5})
        >>> Path("log.jsonl").read_text().strip()
        '{"loss": 0.5}'
    """

    def __init__(self, path: PathLike) -> None:
        self.path = as_path("path", path)
        if self.path.is_dir():
            raise ArgumentError(
                f"JsonLines takes the path of a file, but {self.path} is a directory."
            )

    def __call__(self, record: Record) -> None:
        line = json.dumps(_strict(record), allow_nan=False).encode() + b"\n"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.path, "ab+") as file:
            if file.seekable() and file.seek(0, 2):
                file.seek(-1, 2)
                line = (
                    line if file.read(1) == b"\n" else b"\n" + line
                )  # after a write that was cut off
            file.write(line)


def _strict(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, complex):
        return _strict([value.real, value.imag])
    return None if isinstance(value, float) and not math.isfinite(value) else value


class TensorBoard:
    """A sink that writes each record's numbers as scalars, at its count of `updates`.

    It needs the extra `tensorboard`.

    Args:
        directory: The log directory, as for `SummaryWriter`.

    Examples:
        >>> log = loop.Logger(loop.TensorBoard("runs/first"))
    """

    def __init__(self, directory: PathLike) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise ArgumentError("TensorBoard is not installed. Run: pip install tensorboard")
        self.directory = as_path("directory", directory)
        self._writer: Any = None

    def __call__(self, record: Record) -> None:
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(self.directory))
        for name, value in record.items():
            if isinstance(value, int | float) and name != "updates":
                self._writer.add_scalar(name, value, record.get("updates"))
        self._writer.flush()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
