"""A stand-in for CUDA graphs on the CPU, so that all but its `Recorder` runs without a GPU.

Like a capture it records kernels with their memory, leaves that memory as it was, and fails on a
read of a value. Like a replay it then runs those kernels, and none of the step's Python.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from stepfn.tensors import prng
from stepfn_backends.cuda_graphs.backend import CudaGraphs
from stepfn_backends.inductor import dynamo


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.overwritten = [], []

    @classmethod
    def ignore_compile_internals(cls):
        return True  # Compiled stages run under it, and are recorded as they run.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        for argument, value in zip(op._schema.arguments, args, strict=False):
            if (argument.alias_info and argument.alias_info.is_write) or "running" in argument.name:
                self.overwritten += [(x, x.clone()) for x in _tensors(value)]
        result = op(*args, **(kwargs or {}))
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            # Aliases, since later calls may reshape the tensors themselves in place.
            self.kernels.append(
                (op, *pytree.tree_map_only(torch.Tensor, _alias, (args, kwargs, result)))
            )
        return result

    def undo(self):
        for tensor, before in reversed(self.overwritten):
            tensor.data.copy_(before)

    def replay(self):
        for op, args, kwargs, result in self.kernels:
            fresh = op(*args, **(kwargs or {}))
            for target, source in zip(_tensors(result), _tensors(fresh), strict=True):
                if target.data_ptr() != source.data_ptr():
                    target.copy_(source)


def _tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if torch.is_tensor(leaf)]


def _alias(tensor):
    return tensor.data


class Reads(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.reads = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if not torch.compiler.is_compiling() and getattr(func, "__name__", "") in _READS:
            self.reads.append(func.__name__)
        return func(*args, **(kwargs or {}))


_READS = {"item", "__bool__", "__float__", "__int__", "__index__"}


class Recorder:
    tapes = []  # noqa: RUF012

    def __init__(self, device):
        pass

    @staticmethod
    def obstacle(device):
        return None

    @contextmanager
    def rehearsal(self):
        with Reads() as mode:
            yield mode.reads

    def record(self, work):
        tape = Tape()
        try:
            with Reads(), tape:  # Dynamo would compile again without the mode of a rehearsal.
                result = work()
        finally:
            tape.undo()
        tape.replays = 0
        self.tapes.append(tape)

        def replay():
            tape.replays += 1
            tape.replay()

        return replay, result


@contextmanager
def emulated_graphs():
    """The CPU's torch generator plays the device's, and `random` and NumPy's the host's."""

    @contextmanager
    def generator(device, seed):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            yield

    @contextmanager
    def host_generators(seed):
        before = prng.random.getstate(), prng.np.random.get_state()
        prng.random.seed(seed)
        prng.np.random.seed(seed >> 31)
        yield
        prng.random.setstate(before[0])
        prng.np.random.set_state(before[1])

    replacements = [
        (CudaGraphs, "recorder_type", Recorder),
        (Recorder, "tapes", []),
        (dynamo, "missing_compiler", lambda device: None),
        (prng, "device_generator", generator),
        (prng, "seed_device", lambda device, seed: torch.default_generator.manual_seed(seed)),
        (prng, "host_generators", host_generators),
        (prng, "host_positions", prng.random.getstate),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield
