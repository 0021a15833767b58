"""The weight of a bare loss: what its one mean cross-entropy divides by, or else its examples.

Uncompiled, a mode sees the calls. Under Dynamo a mode misses some, such as those of a loss module
that is built in `forward`, and upsets graph breaks. So there they are read from the graph.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from stepfn.compat import torch_private
from stepfn.tensors import ops
from stepfn.tensors.sharding import full_tensor

_LINEAR = (F.linear_cross_entropy,) if hasattr(F, "linear_cross_entropy") else ()  # torch 2.13
_ENTROPIES = F.cross_entropy, F.nll_loss, *_LINEAR
_SEEN = "stepfn_seen"  # in the metadata of a node

# What the earlier graphs of a pass with graph breaks have found. `prng.LOCK` guards it.
IN_PIECES: list[Tensor] = []


class WatchAgain(Exception):
    """The pass has run with the mode and should have without, or the other way round.

    Its argument is how to watch.
    """


class Denominators(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[Tensor] = []
        self._seen: list[tuple[Any, ...]] = []
        self.has_slowed_attention = False  # which takes torch's fast path only without a mode

    # Beside compiled code, Dynamo would take the graph for one operator to be that of the next.
    @torch_private.never_compiled_alone
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.unflatten:  # whose Python the Dynamo of torch 2.13 cannot trace
            func = torch.unflatten
        result = func(*args, **(kwargs or {}))
        if func in _ENTROPIES and (operands := _operands(func, args, kwargs or {})):
            if _is_new(operands, self._seen):
                self.found.append(_denominator(*operands))
        elif func is F.multi_head_attention_forward and not result[0].requires_grad:
            self.has_slowed_attention = True
        return result


def traced_denominators() -> list[Tensor]:
    """Those that Dynamo has traced since this was last called."""
    operands = torch_private.from_graph(_unseen_operands)
    return [_denominator(*operands[start : start + 3]) for start in range(0, len(operands), 3)]


def _unseen_operands(graph: fx.Graph) -> list[Any]:
    nodes = [x for x in graph.nodes if x.target in _ENTROPIES and _SEEN not in x.meta]
    for node in nodes:
        node.meta[_SEEN] = True
    found: list[Any] = []
    seen: list[tuple[Any, ...]] = []
    for operands in filter(None, (_operands(x.target, x.args, x.kwargs) for x in nodes)):
        values = fx.map_arg(operands, lambda node: node.meta.get("example_value", node))
        if _is_new(values, seen):
            found += operands
    return found


def _is_new(operands: tuple[Any, ...], seen: list[tuple[Any, ...]]) -> bool:
    """Calls on the very same labels count as one, as those of a main and an auxiliary head do."""
    target, weight, ignore_index = operands
    for other in seen:
        if other[0] is target and other[1] is weight and other[2] == ignore_index:
            return False
    seen.append(operands)
    return True


def handing_on_denominators(
    graph: fx.GraphModule, compile: Callable[[], Callable[..., Any]]
) -> Callable[..., Any]:
    """For a backend: compile a graph that ends at a break, so that it adds to `IN_PIECES`."""
    operands, output = _unseen_operands(graph.graph), graph.graph.output_node()
    if not operands:
        return compile()
    results: Any = output.args[0]
    with graph.graph.inserting_before(output):
        starts = range(0, len(operands), 3)
        added = [graph.graph.call_function(_denominator, (*operands[i : i + 3],)) for i in starts]
    output.args = ((*results, *added),)
    graph.recompile()
    compiled = compile()

    def run(*args: Any) -> Any:
        outputs = compiled(*args)
        IN_PIECES.extend(outputs[len(results) :])
        return outputs[: len(results)]

    return run


def note_between_pieces(function: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
    """For a call on lazy logits, which no graph of a loss in pieces has."""
    operands = _operands(function, args, kwargs) if function in _ENTROPIES else ()
    if operands and not torch_private.is_stand_in(operands[0]):
        IN_PIECES.append(_denominator(*operands))


def _operands(function: Any, args: Any, kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Those of `_denominator`, if the call takes a mean."""
    if function in _LINEAR:
        return _of_a_linear_mean(*args, **kwargs)
    return _of_a_mean(*args, **kwargs)


def _of_a_mean(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    ignore_index: Any = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> tuple[Any, ...]:
    is_legacy = size_average is not None or reduce is not None
    is_mean = False not in (size_average, reduce) if is_legacy else reduction == "mean"
    return (target, weight, ignore_index) if is_mean else ()


def _of_a_linear_mean(
    input: Any, linear_weight: Any, target: Any, **options: Any
) -> tuple[Any, ...]:
    given = {x: options.get(x) for x in ("weight", "ignore_index", "reduction")}
    return _of_a_mean(input, target, **{name: x for name, x in given.items() if x is not None})


def _denominator(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    if target.is_floating_point():  # probabilities, whose mean is over rows in any case
        rows = target.numel() // target.shape[min(1, target.ndim - 1)]
        return torch.full((), rows, dtype=torch.int64, device=target.device)
    labels = full_tensor(target).long()
    counted = labels != ignore_index
    if weight is None:
        return counted.sum()
    each = ops.widen(full_tensor(weight).detach()).index_select(0, (labels * counted).flatten())
    return (each * counted.flatten()).sum()


def bare_weight(mean: Tensor, found: list[Tensor], examples: Tensor) -> Tensor:
    if len(found) != 1:
        return examples
    count = found[0].to(examples.device, mean.dtype if found[0].is_floating_point() else None)
    # Without a label the mean is NaN. A loss that is something all the same has other terms.
    return torch.where((count == 0) & (mean.detach().abs() > 0), examples, count)
