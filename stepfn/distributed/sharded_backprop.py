"""One forward and backward pass over parameters that a `Lender` gathers.

A compiler cannot trace such gathering. So the loss runs as written, and each block is a stage.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from stepfn.autodiff.backward import differentiate
from stepfn.autodiff.checks import Audit, reaches_nothing
from stepfn.autodiff.forward import Outcome, Question, forward
from stepfn.autodiff.passes import (
    Model,
    Result,
    backward_pass,
    pass_autocast,
    scratch_buffers,
    taped_if_need_be,
)
from stepfn.compat import torch_private
from stepfn.core import timing
from stepfn.core.state import TrainState
from stepfn.distributed.blocks import blocks_of
from stepfn.distributed.param_gatherer import Lender
from stepfn.errors import ModelError
from stepfn.model.skeleton import Buffers
from stepfn.tensors import prng, pytree

Run = Callable[..., Any]


def run(lender: Lender, owner: object, question: Question, state: TrainState) -> Result:
    model = Model(state._skeleton, state._params, state.buffers, state._plan.autocast)
    audit = Audit(owner, state)
    forwards: dict[str, Run] = {}
    if state._plan.backend._compiles and hasattr(state._skeleton, "root"):
        known = state._skeleton.fit_blocks.setdefault(owner, {})
        if state.training not in known:
            known[state.training] = _fit_to_compile(lender, question, model, state)
        stage = functools.partial(_as_stage, owner, state)
        forwards = {name: functools.partial(stage, m) for name, m in known[state.training].items()}
    lender.careful = audit.is_first
    with prng.borrow(state):
        if state.training:
            result = _train(lender, question, model, audit, forwards)
        else:
            evaluate = functools.partial(_evaluate, lender, question, model, forwards)
            result = taped_if_need_be(audit, question, evaluate)
    audit.came_through()
    return result


def _train(
    lender: Lender, question: Question, model: Model, audit: Audit, forwards: dict[str, Run]
) -> Result:
    layout, buffers = model.skeleton.layout, scratch_buffers(model)
    gradients: list[Tensor | None] = [None] * len(layout.names)
    used = [False] * len(layout.names)

    def receive(index: int, gradient: Tensor) -> None:
        used[index] = True
        if lender.scatter is not None:
            lender.scatter.add(index, gradient, outcome.factor)
        else:
            earlier = gradients[index]
            gradients[index] = gradient if earlier is None else earlier + gradient

    with _bound(lender, model, buffers, True, True, forwards) as bound:
        with timing.section("forward"):
            outcome = _forward(bound, question, model)
        audit.check_graph(outcome.objective, ())
        lender.receive = receive
        with backward_pass(model, buffers, outcome, False) as moved:
            differentiate(outcome.objective, [lender.anchor], False, reentrant=True)
    if not any(used) and outcome.weight != 0:
        raise reaches_nothing()
    raw = layout.pack(gradients, lender.device) if lender.scatter is None else None
    return Result(outcome, moved, raw, layout.flags(tuple(used), lender.device))


def _evaluate(
    lender: Lender, question: Question, model: Model, forwards: dict[str, Run], taped: bool
) -> Result:
    with _bound(lender, model, scratch_buffers(model), False, taped, forwards) as bound:
        return Result(_forward(bound, question, model), model.buffers)


def _forward(bound: Any, question: Question, model: Model) -> Outcome:
    try:
        with pass_autocast(model):
            return forward(bound, question.private_copy())
    except RuntimeError as error:
        if "functorch" in str(error) or "torch.func" in str(error):
            raise ModelError(
                "The loss uses torch.func, which cannot reach parameters that shard(grads, "
                "'params') gathers as they are read. Use shard(grads, 'optimizer')."
            ) from error
        if "requires_grad flags of leaf" not in str(error):
            raise
        raise ModelError(
            "The loss sets requires_grad on a parameter, which shard(grads, 'params') has only "
            "lent to it. Use detach() or torch.no_grad(), or shard(grads, 'optimizer')."
        ) from error


@contextmanager
def _bound(
    lender: Lender,
    model: Model,
    buffers: Buffers,
    training: bool,
    taped: bool,
    forwards: dict[str, Run],
) -> Iterator[Any]:
    fetch = functools.partial(lender.fetch, prepare=model.skeleton.hook if taped else None)
    with (
        torch.set_grad_enabled(taped),
        lender.one_pass(taped),
        model.skeleton.lent(fetch, buffers, training) as bound,
    ):
        for name, function in forwards.items():  # The skeleton undoes this too.
            vars(bound.get_submodule(name))["forward"] = function
        yield bound


def _fit_to_compile(
    lender: Lender, question: Question, model: Model, state: TrainState
) -> dict[str, nn.Module]:
    """Try a forward pass. A compiled block is one node to autograd, which cannot be differentiated
    twice, and would pass zeros back from an output that the loss ignores.
    """
    root: nn.Module = vars(model.skeleton)["root"]
    blocks = {
        name: module
        for name, module in blocks_of(root).items()
        if next(module.children(), None) is not None and "forward" not in vars(module)
    }

    def watched(name: str, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = type(module).forward(module, *args, **kwargs)
        if sum(tensor.requires_grad for tensor in pytree.tensors(result)) > 1:
            blocks.pop(name, None)
        return result

    forwards: dict[str, Run] = {n: functools.partial(watched, n, m) for n, m in blocks.items()}
    buffers = scratch_buffers(model)
    with (
        prng.borrow(state),
        _bound(lender, model, buffers, state.training, True, forwards) as bound,
    ):
        _forward(bound, question, model)
    return {} if lender.read_back else blocks


def _as_stage(
    owner: object, state: TrainState, model: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    """Blocks of one class and size share their compiled code."""
    tables = [(module, torch_private.own_parameters(module)) for module in model.modules()]
    try:
        for module, table in tables:
            torch_private.set_own_parameters(module, dict(table.items()))
        key: Any = owner, type(model), state.training, tuple(p.shape for p in model.parameters())
        shapes = [tensor.shape for tensor in pytree.tensors((args, kwargs))]
        return state._plan.backend._run(
            block, key, lambda stage: stage(model, args, kwargs), shapes
        )
    finally:
        for module, table in tables:
            torch_private.set_own_parameters(module, table)


def block(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(model).forward(model, *args, **kwargs)
