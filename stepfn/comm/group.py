"""Talking to the other ranks of a process group."""

import atexit
import contextlib
import functools
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from stepfn.comm.protocol import (
    CODES,
    MESSAGE_LENGTH,
    Purpose,
    SharedError,
    can_talk_after,
    check_purposes,
    is_known_to_all,
    known_to_all,
    talking,
)
from stepfn.compat import torch_private
from stepfn.errors import CheckpointError, RankError
from stepfn.tensors import pytree
from stepfn.tensors.pytree import Tree
from stepfn.tensors.sharding import local_tensor

T = TypeVar("T")
Moment = tuple[Tensor, int]  # the count of steps, on the host, and a digest of the model


_WIRE = {torch.bool: torch.uint8, torch.int16: torch.int32}  # dtypes that collectives lack

_host_groups: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()
_twins: WeakKeyDictionary[dist.ProcessGroup, int] = WeakKeyDictionary()  # how many each has had

NO_REDUCTION = (
    "This is one of several ranks, but the step does not reduce over them, so each would train a "
    "model of its own on its share of the data. Put all_reduce() or shard() around the gradient "
    "function. If you want a separate model on each rank, give all_reduce() a group of this rank "
    "alone, and any loop.Sampler rank=0 and ranks=1."
)
# The `order` of a sampler's pass that divides the data, until the ranks next meet in a step.
unreduced: dict[str, str] = {}


@contextlib.contextmanager
def dividing(order: str | None) -> Iterator[None]:
    """Around a sampler's pass, which a step in a loop of the user's own could not see otherwise."""
    if order is not None:
        unreduced["order"] = order
    try:
        yield
    finally:
        if unreduced.get("order") is order:
            unreduced.clear()


def ranks_of(group: dist.ProcessGroup | None) -> "RankGroup | None":
    """The group's ranks, or `None` if this process is alone."""
    if dist.is_available() and dist.is_initialized():
        kind = _InAGraph if torch_private.is_compiling() else RankGroup
        return kind(group) if dist.get_world_size(group) > 1 else None
    if (size := os.environ.get("WORLD_SIZE", "1")) not in ("", "1"):
        raise RankError(
            f"This is one of {size} processes (WORLD_SIZE), but there is no process group, so each "
            "would train alone. Call stepfn.loop.join() or init_process_group() first."
        )
    return None


@functools.cache
def _linger_at_exit() -> None:
    """Gloo's threads free a collective's tensors after it has returned, and need the GIL for that.

    One that asks while Python shuts down aborts the process. They have no call to wait on, and
    outlive `destroy_process_group` as long as anything, such as a mesh, refers to their group.
    """
    for _ in range(10):  # since one sleep could pass while the whole process is held up
        atexit.register(time.sleep, 0.01)


def _new_host_group(group: Any) -> dist.ProcessGroup:
    _twins[group] = _twins.get(group, 0) + 1
    return torch_private.gloo_twin(group, f"stepfn-{group.group_name}-{_twins[group]}")


