"""How layers, optimizers and their arguments print: as the calls that build them."""

import inspect
from collections.abc import Callable
from typing import Any

import attrs


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def show(argument: Any) -> str:
    plain = attrs.has(type(argument)) or not callable(argument)
    return repr(argument) if plain else name_of(argument)


def call_repr(builder: Callable[..., Any], value: object) -> str:
    """The call that builds a value, without the arguments that are at their defaults."""
    parts = []
    for index, (name, parameter) in enumerate(inspect.signature(builder).parameters.items()):
        argument = getattr(value, name)
        text = show(argument)
        if index == 0 or parameter.default is parameter.empty:
            parts.append(text)
        elif argument != parameter.default:
            parts.append(f"{name}={text}")
    return f"{builder.__name__}({', '.join(parts)})"


def printed_as(builder: Callable[..., Any]) -> Callable[[Any], str]:
    """A `__repr__` for the class whose objects this function builds."""
    return lambda value: call_repr(builder, value)


def fields_of(instance: Any) -> tuple[Any, ...]:
    return attrs.fields(type(instance)) if attrs.has(type(instance)) else ()


def field_arguments(instance: Any, skip: str) -> list[str]:
    """The fields of an attrs instance as arguments, without those at their defaults."""
    arguments, by_keyword = [], False
    for field in fields_of(instance):
        if field.name == skip or not (field.init and field.repr):
            continue
        value = getattr(instance, field.name)
        if _is_default(instance, field.default, value):
            by_keyword = True
            continue
        text = field.repr(value) if callable(field.repr) else show(value)
        arguments.append(f"{field.alias}={text}" if by_keyword or field.kw_only else text)
    return arguments


def _is_default(instance: object, default: Any, value: object) -> bool:
    if getattr(default, "takes_self", False):
        default = default.factory(instance)
    return value is default or (value == default) is True


def printable(text: str) -> str:
    """With escapes in place of the characters that would control a terminal."""
    return "".join(x if x.isprintable() or x == "\n" else ascii(x)[1:-1] for x in text)
