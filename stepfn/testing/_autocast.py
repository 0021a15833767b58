"""`check_autocast`: whether a device's autocast does what torch documents, operator by operator."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from stepfn.errors import ArgumentError
from stepfn.tensors import prng, pytree
from stepfn.testing._autocast_ops import ARGUMENTS, CPU_POLICIES, CUDA_POLICIES, forms
from stepfn.testing._compare import differ, leaves

Call = Callable[..., Any]
Operator = str | tuple[Call, tuple[Any, ...]]


def check_autocast(
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.bfloat16,
    operators: Mapping[str, Iterable[Operator]] | None = None,
) -> None:
    """Check that autocast gives each operator the result of inputs that are cast by hand.

    Args:
        device: The device.
        dtype: The dtype for autocast.
        operators: For the policies `"lower"`, `"fp32"` and `"promote"`, names or pairs of a
            function and its fp32 arguments. By default, torch's list for the CPU, or else for CUDA.

    Raises:
        AssertionError: With each operator that is wrong.

    Examples:
        >>> testing.check_autocast("cpu", operators={"lower": ["mm"]})
    """
    device = torch.device(device)
    if operators is None:
        operators = CPU_POLICIES if device.type == "cpu" else CUDA_POLICIES
    if unknown := set(operators) - {"lower", "fp32", "promote"}:
        raise ArgumentError(
            f"The policies are 'lower', 'fp32' and 'promote', not {min(unknown)!r}."
        )
    faults = []
    with prng.host_generators(0), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some of the documented operators are deprecated.
        for policy, listed in operators.items():
            for operator in listed:
                name, calls, arguments = _resolve(operator)
                arguments = pytree.map_tensors(lambda x: x.to(device), arguments)
                if fault := _fault(calls, arguments, policy, device.type, dtype):
                    faults.append(f"{name} ({policy}): {fault}")
        faults += _nesting_faults(device, dtype)
    if faults:
        raise AssertionError(
            f"Autocast to {dtype} on {device.type} is wrong:\n" + "\n".join(faults)
        )


def _resolve(operator: Operator) -> tuple[str, dict[str, Call], tuple[Any, ...]]:
    if not isinstance(operator, str):
        return operator[0].__name__, {"function": operator[0]}, operator[1]
    if operator not in ARGUMENTS:
        raise ArgumentError(f"No arguments are known for {operator!r}. Pass (function, arguments).")
    return operator, forms(operator), ARGUMENTS[operator]()


def _fault(
    calls: dict[str, Call], arguments: Any, policy: str, kind: str, low: torch.dtype
) -> str | None:
    given, target = _inputs(arguments, policy, low), low if policy == "lower" else torch.float32
    try:
        expected = leaves(
            "the result", _repeatably(next(iter(calls.values())), _cast(given, target))
        )
    except RuntimeError as error:
        return f"it does not run in {target}: {error}"
    if policy == "lower" and any(_is_float(x) and x.dtype != low for x in expected.values()):
        return f"with inputs in {low}, its result is not"
    for form, call in calls.items():
        try:
            with torch.autocast(kind, low):
                found = leaves("the result", _repeatably(call, given))
        except RuntimeError as error:
            return f"as a {form}, it raises: {error}"
        if changed := differ(found, expected):
            return f"as a {form}, against inputs cast by hand, {changed}"
    return None


def _inputs(arguments: Any, policy: str, low: torch.dtype) -> Any:
    """In the dtypes that autocast has to change: for a promotion, all but the first are low."""
    if policy != "promote":
        return arguments if policy == "lower" else _cast(arguments, low)
    first = next(x for x in pytree.tensors(arguments) if _is_float(x))
    return pytree.map_tensors(lambda x: x if x is first else _cast(x, low), arguments)


def _repeatably(call: Call, arguments: Any) -> Any:
    with prng.host_generators(1):  # for fractional pooling, which draws
        return call(*arguments)


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return pytree.map_tensors(lambda x: x.to(dtype) if _is_float(x) else x, tree)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _nesting_faults(device: torch.device, low: torch.dtype) -> list[str]:
    kind, x = device.type, torch.ones(2, 2, device=device)
    other = torch.float16 if low == torch.bfloat16 else torch.bfloat16
    before = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    seen = []
    with torch.autocast(kind, low):
        for inner, dtype in (({"enabled": False}, torch.float32), ({"dtype": other}, other)):
            with contextlib.suppress(KeyError), torch.autocast(kind, **inner):
                seen.append((f"inside a block with {inner}", (x @ x).dtype, dtype))
                raise KeyError
            seen.append((f"after a block with {inner} has raised", (x @ x).dtype, low))
    faults = [f"nesting: {where}, a product is {a}, not {b}" for where, a, b in seen if a != b]
    if (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) != before:
        faults.append("nesting: the settings are not restored at the end")
    return faults
