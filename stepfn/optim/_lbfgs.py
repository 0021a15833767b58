"""L-BFGS. `torch.optim.LBFGS` itself does the search, over copies of the parameters."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from stepfn.errors import ArgumentError, CompositionError, check_count, check_flag, check_number
from stepfn.optim._descent import Descent, wide_copy
from stepfn.optim._schedules import Rate
from stepfn.optim._transform import Facts, Moves, Optimizer, Settings, Updates
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree, storage
from stepfn.tensors.names import by_name
from stepfn.tensors.pytree import Tree

_LINE_SEARCHES = (None, "strong_wolfe")


def lbfgs(
    lr: Rate = 1,
    max_iter: int = 20,
    max_eval: int | None = None,
    tolerance_grad: float = 1e-7,
    tolerance_change: float = 1e-9,
    history_size: int = 100,
    line_search_fn: str | None = None,
    maximize: bool = False,
) -> Optimizer:
    """`torch.optim.LBFGS`. Give it directly to `optimize` or `make_step`, which supply the closure.

    - The metrics, the new buffers and the new carry come from the first evaluation. If that is
      empty or not finite, there is no search.
    - If the search ends at values that are not finite, `finite` is false and `grad_norm` is NaN, so
      `skip_nonfinite` skips the step. `explain` names the first bad evaluation.
    - A point at which `drop_nonfinite` or `split_on_oom` drops more data has an infinite loss.
    - As in torch, the history can change a parameter that the current batch does not use.
    - The search waits for the device, so it cannot be captured in a CUDA graph.

    Args:
        lr: The step size, or a schedule of it.
        max_iter: The most iterations in one update.
        max_eval: The most evaluations of the gradient in one update. By default, 1.25 `max_iter`.
        tolerance_grad: An update ends once no element of the gradient is larger.
        tolerance_change: It ends too once the loss or the parameters change by less.
        history_size: How many past steps are kept. Each takes two copies of the parameters.
        line_search_fn: `"strong_wolfe"`, or `None` for no line search.
        maximize: Climb the loss.

    Raises:
        CompositionError: With `chain`, `groups`, a clip, `shard`, tensor parallelism, `vmap`,
            `accumulate_calls` or `add_noise`. Also if you differentiate the step, or call `update`.

    Examples:
        >>> step = sf.make_step(lambda w, x: (w - x).square().mean(), optim.lbfgs())
        >>> step(step.init(torch.zeros(())), torch.tensor([2.0, 4.0]))[0].params
        tensor(3.)
    """
    check_count("max_iter", max_iter)
    if max_eval is not None:
        check_count("max_eval", max_eval)
    check_number("tolerance_grad", tolerance_grad)
    check_number("tolerance_change", tolerance_change)
    check_count("history_size", history_size)
    if line_search_fn not in _LINE_SEARCHES:
        raise ArgumentError(
            f"line_search_fn must be one of {_LINE_SEARCHES}, not {line_search_fn!r}."
        )
    check_flag("maximize", maximize)
    tolerances = tolerance_grad, tolerance_change
    return Lbfgs(lr, max_iter, max_eval, *tolerances, history_size, line_search_fn, maximize)


class Evaluation(NamedTuple):
    loss: Tensor
    gradient: FlatTree

    def is_finite(self) -> bool:
        return _is_finite(self.loss, self.gradient)


class Outcome(NamedTuple):
    """Where a search has ended."""

    params: FlatTree
    opt_state: Tree
    finite: bool

    @staticmethod
    def failed(params: FlatTree, opt_state: Tree) -> "Outcome":
        """If no guard skips it, the weights become NaN, as with any other optimizer."""
        spoilt = params.refill([leaf * torch.nan for leaf in params.leaves()])
        return Outcome(spoilt, ops.clone(opt_state), False)


Evaluate = Callable[[FlatTree], Evaluation]


@attrs.frozen(repr=False, eq=False)
class Lbfgs(Descent):
    """The step calls `search`, and puts its result into the settings for `apply`."""

    max_iter: int
    max_eval: int | None
    tolerance_grad: float
    tolerance_change: float
    history_size: int
    line_search_fn: str | None
    maximize: bool

    made_by = staticmethod(lbfgs)

    @property
    def facts(self) -> Facts:
        return Facts(descends=True, host_work="lbfgs() searches in Python")

    def check_part_of(self, outer: str) -> None:
        raise CompositionError(
            f"lbfgs() evaluates the loss itself, over all parameters, so it cannot go in {outer}()."
            "\nGive it to optimize() or make_step() alone, without clip=. To bound its steps, pass "
            "line_search_fn='strong_wolfe'."
        )

    def init_state(self, params: Tree) -> Tree:
        return _from_torch({}, params, self.history_size)

    def update(self, grads: Tree, opt_state: Tree, params: Tree, count: Tensor) -> Updates:
        raise CompositionError(
            "lbfgs() evaluates the loss several times for one update, but update() gets only one "
            "gradient.\nLet a step call it: optimize(grads, lbfgs())."
        )

    def search(
        self, evaluate: Evaluate, first: Evaluation, params: FlatTree, opt_state: Tree, lr: float
    ) -> Outcome:
        """One `step` of torch's optimizer. `first` is the evaluation at `params`."""
        options = {**self.arguments(), "lr": lr}
        # Before 2.14 torch's has no `maximize`.
        closure = _Closure(evaluate, first, params, options.pop("maximize"))
        optimizer = torch.optim.LBFGS(closure.live, **options)
        state = optimizer.state[closure.live[0]]
        state.update(_to_torch(opt_state, params))
        try:
            optimizer.step(closure)
        except _Diverged:
            return Outcome.failed(params, opt_state)
        except RuntimeError as error:
            # Where the loss is NaN, torch lengthens the step until its dtype cannot hold it.
            if closure.all_finite or "without overflow" not in str(error):
                raise
            return Outcome.failed(params, opt_state)
        found = closure.params()
        # The line search may have backed away from a bad point, or have ended on one.
        finite = _is_finite(found) and (closure.all_finite or evaluate(found).is_finite())
        new_state = _from_torch(state, params, self.history_size)
        return Outcome(found, new_state, finite and _is_finite(new_state))

    def apply(
        self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings, moves: Moves
    ) -> Updates:
        if moves is None or not moves.applied:
            return params, ops.clone(opt_state)
        return settings["outcome"].params, settings["outcome"].opt_state

    def updated(self, params: Tree, updates: Tree) -> Tree:
        """`apply` gives the new parameters themselves, since a difference would be rounded."""
        return updates


