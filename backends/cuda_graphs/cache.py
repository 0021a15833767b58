"""The few graphs that a step keeps, and the forms of call that it has met."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

from ..recording import NoForm

T = TypeVar("T")

_MOST_GRAPHS = 8
_MOST_FORMS = 256
_IDLE_CALLS = 200  # before a graph makes room; evicting sooner would capture over and over
_MOST_NEW = 16  # forms in a row


class GraphCache(Generic[T]):
    def __init__(self) -> None:
        self._graphs: dict[Hashable, T] = {}
        self._last_used: dict[Hashable, int] = {}
        self._met: dict[Hashable, None] = {}
        self.rehearsed: dict[Hashable, Any] = {}  # what was found, for some of those
        self._calls = self._new_in_a_row = 0

    def __len__(self) -> int:
        return len(self._graphs)

    def values(self) -> Iterable[T]:
        return self._graphs.values()

    def get(self, key: Hashable) -> T | None:
        self._calls += 1
        if (graph := self._graphs.get(key)) is not None:
            self._last_used[id(graph)], self._new_in_a_row = self._calls, 0
        return graph

    def add(self, key: Hashable, graph: T) -> T:
        self._graphs[key], self._last_used[id(graph)] = graph, self._calls
        return graph

    def clear(self) -> None:
        self._graphs.clear()
        self._met.clear()
        self.rehearsed.clear()

    def has_met(self, form: Hashable) -> bool:
        known = form in self._met
        self._met[form] = None
        if len(self._met) > _MOST_FORMS:
            del self._met[oldest := next(iter(self._met))]
            self.rehearsed.pop(oldest, None)
        self._new_in_a_row = 0 if known else self._new_in_a_row + 1
        if self._new_in_a_row >= _MOST_NEW:
            raise NoForm("batch after batch has new shapes, strings or numbers")
        return known

    def make_room(self, is_usable: Callable[[T], bool]) -> None:
        self._graphs = {key: graph for key, graph in self._graphs.items() if is_usable(graph)}
        self._last_used = {id(graph): self._last_used[id(graph)] for graph in self.values()}
        if len(self._graphs) >= _MOST_GRAPHS:
            oldest = min(self._graphs, key=lambda key: self._last_used[id(self._graphs[key])])
            if self._calls - self._last_used[id(self._graphs[oldest])] < _IDLE_CALLS:
                raise NoForm(f"{_MOST_GRAPHS} graphs for other shapes or states are in use")
            del self._graphs[oldest]
