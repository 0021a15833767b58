"""The calls of torch that lazy logits can serve without all their values.

A call that selects tokens or works on each token's logits gives a new recipe. One that reduces
them, such as a cross-entropy or an `argmax`, runs in chunks. For any other the answer is `None`.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from stepfn.compat import devices
from stepfn.logits.chunked import in_chunks, slice_rows
from stepfn.logits.deferred import ByRow, Deferred, Program, constant, deferred_in
from stepfn.tensors import mirrors, ops, pytree

Function = Callable[..., Any]
Kwargs = dict[str, Any]

_ELEMENTWISE = {
    *("add", "radd", "sub", "rsub", "mul", "rmul", "div", "rdiv", "truediv", "rtruediv", "neg"),
    *("exp", "log", "tanh", "sigmoid", "square", "pow", "abs", "clamp", "masked_fill", "logaddexp"),
}
_CASTS = {"to", "type_as", "float", "double", "half", "bfloat16", "contiguous"}
_NORMALISERS = {"softmax", "log_softmax"}
_REDUCTIONS = {"logsumexp", "argmax", "max", "amax", "sum", "mean", "gather"}
_REDUCTIONS_WITH_DIM_THIRD = {"topk", "take_along_dim"}
# With the place of `dim` among the arguments, the tensor's included.
_OF_TOKENS = {"squeeze": 1, "select": 1, "narrow": 1, "index_select": 1, "unflatten": 1}
_OF_TOKENS |= {"unsqueeze": 1, "unbind": 1, "split": 2, "chunk": 2, "tensor_split": 2}


def without_values(func: Function, name: str, args: Sequence[Any], kwargs: Kwargs) -> Any:
    """The call's result, in which a `Deferred` stands for logits, as it does in the arguments."""
    if "input" in kwargs:
        kwargs = dict(kwargs)
        args = (kwargs.pop("input"), *args)
    if kwargs.get("out") is not None or not args:
        return None
    if name in _ELEMENTWISE:
        return _elementwise(func, args, kwargs)
    logits = args[0]
    if name.startswith("new_") or (name in ("to", "type_as") and not isinstance(logits, Deferred)):
        return func(*map(_empty, args), **kwargs)  # They lend only their dtype and device.
    if not isinstance(logits, Deferred):
        return None
    if func in _LOSSES:
        call = _signature(func).bind(*args, **kwargs)
        call.apply_defaults()
        options = dict(call.arguments)
        is_legacy = (options.pop("size_average"), options.pop("reduce")) != (None, None)
        if is_legacy or options["reduction"] not in ("none", "sum", "mean", "batchmean"):
            return None
        return _LOSSES[func](**options)
    if len(deferred_in((args, kwargs))) > 1:
        return None
    if name == "detach":
        return logits.detached()
    if name in _CASTS:
        empty = func(_empty(logits), *args[1:], **kwargs)
        if empty.device != logits.hidden.device or not empty.is_floating_point():
            return None
        return (
            logits if empty.dtype == logits.dtype else _step(Tensor.to, (logits, empty.dtype), {})
        )
    if name == "getitem" and _picks_classes(args[1], logits):
        *rows, classes = torch.broadcast_tensors(*args[1])
        index = torch.where(classes < 0, classes + logits.classes, classes)[..., None]
        chosen = logits.with_rows(lambda x: x[tuple(rows)])
        return _along_classes(torch.gather, "gather", (chosen, -1, index), {})[..., 0]
    if name in _NORMALISERS | _REDUCTIONS | _REDUCTIONS_WITH_DIM_THIRD:
        return _along_classes(func, name, args, kwargs)
    return _rearranged(func, name, args, kwargs)


def _picks_classes(key: Any, logits: Deferred) -> bool:
    """As in `logits[torch.arange(n), labels]`, with no more picks than there are tokens."""
    if type(key) is not tuple or len(key) != len(logits.shape) or logits.transposed:
        return False
    if not all(isinstance(x, Tensor) and x.dtype == torch.int64 and x.ndim for x in key):
        return False
    count: int = torch.broadcast_shapes(*[x.shape for x in key]).numel()
    return bool(key[-1].device == logits.hidden.device) and count <= logits.tokens.numel()


def _empty(x: Any) -> Any:
    """No rows of it. A call on those tells the dtype, and raises for a mistake."""
    if isinstance(x, Deferred):
        return x.hidden.new_empty(0, x.classes, dtype=x.dtype)
    return x.tensor.new_empty(0, x.tensor.shape[-1]) if isinstance(x, ByRow) else x


def _step(func: Function, args: Sequence[Any], kwargs: Kwargs) -> Deferred:
    first, leaves = deferred_in((args, kwargs))[0], pytree.leaves((args, kwargs))
    empty_args, empty_kwargs = pytree.map_leaves(_empty, (tuple(args), kwargs))
    with torch.no_grad():
        dtype = func(*empty_args, **empty_kwargs).dtype
    operands = [x.tensor if isinstance(x, ByRow) else x for x in leaves]
    trained = any(getattr(x, "requires_grad", False) for x in operands)
    return Deferred(func, tuple(args), kwargs, dtype, first.classes, trained, first.transposed)


