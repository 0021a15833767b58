"""`Logger`, which merges metrics over intervals, and the sinks that its records go to."""

import functools
import importlib.util
import itertools
import json
import math
import operator
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from stepfn.checkpoint.files import PathLike, as_path
from stepfn.comm.group import RankGroup
from stepfn.compat import devices
from stepfn.core import Metrics, TrainState
from stepfn.core.state import without_trained
from stepfn.errors import ArgumentError, check_count
from stepfn.loop._timer import recorded_event
from stepfn.loop._update_counter import Columns, skips_by_cause
from stepfn.metrics.merge import (
    MetricAggregator,
    Reported,
    fetched,
    spread,
    stacked_if_plain,
    values_of,
    with_rules,
)
from stepfn.metrics.rules import MetricValue, MetricValues
from stepfn.metrics.steps import innermost, is_setting, of_part, owner, prefixes
from stepfn.printing import printable
from stepfn.tensors import pytree

Record = dict[str, Any]
RecordSink = Callable[[Record], object]

_FLAGS = ("finite", "applied", "skipped", "spike")
_PREFIX = "validation/"
_SMOOTHING = 0.6  # how much of the smoothed rate outlasts an interval


def as_sinks(name: str, sinks: RecordSink | Iterable[RecordSink]) -> tuple[RecordSink, ...]:
    found = (sinks,) if callable(sinks) or not isinstance(sinks, Iterable) else tuple(sinks)
    if not all(map(callable, found)):
        raise ArgumentError(
            f"{name} must be functions of a record, such as loop.JsonLines(path), not {sinks!r}."
        )
    return found


def with_fields(metrics: Record, fields: Record) -> Record:
    """Both in one record. A metric that is named like a field becomes `metrics/<name>`."""
    record = {**metrics, **fields}
    for name in metrics.keys() & fields.keys():
        free = name
        while free in record:
            free = f"metrics/{free}"
        record[free] = metrics[name]
    return record


class Logger:
    """Merges the metrics of several steps into a record of Python numbers, for each sink.

    Call it with each step's `state` and `metrics`, and with the count of `examples` over all ranks
    if you want their rate. It does not wait for the device. The end of its `with` block logs the
    steps that are left.

    If you pass copies of the metrics, as from `cpu()`, it finds how to merge each by its name, in
    the state that came with them.

    Args:
        sinks: Functions of a record. They run on the first rank.
        every: The steps in one record.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.sgd(1.0))
        >>> with loop.Logger(lambda record: print(record["loss"])) as log:
        ...     log(*step(step.init(torch.ones(())), torch.tensor(2.0)))
        2.0
    """

    def __init__(self, sinks: RecordSink | Iterable[RecordSink], every: int = 50) -> None:
        check_count("every", every)
        self._sinks = as_sinks("sinks", sinks) if RankGroup().rank == 0 else ()
        self._every = every
        self._steps: list[Reported] = []
        self._examples: int | None = None
        # For each interval, an event, the tensors that reach the host by then, and other fields.
        self._in_flight: deque[tuple[Any, Record, Record]] = deque()
        self._start = self._last = time.perf_counter()
        self._event: Any = None  # at the end of the last interval
        self._rates: dict[str, tuple[float, float]] = {}  # the total, and the smoothed rate
        self._has_checked = False

    def __enter__(self) -> "Logger":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.flush()
        finally:
            for sink in self._sinks:
                getattr(sink, "close", lambda: None)()

    def __call__(self, state: TrainState, metrics: Reported, examples: int | None = None) -> None:
        self._has_checked = self._has_checked or bool(with_rules(metrics))  # to raise early
        self._steps.append(state._recall(metrics))
        self._state = without_trained(state)
        if examples is not None:
            self._examples = (self._examples or 0) + examples
        if len(self._steps) >= self._every:
            self._send()
        if self._in_flight:
            self._deliver(wait=False)

    def flush(self) -> None:
        """Log the steps so far, and wait for the device to do so."""
        if self._steps:
            self._send()
        self._deliver(wait=True)

    def write(self, record: Record) -> None:
        """Log a record of your own, after those of the steps so far."""
        self.flush()
        for sink in self._sinks:
            sink(dict(record))

    def _send(self) -> None:
        memory = peak_fields(peaks(self._state.counters.steps.device))
        steps, self._steps = fetched(self._steps), []
        counters = {"step": self._state.counters.steps, "updates": self._state.counters.updates}
        counts = {name: devices.fetch(count).max() for name, count in counters.items()}
        tensors = with_fields(_merged(steps), counts)
        device = values_of(steps[0])["weight"].device
        tensors = {name: x.detach().to("cpu", non_blocking=True) for name, x in tensors.items()}
        event = None if device.type == "cpu" else recorded_event(device)
        tokens = next((metrics["tokens"] for metrics in steps if "tokens" in metrics), None)
        is_sum = isinstance(tokens, MetricValue) and tokens.rule == "Sum"
        host = {"now": time.perf_counter(), "examples": self._examples, "tokens": is_sum}
        self._examples = None
        self._in_flight.append((event, tensors, {**host, **memory, **self._extra_fields()}))

    def _deliver(self, wait: bool) -> None:
        while self._in_flight:
            event, tensors, host = self._in_flight[0]
            if event is not None:
                if not (wait or event.query()):
                    return
                event.synchronize()
                if self._event is not None:  # The host may be many steps ahead of the device.
                    host["now"] = self._last + self._event.elapsed_time(event) / 1000
                self._event = event
            self._in_flight.popleft()
            record = _without_idle({name: value.tolist() for name, value in tensors.items()})
            tokens = tensors["tokens"].max().item() if host.pop("tokens") else None
            pace = self._pace(host.pop("now"), examples=host.pop("examples"), tokens=tokens)
            self._emit(with_fields(record, {**pace, **host}))

    def _extra_fields(self) -> Record:
        return {}

    def _emit(self, record: Record) -> None:
        for sink in self._sinks:
            sink(dict(record))

    def _pace(self, now: float, **amounts: float | None) -> Record:
        interval, self._last = max(now - self._last, 1e-9), now
        seconds = now - self._start
        record = {"seconds": seconds}
        for name, amount in amounts.items():
            if amount is not None:
                total, smoothed = self._rates.get(name, (0.0, amount / interval))
                smoothed = _SMOOTHING * smoothed + (1 - _SMOOTHING) * amount / interval
                self._rates[name] = total + amount, smoothed
                record[f"{name}_per_second"] = smoothed
                record[f"{name}_per_second_overall"] = (total + amount) / max(seconds, 1e-9)
        return record


