"""Noticing that something is compiled."""

from collections.abc import Iterator
from contextlib import contextmanager

from stepfn.compat import torch_private
from stepfn.compiler.backend import LISTENERS, Event


@contextmanager
def compilations() -> Iterator[list[str]]:
    """Afterwards the list tells what the block compiled, and why."""
    found: list[str] = []
    events: list[Event] = []
    before = torch_private.graphs_compiled()
    LISTENERS.append(events.append)
    try:
        yield found
    finally:
        LISTENERS.remove(events.append)
    found += [event.what for event in events if event.kind != "fallback"]
    if not found and torch_private.graphs_compiled() > before:
        found.append("torch.compile compiled a graph outside the step")


@contextmanager
def assert_no_compilation() -> Iterator[None]:
    """Fail if a `with` block compiles anything. Warm the step up before it.

    Raises:
        AssertionError: With the cause of each compilation.

    Examples:
        >>> step = sf.compile(sf.make_step(torch.mul, optim.sgd()), "eager")
        >>> with testing.assert_no_compilation():
        ...     _ = step(step.init(torch.ones(())), torch.tensor(2.0))
    """
    with compilations() as found:
        yield
    if found:
        raise AssertionError("The block compiled:\n" + "\n".join(found))
