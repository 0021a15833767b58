"""Trying a step on real processes, which meet in a file and talk over loopback."""

import contextlib
import datetime
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from stepfn.combinators.grads.add_noise import AddNoise
from stepfn.combinators.steps.optimize import Optimize
from stepfn.core import Batch
from stepfn.core.layer import rebuilt, stack_traits
from stepfn.core.split import count_examples
from stepfn.errors import ArgumentError, RankError
from stepfn.loop import check_replicas
from stepfn.testing._case import Case, is_random, own, unsplit, without
from stepfn.testing._compare import Broken, differ, largest, leaves
from stepfn.testing._extra import Needed
from stepfn.testing._laws.split_invariance import exemption
from stepfn.testing._strategies import split_at

cloudpickle = Needed("cloudpickle")

_TIMEOUT = 120
_RANK = f"import sys; from {__name__} import main; main(*sys.argv[1:])"


def on_ranks(case: Case, batches: list[Batch], size: int, compare: bool) -> None:
    """The processes are new ones: autograd refuses to run in a fork where there is a GPU."""
    if not stack_traits(case.plain).reduces:
        raise ArgumentError(f"ranks={size} needs a step with all_reduce() or shard().")
    if dist.is_initialized() or case.first.device.type != "cpu":
        raise ArgumentError("ranks needs a model on the CPU, and no process group yet.")
    pickled = cloudpickle.dumps
    try:
        task = pickled((case.plain, case.model, case.carry, batches, compare))
    except Exception as error:
        raise ArgumentError(
            f"ranks sends the step and the model to other processes, but cannot: {error}"
        ) from error
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": loopback}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "task").write_bytes(task)
        command, ranks = [sys.executable, "-c", _RANK, folder, str(size)], []
        try:
            for rank in range(size):
                ranks.append(subprocess.Popen([*command, str(rank)], env=env))
            with contextlib.suppress(subprocess.TimeoutExpired):
                for process in ranks:
                    process.wait(2 * _TIMEOUT)
        finally:
            for process in ranks:
                process.kill()
        codes = [process.wait() for process in ranks]
        reports = {
            path.name: path.read_text("utf-8") for path in sorted(Path(folder).glob("*.txt"))
        }
    for name, report in reports.items():
        raise (
            Broken(*report.split("\0"))
            if "\0" in report
            else RankError(f"On rank {name[:-4]}: {report}")
        )
    if any(codes):
        raise RankError(f"The ranks ended with the codes {codes}.")


def main(where: str, count: str, index: str) -> None:
    folder, size, rank = Path(where), int(count), int(index)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    try:
        step, model, carry, batches, compare = cloudpickle.loads((folder / "task").read_bytes())
        case = Case(step, model, carry, "eager")
        trials = [(case, batch) for batch in batches]
        trials += [(part, given) for x in batches for _, part, given in case.each_part(x)]
        expected = [_alone(*trial) if compare else None for trial in trials]
        timeout = datetime.timedelta(seconds=_TIMEOUT)
        dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, size, rank)
        for trial, gradient in zip(trials, expected, strict=True):
            _together(*trial, gradient, rank, size)
    except Broken as broken:
        (folder / f"{rank}.txt").write_text("\0".join(broken.args), "utf-8")
    except Exception:
        (folder / f"{rank}.txt").write_text(traceback.format_exc(), "utf-8")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _gradient_function(case: Case) -> Any:
    return rebuilt(rebuilt(case.plain.grads, without(AddNoise)), unsplit)


def _alone(case: Case, batch: Batch) -> Any:
    """The gradient that the ranks must come to, if one process can tell it."""
    if case.parts or differ(leaves("", case.seen_by(Optimize, batch)), leaves("", batch)):
        return None
    grads, state = _gradient_function(case), case.init(case.calm(batch_norm=False))
    whole = grads(state, own(batch))
    exempt = exemption(state, whole) or is_random(grads, state, batch)
    return None if exempt else leaves("the gradient of params", whole.mean())


def _together(case: Case, batch: Batch, expected: Any, rank: int, size: int) -> None:
    count = count_examples(batch)
    part = split_at(batch, [count * (r + 1) // (size + 1) for r in range(size - 1)]).parts[rank]
    part = batch if case.carry is not None else part
    if expected is not None:
        found = _gradient_function(case)(case.init(case.calm(batch_norm=False)), own(part)).mean()
        tolerance, scale = 10 * case.tolerance(autocast=False), max(largest(expected), 1e-3)
        if changed := differ(leaves("the gradient of params", found), expected, tolerance, scale):
            raise Broken(
                f"on {size} ranks, {changed}", "A wrap inside the reduction is not linear."
            )
        given = own(part)
    else:  # BatchNorm may refuse a part of one example.
        given = own(batch)
    state, _ = case.update(case.plain, case.init(case.model), given)
    try:
        check_replicas(state)
    except RankError as error:
        raise Broken("the ranks do not decide alike", str(error)) from None
