"""The executors under which a backend traces a whole step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import traceback

from stepfn.compat import torch_private
from stepfn.core import Batch, TrainState
from stepfn.core.batch import Microbatches
from stepfn.core.layer import Layer
from stepfn.core.seeding import stream_of
from stepfn.core.split import Parts, sized_parts
from stepfn.errors import CannotCompile
from stepfn.execution.clocks import Clocks
from stepfn.execution.executor import Compiling, Result
from stepfn.execution.forward import LossInputs
from stepfn.execution.functional import Mapped, forward_only
from stepfn.execution.passes import Model, Pass, PassResult, fused, model_of, traced_pass
from stepfn.execution.update import Update
from stepfn.model.skeleton import Skeleton
from stepfn.tensors import ops, prng, pytree
from stepfn.tensors.pytree import Tree

T = TypeVar("T")

# The keys under which a node's metadata has the number of its pass, and of its seeded block.
PASS, BLOCK = "stepfn_pass", "stepfn_block"
# Tracing and compiling take time for each parameter in each pass.
_MOST_PASSES, _MOST_TENSORS = 8, 128


def _argsort_if(is_needed: Tensor, values: Tensor) -> Tensor:
    return values.argsort(stable=True) if is_needed else torch.arange(len(values), device="cpu")


# An operator, so that it can branch inside a graph. After a `torch.cond`, the Dynamo of torch 2.13
# loses track of attributes.
torch.library.define("stepfn::argsort_if", "(Tensor is_needed, Tensor values) -> Tensor")
torch.library.impl("stepfn::argsort_if", "cpu", _argsort_if)
torch.library.register_fake(
    "stepfn::argsort_if", lambda _, x: torch.empty_like(x, dtype=torch.int64)
)


class Recording(Compiling):
    """The step's Python runs once, and leaves here what the host must do around its graph."""

    def __init__(self, skeleton: Skeleton, clocks: Clocks, has_users_layer: bool) -> None:
        self.clocks, self._has_users_layer = clocks, has_users_layer
        self.conditions: list[Tensor] = []  # If one is false, the step must run as it is written.
        self.seeded_blocks: list[tuple[int, prng.Stream]] = []  # what each one's seed comes from
        self.in_place = False  # whether the update may be written over the state
        self._passes = 0
        self._most_passes = max(1, min(_MOST_PASSES, _MOST_TENSORS // len(skeleton.layout.names)))

    def _expect_passes(self, count: int) -> None:
        if self._passes + count > self._most_passes:
            raise CannotCompile("a graph of all its passes would take too long to compile")

    def _next_pass(self) -> AbstractContextManager[Any]:
        self._expect_passes(1)
        self._passes += 1
        return traceback.annotate({PASS: self._passes})

    def fusing(self, defer: Callable[..., Any], refuse: Callable[[str], None]) -> Any:
        return nullcontext()  # A step with a fused head is traced only for its guards.

    def split(self, batch: Batch, count: int) -> Parts:
        self._expect_passes(len(batch.parts) if isinstance(batch, Microbatches) else count)
        return sized_parts(batch, count)

    def seeded(self, state: TrainState, tag: prng.Tag) -> AbstractContextManager[Any]:
        """In place of seeding the generators for a block, mark its nodes."""
        rng: Any = state.rng
        self.seeded_blocks.append((rng.count, stream_of(state, tag)))
        return traceback.annotate({BLOCK: len(self.seeded_blocks) - 1})

    def loss_and_grad(self, owner: object, inputs: LossInputs, state: TrainState) -> PassResult:
        with self._next_pass():
            return self._by_backprop(owner, inputs, state)

    def run_pass(self, one: Pass) -> PassResult:
        state, model = one.state, model_of(one.state)
        inputs = model[1:3], one.inputs.batch, state.carry
        if torch_private.transforming() or ops.needs_grad(inputs):
            return self._transformed(one)
        if state.training:
            return self._train(one)
        with self.seeded(state, None), torch.no_grad():
            return forward_only(one.inputs, model)

    def _train(self, one: Pass) -> PassResult:
        return fused(one)

    def _transformed(self, one: Pass) -> PassResult:
        raise CannotCompile("one of its combinators differentiates or maps the step inside it")

    def update(self, owner: object, job: Update, state: TrainState) -> Result:
        self.in_place = self.in_place or job.donate
        return super().update(owner, job, state)

    def mapped(
        self, owner: Layer[Any], function: Mapped, state: TrainState, batch: Batch, instead: str
    ) -> Tree:
        """As in the stage of a mapped function, all of it is one pass under `Compiling`."""
        with self.seeded(state, None), self._next_pass(), torch.no_grad():
            ops.AMBIENT.recording = None
            try:
                return function(state._within(own_vmap=True), batch)
            finally:
                ops.AMBIENT.recording = self

    def joined_rng(self, stacked: Any) -> Any:
        return prng.Advanced(stacked.count, ())

    def every(
        self, before: Tensor, n: int, branch: Callable[[bool], T], select: Callable[[Tensor], T]
    ) -> tuple[Tensor, T]:
        calls, due = self.clocks.tick(before, n)
        return calls, branch(due)

    def argsort_if(self, is_needed: Tensor, values: Tensor) -> Tensor:
        order: Tensor = torch.ops.stepfn.argsort_if(is_needed, values)
        return order


class Outline(Recording):
    """For a trace that is wanted for its guards alone, and so need not compute the right values.

    It has no backward pass, and leaves out a pass that would read the Python of an earlier one.
    """

    def __init__(self, skeleton: Skeleton, clocks: Clocks, has_users_layer: bool) -> None:
        super().__init__(skeleton, clocks, has_users_layer)
        self._seen: list[tuple[object, object, PassResult]] = []

    def _expect_passes(self, count: int) -> None:
        pass

    def _transformed(self, one: Pass) -> PassResult:
        return Compiling.run_pass(self, one)

    def argsort_if(self, is_needed: Tensor, values: Tensor) -> Tensor:
        return values.argsort()

    def _train(self, one: Pass) -> PassResult:
        leaves = list(pytree.walk((one.inputs.batch, one.state.carry)))
        is_plain = all(isinstance(x, (Tensor, type(None))) for _, x in leaves)
        if self._has_users_layer or not is_plain:  # Either may steer the loss another way.
            return fused(one, _without_backward)
        form = [(path, x is None or (x.shape, x.dtype)) for path, x in leaves]
        for owner, own_form, result in self._seen:
            if owner is one.owner and own_form == form:
                return result
        self._seen.append((one.owner, form, fused(one, _without_backward)))
        return self._seen[-1][2]


# Before torch 2.13, Dynamo cannot trace `requires_grad_()`.
_ON_TAPE = torch.zeros((), device="cpu", requires_grad=True)


def _without_backward(inputs: LossInputs, model: Model) -> tuple[Any, ...]:
    values, hooked = model.params.leaves(), model.skeleton.after_hooks
    return traced_pass(inputs, model, [x + _ON_TAPE for x in values], lambda _: hooked(values))