class _Diverged(Exception):
    """The trial parameters are not finite, so that the loss is not run on them."""


class _Closure:
    """What torch's optimizer calls. It moves `live`, which are the parameters in fp32 or wider."""

    def __init__(self, evaluate: Evaluate, first: Evaluation, start: FlatTree, climb: bool) -> None:
        self._evaluate, self._known, self._start, self._climb = evaluate, [first], start, climb
        self.live = [wide_copy(leaf) for leaf in start.leaves()]
        self.all_finite = True

    def __call__(self) -> Any:
        evaluation = self._known.pop() if self._known else self._trial()
        for param, gradient in zip(self.live, evaluation.gradient.leaves(), strict=True):
            param.grad = (-gradient if self._climb else gradient).to(param.dtype).contiguous()
        return -evaluation.loss if self._climb else evaluation.loss

    def params(self) -> FlatTree:
        pairs = zip(self.live, self._start.leaves(), strict=True)
        return self._start.refill([new.to(old.dtype) for new, old in pairs])

    def _trial(self) -> Evaluation:
        if not _is_finite(params := self.params()):
            raise _Diverged
        evaluation = self._evaluate(params)
        self.all_finite &= evaluation.is_finite()
        return evaluation


def _is_finite(*trees: Tree) -> bool:
    return bool(torch.stack([tensor.isfinite().all() for tensor in storage(trees)]).all())


# torch keeps vectors over all parameters. Here each is split by parameter name, so that a
# checkpoint does not depend on their order. Of the history, the first `count` rows are filled,
# oldest first.


_VECTORS = ("d", "prev_flat_grad")
_HISTORIES = ("old_dirs", "old_stps")


def _to_torch(opt_state: Tree, params: Tree) -> dict[str, Any]:
    """In new memory, since torch writes to it."""
    names, count = ops.names(params), int(opt_state["count"])

    def joined(key: str, rows: slice = slice(None)) -> Tensor:
        return torch.cat([opt_state[key][name][rows] for name in names], -1)

    return {
        **{key: opt_state[key].item() for key in ("n_iter", "func_evals", "t")},
        **{key: joined(key) for key in _VECTORS},
        # Each row on its own, since BLAS may round differently at another alignment.
        **{key: [row.clone() for row in joined(key, slice(count))] for key in _HISTORIES},
        "ro": list(opt_state["ro"][:count].clone()),
        "H_diag": opt_state["H_diag"].clone(),
    }


def _from_torch(state: dict[str, Any], params: Tree, history_size: int) -> Tree:
    named = by_name(params)
    sizes = [param.numel() * (2 if param.is_complex() else 1) for param in named.values()]
    dtypes = [ops.wide(param.dtype).to_real() for param in named.values()]
    dtype, device = functools.reduce(torch.promote_types, dtypes), next(iter(named.values())).device

    def scalar(value: float | Tensor, dtype: torch.dtype) -> Tensor:
        return torch.as_tensor(value, dtype=dtype, device=device).clone()

    def table(rows: list[Tensor], length: int, *shape: int) -> Tensor:
        filled = torch.zeros(length, *shape, dtype=dtype, device=device)
        if rows:
            torch.stack(rows, out=filled[: len(rows)])
        return filled

    def split(vectors: Tensor) -> dict[str, Tensor]:
        return dict(zip(named, vectors.split(sizes, -1), strict=True))

    zeros = functools.partial(torch.zeros, sum(sizes), dtype=dtype, device=device)
    return {
        **{key: scalar(state.get(key, 0), torch.int64) for key in ("n_iter", "func_evals")},
        "t": scalar(state.get("t", 0), ops.precise(device)),
        **{key: split(state[key] if key in state else zeros()) for key in _VECTORS},
        **{key: split(table(state.get(key, []), history_size, sum(sizes))) for key in _HISTORIES},
        "ro": table(state.get("ro", []), history_size),
        "H_diag": scalar(state.get("H_diag", 1), dtype),
        "count": scalar(len(state.get("ro", [])), torch.int64),
    }
