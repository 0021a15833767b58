"""CUDA graphs and events for the simulated device, and `"auto"` as it is on a GPU."""

import contextlib
import time

import torch

from simulated import GENERATOR, LEDGER, NAME, tensors_in
from stepfn.compat.devices import DeviceOps, register_device_ops
from stepfn.compiler import compile as compiler
from stepfn.trial.compare import is_running
from stepfn_backends.cuda_graphs import CudaGraphs
from stepfn_backends.inductor import Inductor
from stepfn_backends.tracing import dynamo

REPLAYS = []  # how often each graph has been replayed outside trials, in the order of their capture


class Recorder:
    def __init__(self, device):
        pass

    @staticmethod
    def obstacle(device):
        return None

    @contextlib.contextmanager
    def rehearsal(self):
        places, start = [], len(LEDGER.waits)
        yield places
        places += [place for _, place in LEDGER.waits[start:]]

    def record(self, work):
        launches, position = [], GENERATOR.get_state()
        LEDGER.capture = launches
        try:
            result = work()
        finally:  # A real capture runs nothing.
            LEDGER.capture = None
            GENERATOR.set_state(position)
            for launch in reversed(launches):
                for tensor, old in launch.overwritten:
                    tensor.copy_(old)
        number = len(REPLAYS)
        REPLAYS.append(0)

        def replay():
            REPLAYS[number] += not is_running()
            for launch in launches:
                pairs = zip(tensors_in(launch.result), tensors_in(launch.run()), strict=True)
                for target, value in pairs:
                    target.copy_(value)

        return replay, result

    def leaves_room(self):
        return True

    def release(self):
        pass


class Event:
    def __init__(self, device=None, enable_timing=False):
        self.time = None

    def record(self, stream=None):
        self.time = time.perf_counter()

    def query(self):
        return True

    def synchronize(self):
        pass  # It is over, and so costs nothing.

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


class Ops(DeviceOps):
    def peak_bytes(self, device):
        return 1  # It counts no memory, but `fit` must log what a device tells it.

    def has_fused_adam(self, device):
        return True


def install():
    torch.Event = Event
    register_device_ops(NAME, Ops())
    CudaGraphs.recorder_type, Inductor.compiler = Recorder, "aot_eager"
    compiler._FASTEST[NAME] = "cuda_graphs"
    dynamo.missing_compiler = lambda device: None