class RankGroup:
    """The ranks of a process group, by default all. A process `alone` is a group of one."""

    def __init__(self, group: dist.ProcessGroup | None = None, *, alone: bool = False) -> None:
        started = dist.is_available() and dist.is_initialized()
        self.group = group
        self._alone = alone or not started or (group is None and dist.get_world_size() == 1)
        self.rank: int = 0 if self._alone else dist.get_rank(group)
        self.size: int = 1 if self._alone else dist.get_world_size(group)
        self.shortcuts: list[Any] = []  # of one call, whose trials the other ranks may hear of

    # On the host. Collectives add whatever they are given, so the ranks first agree on what it is.

    def meet(self, position: Moment, form: T) -> list[T]:
        """Check that all ranks are at this step of this model, and get each one's `form`."""
        order = zlib.crc32(unreduced.pop("order", "").encode())
        rows = self._at(position, Purpose.STEP, zlib.crc32(repr(form).encode()), order)
        forms, orders = zip(*rows, strict=True)
        if len(set(orders) - {0}) > 1:
            raise SharedError(
                "The ranks' samplers differ, so their shares would overlap or leave examples out. "
                "Build the same loop.Sampler on every rank, with the same seed. If one rank makes "
                "a pass of its own, call set_epoch() on all."
            )
        return [form] * self.size if len(set(forms)) == 1 else self._gather(form)

    def ask(self, position: Moment, *request: int) -> list[tuple[int, ...]]:
        """Every rank's request for sharded parameters, after the same check."""
        return self._at(position, Purpose.SHARDS, *request)

    def _at(self, position: Moment, purpose: Purpose, *values: int) -> list[tuple[int, ...]]:
        rows = self._exchange(purpose, int(position[0]), position[1], *values)
        steps, models = [row[0] for row in rows], [row[1] for row in rows]
        if len(set(models)) > 1:
            raise SharedError(
                "The ranks hold different models, or some train while others evaluate. Build the "
                "same model and make the same calls on every rank."
            )
        if len(set(steps)) > 1:
            raise SharedError(
                f"The ranks are at different steps: {list(steps)}. Every rank must make every "
                "call; one that has run out of data passes None as its batch."
            )
        return [tuple(row[2:]) for row in rows]

    def add(self, purpose: Purpose, *numbers: int) -> list[int]:
        return [sum(column) for column in zip(*self._exchange(purpose, *numbers), strict=True)]

    def add_and_share(
        self, purpose: Purpose, numbers: Sequence[int], shared: Sequence[int]
    ) -> tuple[list[int], list[list[int]]]:
        """The sums of `numbers`, and each rank's `shared`, in one message."""
        rows, count = self._exchange(purpose, *numbers, *shared), len(numbers)
        return [sum(row[i] for row in rows) for i in range(count)], [row[count:] for row in rows]

    def gather(self, value: T, purpose: Purpose = Purpose.GATHER) -> list[T]:
        self._exchange(purpose)
        return self._gather(value)

    def each(
        self,
        work: Callable[[], T],
        elsewhere: type[Exception] = CheckpointError,
        purpose: Purpose = Purpose.GATHER,
    ) -> list[T]:
        """Every rank's result. If any rank raises, the others raise an `elsewhere`."""
        result: Any = None
        try:
            result = work()
        except Exception as error:
            self.gather((None, str(error) or repr(error)), purpose)
            known_to_all(error)
            raise
        outcomes = self.gather((result, None), purpose)
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise known_to_all(elsewhere(f"On rank {rank}: {failure}"))
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """The result of work that only the first rank does."""
        return cast(T, self.each(work if self.rank == 0 else lambda: None)[0])

    def apart(self) -> "RankGroup":
        """The same ranks in a new group on the host, which another thread can use."""
        return self if self._alone else RankGroup(_new_host_group(self.group or dist.group.WORLD))

    @contextlib.contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """If the block raises, make the other ranks raise at their next meeting, and not hang."""
        try:
            yield
        except Exception as error:
            self.report(error)
            raise

    def report(self, error: BaseException) -> None:
        if not (self._alone or is_known_to_all(error)):
            try:
                self._exchange(Purpose.FAILED)
            except RankError as answer:
                known_to_all(error, has_arrived=can_talk_after(answer))

    def first_ranks(self, tensor: Tensor) -> Tensor:
        """The first rank's value of a tensor on the host."""
        tensor = tensor.clone()
        dist.broadcast(tensor, group=self._host_group(), group_src=0)
        return tensor

    def _gather(self, value: T) -> list[T]:
        if self._alone:
            return [value]
        gathered: list[Any] = [None] * self.size
        with talking():
            dist.all_gather_object(gathered, value, group=self._host_group())
        return gathered

    def _exchange(self, purpose: Purpose, *values: int) -> list[list[int]]:
        if self._alone:
            return [list(values)]
        rows = torch.zeros(self.size, MESSAGE_LENGTH, dtype=torch.int64, device="cpu")
        rows[self.rank, : 1 + len(values)] = torch.tensor([CODES[purpose], *values], device="cpu")
        with talking():
            dist.all_reduce(rows, group=self._host_group())
        check_purposes(rows[:, 0].tolist())
        return rows[:, 1 : 1 + len(values)].tolist()

    def _host_group(self) -> dist.ProcessGroup:
        """A group for tensors on the host. Through NCCL, reading them would stall the device."""
        group = self.group or dist.group.WORLD
        assert group is not None
        _linger_at_exit()
        if "cpu:" in dist.get_backend_config(group):
            return group
        if group not in _host_groups:
            _host_groups[group] = _new_host_group(group)
        return _host_groups[group]

    # On the state's device.

    def sum(self, tree: Tree, member: Tensor) -> Tree:
        """The tree summed over ranks, in one bucket per dtype.

        `member` is any tensor of the state, which under `vmap` tells how many models there are.
        """
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for leaf in pytree.tensors(tree):
            by_dtype.setdefault(leaf.dtype, []).append(leaf.flatten())
        buckets = [torch.cat(xs).to(_WIRE.get(dtype, dtype)) for dtype, xs in by_dtype.items()]
        sums = [self.sum_over(bucket, member) for bucket in buckets]
        pieces = {
            dtype: iter(bucket.to(dtype).split([x.numel() for x in xs]))
            for (dtype, xs), bucket in zip(by_dtype.items(), sums, strict=True)
        }
        return pytree.map_tensors(lambda leaf: next(pieces[leaf.dtype]).view(leaf.shape), tree)

    def sum_over(self, bucket: Tensor, member: Tensor) -> Tensor:
        """One tensor's sum, which may be written over it."""
        if torch_private.transforming():
            apply: Callable[..., Tensor] = _SumOfEachMember.apply
            return apply(bucket, member, self.group)
        with talking(bucket.is_cpu):
            dist.all_reduce(bucket, group=self.group)
        return bucket

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite tensors with the first rank's."""
        for tensor in map(local_tensor, tensors):
            wire = tensor.to(_WIRE.get(tensor.dtype, tensor.dtype)).contiguous()
            dist.broadcast(wire, group=self.group, group_src=0)
            if wire is not tensor:
                tensor.copy_(wire)


class _InAGraph(RankGroup):
    """Under a user's `torch.compile`, Python cannot ask the others, and takes them for alike."""

    def meet(self, position: Moment, form: T) -> list[T]:
        return [form] * self.size

    def gather(self, value: T, purpose: Purpose = Purpose.GATHER) -> list[T]:
        return [value] * self.size

    def reporting_failure(self) -> Any:
        return contextlib.nullcontext()

    def sum_over(self, bucket: Tensor, member: Tensor) -> Tensor:
        dist.all_reduce(bucket, group=self.group)
        return bucket


class _SumOfEachMember(torch.autograd.Function):
    """An all-reduce under `vmap`. A rank without data has one value for all members."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(
        info: Any, dims: tuple[int | None, ...], bucket: Tensor, _: Tensor, group: Any
    ) -> tuple[Tensor, int]:
        if dims[0] is None:
            bucket = bucket.expand(info.batch_size, *bucket.shape)
        bucket = bucket.movedim(dims[0] or 0, 0).contiguous()
        dist.all_reduce(bucket, group=group)
        return bucket, 0
