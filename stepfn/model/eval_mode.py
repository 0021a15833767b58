"""What a module's `eval()` does, found out once, on the module without its tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stepfn.model.attributes import ABSENT, Tables


class Switch(NamedTuple):
    module: nn.Module
    key: str
    in_training: Any
    in_evaluation: Any


class EvalMode(NamedTuple):
    switches: list[Switch] | None  # for a compiler, unless it does more than set attributes
    touches_tensors: bool  # as merging an adapter does. It must then be given copies.


def try_eval(root: nn.Module, tables: Tables) -> EvalMode:
    try:
        with tables.restored() as changes, _WithoutTensors():
            root.eval()
    except Exception:  # One of its own will come again, when it is called for an evaluation.
        return EvalMode(None, True)
    modules = {id(vars(module)): module for module in root.modules()}
    if any(id(x.holder) not in modules or x.old is ABSENT or x.new is ABSENT for x in changes):
        return EvalMode(None, False)
    return EvalMode([Switch(modules[id(x.holder)], x.key, x.old, x.new) for x in changes], False)


class _WithoutTensors(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.requires_grad_ or func == Tensor.requires_grad.__set__:  # type: ignore[attr-defined]
            return args[0]  # Freezing changes nothing in an evaluation.
        if func.__name__ != "__get__":
            raise NotImplementedError
        return func(*args, **(kwargs or {}))