def _without_idle(record: Record) -> Record:
    """A part that `every` has not run in this interval has no loss, rather than one of zero."""
    signs = "applied", "skipped", "weight", "loss"
    idle = [part for part in prefixes(record) if all(record.get(part + x) == 0 for x in signs)]
    unknown = {part + name for part in idle for name in ("loss", "grad_norm")}
    return {name: value for name, value in record.items() if name not in unknown}


def peaks(device: torch.device) -> tuple[int, int]:
    """The most bytes that this process has held on the host and on the device; 0 if unknown."""
    return _host_peak(), devices.device_ops(device).peak_bytes(device) or 0


def peak_fields(figures: Sequence[int], suffix: str = "") -> dict[str, int]:
    names = "peak_host_bytes", "peak_device_bytes"
    return {name + suffix: x for name, x in zip(names, figures, strict=True) if x}


def _host_peak() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _merged(reports: list[Reported]) -> dict[str, Tensor]:
    aggregator = MetricAggregator()
    if (stacked := stacked_if_plain(reports)) is not None:
        aggregator.add_stacked(_loggable(stacked))
    else:
        for metrics in reports:
            aggregator.add(_loggable(metrics))
    merged = aggregator.result()
    steps: list[Any] = reports if stacked else [*map(values_of, reports)]
    # There are no parts in an evaluation.
    parts = prefixes(stacked or {name: None for metrics in steps for name in metrics})
    causes = {}
    for prefix in parts:
        own = Columns(steps, prefix)
        own.update(of_part(stacked, prefix) if stacked else {})
        fields = {name: own[name].sum(0) for name in ("applied", "skipped")}
        if prefix in innermost(parts):
            fields.update(_of_updates(own, of_part(merged, prefix)))
            hits = skips_by_cause(own).items()
            causes.update({f"{prefix}skipped/{cause}": hit.sum(0) for cause, hit in hits})
        merged.update({prefix + name: value for name, value in fields.items()})
    return with_fields(merged, causes)


def _of_updates(own: Columns, merged: Metrics) -> Metrics:
    """The loss, which is NaN if no step had a finite one, and the last rate and loss scale."""
    latest: Metrics = functools.reduce(operator.ior, own.steps, {})
    last = {name: x for name, x in latest.items() if is_setting(name)}
    if "loss" not in merged:  # as in the idle calls of every(sequence(...))
        return last
    finite = own["finite"]
    sound = (finite & (own["weight"] != 0)).any(0) | finite.all(0)
    is_mid_window = merged["weight"] == 0
    loss = torch.where(is_mid_window, own.steps[-1]["loss"], merged["loss"])
    return {"loss": torch.where(sound, loss, torch.nan), **last}


def _loggable(metrics: Reported) -> MetricValues:
    """A step that is not finite counts as work done, but would turn every mean into NaN."""
    parts, values = prefixes(metrics), {}
    plain = values_of(metrics)
    for name, x in with_rules(metrics).items():
        prefix = owner(name, parts)
        if (short := name[len(prefix) :]) in _FLAGS or is_setting(short) or x.rule == "Concat":
            continue
        if parts and x.rule != "derived" and short != "weight" and x.value.is_floating_point():
            counts = plain[prefix + ("applied" if short == "grad_norm" else "finite")]
            value = x.value if x.detail is None else x.value * spread(counts, x.value)
            x = MetricValue(x.rule, value, x.share * counts, x.detail)
        values[name] = x
    return values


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