def _elementwise(func: Function, args: Sequence[Any], kwargs: Kwargs) -> Deferred | None:
    first, *others = deferred_in((args, kwargs))
    if any((x.shape, x.transposed) != (first.shape, first.transposed) for x in others):
        return None

    def fits(x: Tensor) -> bool:
        if x.ndim == 0 or first.transposed or x.ndim > len(first.shape):
            return x.ndim == 0
        sizes = zip(reversed(x.shape), reversed(first.shape), strict=False)
        is_small = x.shape[-1] == 1 or x.shape[:-1].numel() == 1
        # One as large that needs a gradient is logits too, which some other layer has held whole.
        is_data = x.shape == first.shape and not x.requires_grad
        return all(a in (1, b) for a, b in sizes) and (is_small or is_data)

    def operand(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return constant(x)
        x = x.clone()  # It may be written to before the logits are computed.
        if x.shape[:-1].numel() == 1:
            return x.flatten() if x.ndim else x
        return ByRow(x.expand(*first.tokens, x.shape[-1]))

    if not all(map(fits, pytree.tensors((args, kwargs)))):
        return None
    return _step(func, *pytree.map_leaves(operand, (tuple(args), kwargs)))


def _dim(place: int, args: Sequence[Any], kwargs: Kwargs, default: int | None = None) -> Any:
    dim = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("axis", default))
    return dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim


def _along_classes(func: Function, name: str, args: Sequence[Any], kwargs: Kwargs) -> Any:
    logits, place = args[0], 2 if name in _REDUCTIONS_WITH_DIM_THIRD else 1
    ndim, dim = len(logits.shape), _dim(place, args, kwargs, -1 if name == "topk" else None)
    if name in ("sum", "mean") and len(args) == 1 and not kwargs:
        return func(_reduced(func, (logits, -1), {}))
    classes = 1 if logits.transposed else ndim - 1
    if not isinstance(dim, int) or dim not in (classes, classes - ndim):
        return None
    kwargs = {key: x for key, x in kwargs.items() if key not in ("dim", "axis")}
    if len(args) > place:
        args = (*args[:place], -1, *args[place + 1 :])
    else:
        kwargs["dim"] = -1
    if name in _NORMALISERS:
        return _step(func, args, kwargs)
    if indices := pytree.tensors((args, kwargs)):
        if logits.transposed or indices[0].shape[:-1] != logits.tokens:
            return None
        if (picked := _picked(logits, indices[0])) is not None:
            return picked
    result = _reduced(func, *pytree.map_tensors(ByRow, (tuple(args), kwargs)))
    return pytree.map_tensors(lambda x: x.mT if logits.transposed and x.ndim == 3 else x, result)


def _reduced(func: Function, args: Sequence[Any], kwargs: Kwargs, **options: Any) -> Any:
    hidden, classes = args[0].hidden, int(args[0].classes)
    return in_chunks(func, args, kwargs, hidden, slice_rows(classes, hidden.device), **options)


def _picked(logits: Deferred, index: Tensor) -> Tensor | None:
    """A few of each token's logits need only their rows of the weight, short of a softmax."""
    program, tensors = Program.of(logits, index.ndim - 1)
    has_softmax = any(step[0].__name__.endswith("softmax") for step in program.steps)
    if has_softmax or index.shape[-1] * logits.hidden.shape[-1] > max(logits.classes, 4096):
        return None
    rows = index.flatten(0, -2)

    def of_head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        found = (ops.widen(F.embedding(rows, weight)) * hidden[:, None]).sum(-1)
        return (found if bias is None else found + bias[rows]).to(weight.dtype)

    def of_other(x: Tensor) -> Tensor:
        if x.ndim == 1:  # Expanded, it would get a gradient as large as the logits.
            return x.expand(logits.classes)[rows]
        return x if x.ndim == 0 or x.shape[1] == 1 else x.gather(1, rows)

    operands = program.operands(tensors)
    tensors = [of_other(x) if i in program.read else x for i, x in enumerate(tensors)]
    with devices.no_autocast(index.device):
        picked: Tensor = program([of_head(*x) for x in operands], tensors)
    return picked.view(index.shape)


# Losses


