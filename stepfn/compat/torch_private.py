"""Every private PyTorch API that the core touches, so that a new release breaks only this file."""

import functools
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType, FunctionType
from typing import Any, TypeVar, cast
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils import _pytree

T = TypeVar("T", bound=Callable[..., Any])

# Tracing


# Not `torch.compiler.is_compiling`, which in torch 2.13 is true in all threads while one compiles.
is_compiling = torch.compiler.is_dynamo_compiling


def in_compiler(frame: FrameType | None) -> bool:
    """Whether Dynamo or inductor is at work there. torch's flag misses backward graphs."""
    names = (x.f_globals.get("__name__") for x, _ in traceback.walk_stack(frame))
    return any(x in ("torch._dynamo.convert_frame", "torch._inductor.compile_fx") for x in names)


# Whether a `torch.func` transform is active.
transforming: Callable[[], bool] = torch._C._are_functorch_transforms_active
_functorch: Any = torch._C._functorch


def tracing() -> bool:
    """Whether tensors may be stand-ins, with no memory or value to look at."""
    return is_compiling() or transforming()


def outside_any_trace() -> Any:
    """A context in which new tensors are real ones, and no tracer hears of them."""
    return torch.utils._python_dispatch._disable_current_modes()


def outside_transforms() -> Any:
    """A context in which no `torch.func` transform is at work. torch has no public one."""
    return torch._C._DisableFuncTorch()


def graph_break() -> None:
    torch._dynamo.graph_break()


def never_compiled_alone(function: T) -> T:
    """Dynamo may inline it, but makes no graph of it or of what it calls by themselves.

    The public `torch.compiler.disable` would import Dynamo, and break the graph of each caller.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


_serial = itertools.count()


def twin_of(function: T) -> T:
    """A copy that Dynamo has never seen: it keeps and limits graphs by code object."""
    name = f"{function.__name__}_{next(_serial)}"
    code, cells = function.__code__.replace(co_name=name), function.__closure__
    return cast(T, FunctionType(code, function.__globals__, name, function.__defaults__, cells))


def let_sizes_vary(tensor: Tensor, dims: list[int]) -> None:
    """A trace of it then serves other sizes in these dimensions, as far as its code allows."""
    torch._dynamo.maybe_mark_dynamic(tensor, dims)


def from_graph(pick: Callable[[torch.fx.Graph], list[Any]]) -> list[Any]:
    """In code that Dynamo traces, the values of some nodes of its graph so far, or constants.

    Nothing public shows traced code which operators it has called.
    """
    found: list[Any] = []
    if is_compiling():
        torch._dynamo.comptime.comptime(_fill_from_graph)
    return found


def _fill_from_graph(context: Any) -> None:
    from torch._dynamo.variables import builder, constant

    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    for value in frame.symbolic_locals["pick"].get_function()(context.graph()):
        if isinstance(value, torch.fx.Node):
            proxy: Any = torch.fx.Proxy(value, frame.output.current_tracer)
            variable = builder.wrap_fx_proxy(frame, proxy * 1)  # A node has only one variable.
        else:
            variable = constant.ConstantVariable.create(value)
        frame.symbolic_locals["found"].call_method(frame, "append", [variable], {})


def is_surely_false(flag: Tensor) -> bool:
    """Even if that means waiting for the device. Under `vmap` or a compiler nothing is sure."""
    if is_compiling():
        return False
    inner = flag
    while _functorch.is_functorch_wrapped_tensor(inner):
        if _functorch.is_batchedtensor(inner):
            return False
        inner = _functorch.get_unwrapped(inner)
    return not flag


def unwrapped(tensor: Tensor) -> Tensor:
    """The values behind a tensor of a `torch.func` transform, with those of all mapped members."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


# Tensors and autograd


def version(tensor: Tensor) -> int:
    """A count that every in-place write raises."""
    return 0 if tensor.is_inference() else tensor._version


def backward_pass_id() -> int:
    """Of the one that is running, and -1 if none is."""
    return int(torch._C._current_graph_task_id())


def retains_graph() -> bool:
    """Whether the running backward pass has `retain_graph`, so that another may follow."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def hooks_saving() -> bool:
    """Whether `saved_tensors_hooks` are in force. `torch.func` refuses to run under any."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def dtypes_of(node: Any) -> list[torch.dtype]:
    """Of the results of an autograd node. Nothing public shows an autocast inside a model."""
    return [x.dtype for x in node._input_metadata]


def aten_overrides() -> Any:
    """A context with a `Library`, whose kernels stand in for torch's until it ends."""
    return torch.library._scoped_library("aten", "IMPL")


