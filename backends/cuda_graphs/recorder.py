"""All that the `cuda_graphs` backend asks of CUDA."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar
from weakref import WeakSet

import torch

T = TypeVar("T")


class Recorder:
    """Records graphs on a side stream, into one memory pool that they all share."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    @staticmethod
    def obstacle(device: torch.device) -> str | None:
        return None if device.type == "cuda" else "it needs a CUDA device"

    @contextmanager
    def rehearsal(self) -> Iterator[list[str]]:
        """Run a block where it will be recorded. The list then holds its reads on the host."""
        reads: list[str] = []
        main, mode = torch.cuda.current_stream(self._device), torch.cuda.get_sync_debug_mode()
        self._stream.wait_stream(main)
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self._stream):
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            warnings.filterwarnings("always", "called a synchronizing")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield reads
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                main.wait_stream(self._stream)
        for warning in caught:
            if "called a synchronizing" in str(warning.message):
                reads.append(str(warning.message))
            else:
                warnings.showwarning(
                    warning.message, warning.category, warning.filename, warning.lineno
                )

    def record(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Record the kernels of `work` without running them. Each replay refills its result."""
        if not self._graphs:  # A pool dies with its last graph.
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # "thread_local", or a DataLoader's thread that pins memory would spoil the capture.
        capture = torch.cuda.graph(
            graph, self._pool, self._stream, capture_error_mode="thread_local"
        )
        with torch.cuda.device(self._device), capture:
            result = work()
        self._graphs.add(graph)
        return graph.replay, result
