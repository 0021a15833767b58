"""`Progress`: a bar on a terminal, and plain lines elsewhere."""

import sys
from typing import Any

from tqdm import tqdm

from stepfn.errors import check_count
from stepfn.loop._logger import Record
from stepfn.metrics.steps import innermost, prefixes

_PREFIX = "validation/"


class Progress:
    """A sink that shows the loss, the rate and the time left until `total` updates, on stderr."""

    def __init__(self, total: int | None = None, *, initial: int = 0) -> None:
        if total is not None:
            check_count("total", total, least=0)
        check_count("initial", initial, least=0)
        self._total, self._initial = total, initial
        self._bar: tqdm[Any] | None = None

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
            times = "{elapsed}<{remaining}" if self._total else "{elapsed}"
            line = tqdm.format_meter(
                updates,
                self._total or 0,
                seconds,
                unit="update",
                bar_format=f"{done} [{times}, {{rate_fmt}}{{postfix}}]",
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


def _figures(record: Record, names: list[str]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, list):  # the members of a stack
            return f"{text(min(value))} to {text(max(value))}"
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"

    return ", ".join(f"{name} {text(record[name])}" for name in names if name in record)
