"""Where records go: JSON Lines, TensorBoard, and the terminal."""

import importlib.util
import itertools
import json
import math
import statistics
import sys
from collections import deque
from typing import Any

from tqdm import tqdm

from stepfn.checkpoint.files import PathLike, as_path
from stepfn.errors import ArgumentError, check_count
from stepfn.loop._logger import Record
from stepfn.metrics.steps import innermost, prefixes
from stepfn.printing import printable
from stepfn.tensors import pytree

_PREFIX = "validation/"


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
                if file.read(1) != b"\n":  # after a write that was cut off
                    line = b"\n" + line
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

    The numbers of a list, as from a stack of states, are `name/0`, `name/1` and so on. It needs the
    extra `tensorboard`.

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
        for path, value in pytree.walk(record):
            if isinstance(value, int | float) and path != ("updates",):
                self._writer.add_scalar("/".join(map(str, path)), value, record.get("updates"))
        self._writer.flush()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


class Progress:
    """A sink that shows the loss, the rate and the time left, on stderr.

    It draws a tqdm bar on a terminal, and plain lines elsewhere. The rate leaves out compiling.

    Args:
        total: The count of updates at which the run ends.
        initial: The count at which it starts.

    Examples:
        >>> log = loop.Logger(loop.Progress(total=1000), every=50)
    """

    def __init__(self, total: int | None = None, *, initial: int = 0) -> None:
        if total is not None:
            check_count("total", total, least=0)
        check_count("initial", initial, least=0)
        self._total, self._initial = total, initial
        self._bar: tqdm[Any] | None = None
        self._marks: deque[tuple[int, float]] = deque(maxlen=6)  # updates and seconds

    def __call__(self, record: Record) -> None:
        scores = [name for name in record if name.startswith(_PREFIX)]
        if scores and "seconds" not in record:
            figures = _figures(record, scores).replace(_PREFIX, "")
            tqdm.write(f"validation after {record['updates']} updates: {figures}", sys.stderr)
        elif "seconds" in record:
            parts = innermost(prefixes(record)) or [""]
            shown = [f"{part}loss" for part in parts] + ["lr", "tokens_per_second"]
            shown += [f"{part}skipped" for part in parts if record.get(f"{part}skipped")]
            self._show(record["updates"], _figures(record, shown), record["seconds"])

    def close(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close()

    def _show(self, updates: int, figures: str, seconds: float) -> None:
        figures = figures.replace("tokens_per_second", "tokens/s")
        if not sys.stderr.isatty():
            done = "{n_fmt}/{total_fmt}" if self._total else "{n_fmt}"
            self._marks.append((updates, seconds))
            rate = self._rate()
            times = "{elapsed}<{remaining}" if self._total and rate else "{elapsed}"
            times += ", {rate_fmt}" if rate else ""
            line = tqdm.format_meter(
                updates,
                self._total or 0,
                seconds,
                unit="update",
                bar_format=f"{done} [{times}{{postfix}}]",
                rate=rate,
                postfix=figures,
                initial=self._initial,
            )
            print(line, file=sys.stderr, flush=True)
            return
        if self._bar is None:
            self._bar = tqdm(total=self._total, initial=updates, unit="update", dynamic_ncols=True)
        self._bar.set_postfix_str(figures, refresh=False)
        if not self._bar.update(updates - self._bar.n):
            self._bar.refresh()

    def _rate(self) -> float | None:
        """The median since the first record, so that neither compiling nor validating counts."""
        pairs = itertools.pairwise(self._marks)
        rates = [(b[0] - a[0]) / (b[1] - a[1]) for a, b in pairs if b[1] > a[1]]
        return statistics.median_high(rates) if rates else None


def _figures(record: Record, names: list[str]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, list):  # the members of a stack
            return f"{text(min(value))} to {text(max(value))}"
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"

    return printable(", ".join(f"{name} {text(record[name])}" for name in names if name in record))
