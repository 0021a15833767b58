"""All that the `cuda_graphs` backend asks of CUDA."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakSet

import torch

from stepfn._backend_api import torch_private, users_line

from ..recording.cache import no_collection

T = TypeVar("T")

_MARGIN = 1.1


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
        """Run a block where it will be recorded. The list says where it has waited for the GPU."""
        waits: list[str] = []
        main, mode = torch.cuda.current_stream(self._device), torch.cuda.get_sync_debug_mode()
        show = warnings.showwarning

        def hear(message: Warning | str, *details: Any) -> None:
            if "called a synchronizing" in str(message):
                waits.append(users_line())
            else:
                show(message, *details)

        self._stream.wait_stream(main)
        with warnings.catch_warnings(), torch.cuda.stream(self._stream):
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            warnings.filterwarnings("always", "called a synchronizing")
            warnings.showwarning = hear  # type: ignore[assignment]
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                main.wait_stream(self._stream)

    def record(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Record the kernels of `work` without running them. Each replay refills its result."""
        gc.collect()
        torch.cuda.empty_cache()
        if not self._graphs:  # A pool dies with its last graph.
            self._pool, self._pool_bytes = torch.cuda.graph_pool_handle(), 0
        graph, before = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved(self._device)
        # "thread_local", or a DataLoader's thread that pins memory would spoil the capture.
        capture = torch.cuda.graph(
            graph, self._pool, self._stream, capture_error_mode="thread_local"
        )
        # The stream is entered here too, since a capture that fails does not put it back.
        # To collect an old graph in the middle of a capture would spoil it.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream), no_collection():
            try:
                with capture:
                    result = work()
            except RuntimeError:
                self._recover()
                raise
        self._graphs.add(graph)
        self._pool_bytes += torch.cuda.memory_reserved(self._device) - before
        return graph.replay, result

    def _recover(self) -> None:
        """CUDA's own failure leaves the allocator and the generator as if still capturing."""
        with suppress(RuntimeError):
            torch_private.stop_allocating_to_pool(self._device, self._pool)
        with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self._stream):
            torch.zeros(1, device=self._device)

    def leaves_room(self) -> bool:
        """Whether a step that is no replay still fits beside the pool, which it cannot use."""
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self._device)[0] > _MARGIN * self._pool_bytes

    def release(self) -> None:
        """Hand back what the pool and the side stream hold, once the graphs are gone."""
        torch.cuda.empty_cache()