def _of_labels(
    func: Function,
    input: Deferred,
    target: Any,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    **options: float,
) -> Tensor | None:
    """A cross-entropy or a negative log-likelihood, computed in fp32 or wider."""
    is_soft = isinstance(target, Deferred) or (
        torch.is_tensor(target) and target.is_floating_point()
    )
    fits = (
        (input.transposed or len(input.tokens) == 1)
        and reduction != "batchmean"
        and isinstance(target, Tensor | Deferred)
        and target.shape == (input.shape if is_soft else input.tokens)
        and not (is_soft and input.transposed)
        and not (weight is not None and weight.requires_grad)
    )
    if not fits:
        return None
    ignored, options = int(ignore_index), {name: float(x) for name, x in options.items()}

    def each(logits: Tensor, labels: Tensor, weight: Tensor | None) -> Any:
        logits = ops.widen(logits)
        weight = weight if weight is None else weight.to(logits.dtype)
        return func(logits, labels, weight, ignore_index=ignored, reduction="none", **options)

    counted: Any = None if is_soft else mirrors.mapped(lambda x: x != ignored, target)
    count = input.hidden.new_ones((), dtype=ops.wide(input.dtype))
    if reduction == "mean" and is_soft:
        count = count * input.tokens.numel()
    elif reduction == "mean":
        weights = counted if weight is None else weight[target.long() * counted] * counted
        count = weights.sum(dtype=count.dtype)
    share = None if reduction == "none" else 1 / torch.where(count == 0, 1, count)
    args = input, ByRow(target) if isinstance(target, Tensor) else target, weight
    loss: Tensor = _reduced(each, args, {}, counted=counted, share=share)
    if reduction == "mean":
        loss = loss + torch.where(count == 0, torch.nan, 0)
    if torch.is_autocast_enabled(loss.device.type):
        return loss
    return loss.to(torch.promote_types(input.dtype, target.dtype))


def _kl_div(input: Deferred, target: Any, reduction: str, log_target: bool) -> Any:
    options = {"reduction": "none", "log_target": log_target}
    each = _elementwise(F.kl_div, (input, target), options)
    if each is None or reduction == "none":
        return each
    divisor = {"sum": 1, "batchmean": input.shape[0], "mean": math.prod(input.shape)}[reduction]
    share = input.hidden.new_ones((), dtype=ops.wide(each.dtype)) / divisor
    total = _reduced(lambda x: ops.widen(x).sum(-1), (each,), {}, share=share)
    return total.to(each.dtype)


_LOSSES: dict[Function, Function] = {
    F.cross_entropy: functools.partial(_of_labels, F.cross_entropy),
    F.nll_loss: functools.partial(_of_labels, F.nll_loss),
    F.kl_div: _kl_div,
}
_signature = functools.cache(inspect.signature)


# Selecting and reshaping tokens


def _rearranged(func: Function, name: str, args: Sequence[Any], kwargs: Kwargs) -> Any:
    logits, given = args[0], [*args[1:], *kwargs.values()]
    ndim = len(logits.shape)
    if ndim == 3 and _swaps_last_two(name, given):
        return attrs.evolve(logits, transposed=not logits.transposed)
    if logits.transposed:
        return None

    @functools.cache
    def change(x: Tensor) -> Any:
        if name in ("view", "reshape"):
            return x.reshape(*_sizes(given)[:-1], x.shape[-1])
        return func(x, *args[1:], **kwargs)

    if name in ("view", "reshape") and given:
        *rows, classes = _sizes(given)
        has_all_rows = classes == -1 and math.prod(rows) == logits.tokens.numel()
        spares_classes = has_all_rows or classes == logits.classes
    elif name == "flatten":
        end = kwargs.get("end_dim", args[2] if len(args) > 2 else -1)
        spares_classes = end not in (-1, ndim - 1)
    elif name == "getitem":
        spares_classes = _spares_last(args[1], ndim)
    elif name in _OF_TOKENS:
        dim = _dim(_OF_TOKENS[name], args, kwargs, None if name == "squeeze" else 0)
        spares_classes = isinstance(dim, int) and dim not in (-1, ndim - (name != "unsqueeze"))
    else:
        return None
    if not spares_classes:
        return None
    changed = change(logits.hidden)
    if any(x.ndim < 2 for x in pytree.tensors(changed)):
        return None
    if isinstance(changed, Tensor):
        return logits.with_rows(change)
    return tuple(logits.with_rows(lambda x, i=i: change(x)[i]) for i in range(len(changed)))


def _sizes(args: Sequence[Any]) -> Sequence[Any]:
    return args[0] if isinstance(args[0], tuple | list) else args


def _swaps_last_two(name: str, args: Sequence[Any]) -> bool:
    if name in ("transpose", "swapaxes", "movedim"):
        return all(isinstance(dim, int) for dim in args) and {dim % 3 for dim in args} == {1, 2}
    return name == "mT" or (name == "permute" and [dim % 3 for dim in _sizes(args)] == [0, 2, 1])


def _spares_last(key: Any, ndim: int) -> bool:
    """Whether an index leaves the last dimension as it is."""
    keys = key if isinstance(key, tuple) else (key,)
    kinds = int | torch.SymInt | slice | Tensor
    if not keys or not all(x is ... or x is None or isinstance(x, kinds) for x in keys):
        return False
    if keys[-1] is ... or (isinstance(keys[-1], slice) and keys[-1] == slice(None)):
        return _count_indexed(keys[:-1]) < ndim
    return not any(x is ... for x in keys) and _count_indexed(keys) < ndim


def _count_indexed(keys: Sequence[Any]) -> int:
    masks = (torch.bool, torch.uint8)
    return sum(
        x.ndim if isinstance(x, Tensor) and x.dtype in masks else 1
        for x in keys
        if x is not ... and x is not None
    )
