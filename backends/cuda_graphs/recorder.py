"""All that the `cuda_graphs` backend asks of CUDA."""

import functools
import gc
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakSet

import torch

from stepfn._backend_api import devices, torch_private, users_line

from ..recording.cache import no_collection

T = TypeVar("T")

_MARGIN = 1.1


class _SideStream:
    """A stream to capture on, whose cuBLAS workspace stays valid for as long as the process lives.

    A graph has the address of that workspace built in. torch 2.13 and 2.14 free it with any graph
    of the same stream, and `mode="reduce-overhead"` frees those of all streams. So it is taken from
    a pool that serves nothing else, and that never hands memory back.
    """

    def __init__(self, device: torch.device) -> None:
        # torch deals out 32 streams of each priority in turn. Few use these for matrix products.
        self.stream = torch.cuda.Stream(device, priority=-1)
        with torch.cuda.device(device):
            self._pool = torch.cuda.MemPool()  # type: ignore[no-untyped-call, unused-ignore]

    def make_workspace(self) -> None:
        """For this thread, unless it still has one."""
        device = self.stream.device
        with torch.cuda.stream(self.stream), devices.no_autocast(device):
            x, out = torch.zeros(2, 16, 16, dtype=torch.float32, device=device)
            with torch.cuda.use_mem_pool(self._pool, device):
                torch.mm(x, x, out=out)
                torch.addmm(x[0], x, x, out=out)  # which goes to cuBLASLt


@functools.cache
def _side_of(stream: torch.cuda.Stream) -> _SideStream:
    """Graphs that replay on different streams may run at once, so they share no workspace."""
    return _SideStream(stream.device)


def _on_one_thread() -> Any:
    """Autograd's own thread would have a second workspace, and other plans of cuDNN."""
    return torch.autograd.set_multithreading_enabled(False)


class Recorder:
    """Records graphs into one memory pool that they all share."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._side = _side_of(torch.cuda.current_stream(device))
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    @staticmethod
    def obstacle(device: torch.device) -> str | None:
        return None if device.type == "cuda" else "it needs a CUDA device"

    @contextmanager
    def rehearsal(self) -> Iterator[list[str]]:
        """Run a block as it will be recorded. The list says where it has waited for the GPU."""
        waits: list[str] = []
        mode, show = torch.cuda.get_sync_debug_mode(), warnings.showwarning
        outside = len(traceback.extract_stack()) - 2  # frames, of which the last calls the step

        def hear(message: Warning | str, *details: Any) -> None:
            if "called a synchronizing" in str(message):
                waits.append(users_line(traceback.extract_stack()[outside:]))
            else:
                show(message, *details)

        with warnings.catch_warnings(), _on_one_thread():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            warnings.filterwarnings("always", "called a synchronizing")
            warnings.showwarning = hear  # type: ignore[assignment]
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode(mode)

    def record(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Record the kernels of `work` without running them. Each replay refills its result."""
        if not self._graphs:  # A pool dies with its last graph.
            gc.collect()
            self._pool, self._pool_bytes = torch.cuda.graph_pool_handle(), 0
        self._side.make_workspace()
        torch.cuda.empty_cache()
        graph, before = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved(self._device)
        stream = self._side.stream
        # "thread_local", or a DataLoader's thread that pins memory would spoil the capture.
        capture = torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local")
        # The stream is entered here too, since a capture that fails does not put it back.
        # To collect an old graph in the middle of a capture would spoil it.
        with torch.cuda.device(self._device), torch.cuda.stream(stream), no_collection():
            try:
                with capture, _on_one_thread():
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
            torch_private.leave_pool(self._device, self._pool)
        empty = torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self._side.stream)
        with suppress(RuntimeError), empty:
            torch.zeros(1, device=self._device)

    def leaves_room(self) -> bool:
        """Whether a step that is no replay still fits beside the pool, which it cannot use."""
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self._device)[0] > _MARGIN * self._pool_bytes

    def release(self) -> None:
        """Hand back what the pool holds, once the graphs are gone."""
        torch.cuda.empty_cache()
