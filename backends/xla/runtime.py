"""All that the XLA backend asks of torch_xla, its private parts too."""

import functools
import gc
import types
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from stepfn._backend_api import prng, torch_private

try:
    import torch_xla
    from torch_xla import runtime
    from torch_xla.core import xla_model
    from torch_xla.debug import metrics
    from torch_xla.distributed import spmd
except ImportError as error:
    raise ImportError(
        f"it needs torch_xla, and the torch of the same version ({error}). Install stepfn with "
        "its extra 'xla', or run: pip install 'torch==2.9.*' 'torch_xla==2.9.*'"
    ) from error

__all__ = ["runtime", "spmd", "xla_model"]


class Counts(NamedTuple):
    compiled: int
    launched: int
    on_host: dict[str, int]  # by operator


class Generators:
    """What `torch.cuda` offers for random numbers, and torch_xla has under other names."""

    @staticmethod
    def get_rng_state(device: object = None) -> Tensor:
        seed = xla_model.get_rng_state()
        return torch.tensor(list(seed.to_bytes(8, "little")), dtype=torch.uint8, device="cpu")

    @staticmethod
    def set_rng_state(state: Tensor, device: object = None) -> None:
        xla_model.set_rng_state(int.from_bytes(bytes(state.tolist()), "little"))

    @staticmethod
    def manual_seed(seed: int) -> None:
        xla_model.set_rng_state(seed)


def _lend_generators() -> None:
    """torch's `checkpoint` looks for the device's generator in `torch.xla`, which nobody fills."""
    if not hasattr(torch, "xla"):
        torch_private.register_device_module("xla", types.ModuleType("torch.xla"))
    module = torch.get_device_module("xla")
    members = {name: getattr(Generators, name) for name in ("get_rng_state", "set_rng_state")}
    # `_initialized` makes checkpoint() replay the draws.
    members.update(_initialized=True, device=lambda _: nullcontext())
    for name, member in members.items():
        if not hasattr(module, name):
            setattr(module, name, member)


_lend_generators()


@functools.cache
def device() -> torch.device:
    """With several devices, the one that stands for them all under SPMD, unless it is too late.

    If SPMD is turned on after a tensor was made, the next barrier kills the process.
    """
    several = runtime.global_runtime_device_count() > 1 and runtime.world_size() == 1
    if several and not runtime.is_spmd() and not _has_had_tensors():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Replicating tensors|XLA_USE_SPMD")  # There are none.
            runtime.use_spmd()
    found: torch.device = torch_xla.device()
    return found


def _has_had_tensors() -> bool:
    alive = torch_xla._XLAC._check_device_tensor_need_materialization("")  # a flag for each
    return bool(alive or metrics.counter_value("CreateXlaTensor"))


def barrier(spare: Sequence[Tensor] = (), kept: Sequence[Tensor] = ()) -> None:
    """Run what is pending. Results may take the memory of `spare` tensors that are not `kept`."""
    native = torch_xla._XLAC
    needed = {native._xla_get_tensor_id(x) for x in kept if x.device.type == "xla"} if spare else ()
    for tensor in spare:
        if native._xla_get_tensor_id(tensor) not in needed:
            native._set_buffer_donation(tensor, True)
    before = native._xla_get_enable_alias_with_buffer_donor_config()
    native._xla_set_enable_alias_with_buffer_donor_config(before or bool(spare))
    try:
        torch_xla.sync()
    finally:
        native._xla_set_enable_alias_with_buffer_donor_config(before)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Keep the generator, which a barrier moves, and hold up the garbage collector.

    Each tensor that is alive at a barrier is a result of the graph: garbage too, and a gradient
    that autograd's own thread has yet to let go of.
    """
    with prng.LOCK, xla_model.fork_rng(), torch.autograd.set_multithreading_enabled(False):
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


def run_pending_work() -> None:
    """Without a barrier, and at no cost if there is none. A clone gets its own memory only now."""
    torch_xla._XLAC._xla_sync_live_tensors("", [], False)


def is_sharded(tensor: Tensor) -> bool:
    return torch_xla._XLAC._get_xla_sharding_spec(tensor) not in ("", "{replicated}")


def counts() -> Counts:
    new, known = (metrics.counter_value(name) or 0 for name in ("UncachedCompile", "CachedCompile"))
    on_host = {name: metrics.counter_value(name) or 0 for name in metrics.executed_fallback_ops()}
    return Counts(new, new + known, on_host)