# On CUDA the kernel for many tensors lacks rarer dtypes, such as the uint16 of token files.
_COPIED_TOGETHER = {torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool}


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if len(targets) > 1 and targets[0].dtype in _COPIED_TOGETHER:
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def add_all(targets: list[Tensor], sources: Sequence[Tensor], alpha: float) -> None:
    torch._foreach_add_(targets, list(sources), alpha=alpha)


def zero_all(tensors: list[Tensor]) -> None:
    torch._foreach_zero_(tensors)


def fused_adam(decoupled: bool, tensors: Sequence[list[Tensor]], **settings: Any) -> None:
    """torch's in-place kernel, on parameters, gradients, three moments and step counts."""
    kernel: Any = torch._fused_adamw_ if decoupled else torch._fused_adam_
    kernel(*tensors, **settings)


def gradient_hooks(parameter: Tensor) -> list[Callable[[Tensor], Any]]:
    return list((parameter._backward_hooks or {}).values())


def has_accumulation_hooks(parameter: Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def is_custom_function(node: object) -> bool:
    """Whether an autograd node runs a user's Python, and not a kernel or a compiled graph."""
    cls = getattr(node, "_forward_cls", None)
    is_users = cls is not None and not cls.__module__.startswith("torch._functorch")
    return is_users and getattr(cls, "calls_backward", True)


def in_custom_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running."""
    return not torch._C._is_fwd_grad_enabled()


_TRANSFORM_KEYS = [
    getattr(torch._C.DispatchKey, x) for x in dir(torch._C.DispatchKey) if x.startswith("FuncTorch")
]


@contextmanager
def with_autograd(enabled: bool, transforms: bool = False) -> Iterator[None]:
    """`set_grad_enabled`, which holds inside an operator too. So do `transforms`, if asked for."""
    keys, excluded = torch._C.DispatchKey, torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):  # type: ignore[attr-defined, unused-ignore]
        excluded = excluded.remove(key)
    for key in _TRANSFORM_KEYS if transforms else ():
        excluded = excluded.remove(key)
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.set_grad_enabled(enabled):
        yield


def without_memory(
    cls: type[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """An instance of a subclass that has its own `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)  # type: ignore[arg-type, unused-ignore]


def as_plain_tensors() -> Any:
    """A context in which no subclass's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def is_stand_in(tensor: Tensor) -> bool:
    """Whether it stands for a plain tensor in a trace, as a fake tensor does."""
    return type(tensor).__module__.startswith("torch._subclasses")


def copy_on_write(tensor: Tensor) -> Tensor:
    """A clone that takes memory of its own only when it, or the tensor, is written."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # memory that is not torch's own, or a tensor without any
        return tensor.clone()


def is_unwritten(clone: Tensor) -> bool:
    """Whether a `copy_on_write` clone still shares its memory."""
    return type(clone) is Tensor and not clone.is_sparse and torch._C._is_cow_tensor(clone)  # type: ignore[attr-defined]


def intercepting_operators(run: Callable[[Any, Any, dict[str, Any]], Any]) -> Any:
    """A context that calls `run(operator, args, kwargs)` in place of each kernel.

    No public mode sees a backward pass, or the random numbers inside a layer.
    """
    return _interceptor("torch._dynamo" in sys.modules)(run)


@functools.cache
def _interceptor(has_dynamo: bool) -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Interceptor(TorchDispatchMode):
        supports_higher_order_operators = True

        def __init__(self, run: Callable[..., Any]) -> None:
            super().__init__()  # type: ignore[no-untyped-call]
            self._run = run

        @classmethod
        def _should_skip_dynamo(cls) -> bool:  # which would import it, in two seconds
            return has_dynamo

        @classmethod
        def ignore_compile_internals(cls) -> bool:  # or a compiled function would stay uncompiled
            return True

        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return self._run(operator, args, kwargs or {})

    return Interceptor


def watching_operators(note: Callable[[Any, Any, Any], None]) -> Any:
    """A context that calls `note(operator, arguments, result)` after each kernel."""

    def run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        note(operator, (args, kwargs), result := operator(*args, **kwargs))
        return result

    return intercepting_operators(run)


def is_higher_order(operator: object) -> bool:
    """Whether it takes a graph, as a checkpoint does."""
    return isinstance(operator, torch._ops.HigherOrderOperator)


def signature_of(operator: Any) -> tuple[list[str], list[str], bool]:
    """Its arguments, those that it writes to, and whether it returns a view of one."""
    if is_higher_order(operator):
        return [], [], False
    arguments, results = operator._schema.arguments, operator._schema.returns
    written = [x.name for x in arguments if x.alias_info and x.alias_info.is_write]
    return [x.name for x in arguments], written, any(x.alias_info for x in results)


def address_of(generator: torch.Generator) -> int:
    """Each operator is given another Python object for the same one."""
    return int(generator._cdata)  # type: ignore[attr-defined]


def leave_pool(device: torch.device, pool: Any) -> None:
    """What the end of a capture does, if that has failed first. It raises if that was done."""
    torch._C._cuda_endAllocateToPool(device.index, pool)  # type: ignore[attr-defined, unused-ignore]
    torch._C._cuda_releasePool(device.index, pool)  # type: ignore[attr-defined, unused-ignore]


def register_device_module(kind: str, module: Any) -> None:
    torch._register_device_module(kind, module)


# Modules


MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")


def module_hooks(module: nn.Module) -> list[Any]:
    forward = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return [*forward, *module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def set_own_parameters(module: nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def non_persistent_buffers(model: nn.Module) -> set[str]:
    """`state_dict` would tell too, but it runs hooks, which may copy or rename every weight."""
    modules = model.named_modules()
    return {f"{n}.{key}".lstrip(".") for n, x in modules for key in x._non_persistent_buffers_set}


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper, or the module itself."""
    inner: nn.Module = module._modules.get("_orig_mod") or module
    return inner


def is_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0


def mixes_examples(module: nn.Module) -> bool:
    if not isinstance(module, nn.modules.batchnorm._BatchNorm):
        return False
    return module.training or not module.track_running_stats


def refresh_derived(module: nn.Module) -> None:
    """Recompute the attributes that a module derives from its parameters."""
    from torch.nn.utils.prune import BasePruningMethod
    from torch.nn.utils.weight_norm import WeightNorm

    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm | BasePruningMethod):
            hook(module, ())
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()


def is_derived(module: nn.Module, attribute: str) -> bool:
    """Whether torch rebuilds the attribute from parameters, as for an RNN, a norm or pruning."""
    sources = {f"{attribute}_v", f"{attribute}_orig"}
    return attribute.startswith("_flat_weight") or not sources.isdisjoint(module._parameters)


# Pytrees


def registered_children(node: object) -> list[tuple[Any, Any]] | None:
    """The keys and children of a node whose class is registered as a torch pytree."""
    if type(node) not in _pytree.SUPPORTED_NODES:
        return None
    children, _ = _pytree.SUPPORTED_NODES[type(node)].flatten_fn(node)
    return list(enumerate(children))


def registered_rebuild(node: object, children: Sequence[Any]) -> Any:
    rule = _pytree.SUPPORTED_NODES[type(node)]
    return rule.unflatten_fn(list(children), rule.flatten_fn(node)[1])


def register_pytree(
    cls: type,
    flatten: Callable[[Any], tuple[dict[str, Any], Any]],
    unflatten: Callable[[dict[str, Any], Any], Any],
) -> None:
    """Register a class that flattens into a dict of named children and some static data."""

    def flatten_plain(node: Any) -> tuple[list[Any], Any]:
        children, static = flatten(node)
        return list(children.values()), (tuple(children), static)

    def flatten_with_keys(node: Any) -> tuple[list[Any], Any]:
        children, context = flatten_plain(node)
        return list(zip(map(_pytree.GetAttrKey, context[0]), children, strict=True)), context

    _pytree.register_pytree_node(
        cls,
        flatten_plain,
        lambda children, context: unflatten(
            dict(zip(context[0], children, strict=True)), context[1]
        ),
        serialized_type_name=f"stepfn.{cls.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )


# The compiler. What only the inductor backend needs is in `stepfn_backends.tracing`.


def graphs_compiled() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return 0 if utils is None else int(utils.counters["stats"]["unique_graphs"])


def global_hook_counts() -> tuple[int, ...]:
    """Of the hooks for all modules. Dynamo has no guard that fails when the first is added."""
    module = nn.modules.module
    forward = len(module._global_forward_pre_hooks), len(module._global_forward_hooks)
    return *forward, len(module._global_backward_pre_hooks), len(module._global_backward_hooks)


# Process groups


def inside_ddp() -> bool:
    """Whether a forward pass of DDP is running. Lightning's module has no other sign of it."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def gloo_twin(group: Any, name: str) -> "torch.distributed.ProcessGroup":
    """A gloo group with the same ranks and timeout. Only they call this, all with one new name.

    torch would name it by how many groups a rank is in, so ranks that differ in that never meet.
    """
    c10d = torch.distributed.distributed_c10d
    options = group._get_backend(group._device_types[0]).options
    thread, usual = threading.get_ident(), c10d._hash_ranks_to_str

    def named(ranks: list[int]) -> str:
        return name if threading.get_ident() == thread else usual(ranks)

    with mock.patch.object(c10d, "_hash_ranks_to_str", named):
        twin: torch.distributed.ProcessGroup = c10d.new_group(
            c10d.get_process_group_ranks(group),
            getattr(options, "_timeout", None),
            "gloo",
            use_local_synchronization=True,
        )
    return twin
