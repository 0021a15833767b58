"""Noticing that something is compiled."""

from collections.abc import Iterator
from contextlib import contextmanager

from .. import _backend, _torch


@contextmanager
def compilations() -> Iterator[list[str]]:
    """Afterwards the list tells what the block compiled, and why."""
    found: list[str] = []
    events: list[_backend.Event] = []
    before = _torch.graphs_compiled()
    _backend.LISTENERS.append(events.append)
    try:
        yield found
    finally:
        _backend.LISTENERS.remove(events.append)
    found += [str(event) for event in events if event.kind != "fallback"]
    if not found and _torch.graphs_compiled() > before:
        found.append("torch.compile compiled a graph outside the step")


@contextmanager
def assert_no_compilation() -> Iterator[None]:
    """Fail, with the causes, if the block compiles anything. Warm the step up before it."""
    with compilations() as found:
        yield
    if found:
        raise AssertionError("The block compiled:\n" + "\n".join(found))
