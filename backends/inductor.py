"""The backend that compiles each stage with `torch.compile`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from stepfn import _torch
from stepfn._backend import Backend, Key, Stage

from ._stage import CompiledStage, Unfit

T = TypeVar("T")

_MOST_FAMILIES = 32


class _Family:
    """The compiled forms of one stage.

    The first shapes keep a graph to themselves. Dynamo prefers its newest graph, so a short last
    batch would otherwise move all later batches onto slower code for dynamic shapes.
    """

    def __init__(self, key: Key, shapes: object) -> None:
        self.key = key
        self.first_shapes = shapes
        self.forms: dict[bool, CompiledStage] = {}
        self.plain = False


class Inductor(Backend):
    compiler = "inductor"

    def __init__(self, strict: bool = True) -> None:
        super().__init__(strict)
        self._families: dict[tuple[Stage, Key], _Family] = {}

    def obstacle(self, device: torch.device) -> str | None:
        return _torch.missing_compiler(device)

    def run(self, stage: Stage, key: Key, work: Callable[[Stage], T], shapes: object = ()) -> T:
        family = self._family(stage, key, shapes)
        if family.plain:
            return work(stage)
        usual = shapes == family.first_shapes
        if usual not in family.forms:
            family.forms[usual] = CompiledStage(stage, self.compiler)
        compiled, failure = family.forms[usual], None
        try:
            result = work(compiled)
        except Unfit as unfit:
            problem = str(unfit)
        except Exception as error:
            if compiled.raised and not isinstance(error, torch.OutOfMemoryError):
                del family.forms[usual]  # Dynamo may have given up on it for good
            if not _torch.is_compiler_error(error):
                raise
            failure, problem = error, f"it could not be compiled ({_first_line(error)})"
        else:
            if compiled.left_over:
                self.on_host(f"{_describe(stage)} is more than its kernels: {compiled.left_over}")
            return result
        self.on_host(f"{_describe(stage)} runs uncompiled")
        return self._run_plain(family, stage, work, problem, failure)

    def _run_plain(
        self,
        family: _Family,
        stage: Stage,
        work: Callable[[Stage], T],
        problem: str,
        failure: Exception | None,
    ) -> T:
        message = f"For {_describe(stage)}, {problem}"
        if failure is not None and self.strict and _torch.is_backend_failure(failure):
            try:
                self.fall_back(message, "it runs uncompiled")
            except Exception as error:
                raise error from failure
        result = work(stage)  # An error in the user's own code shows here, as itself.
        family.plain = True
        self.warn_once(f"{message}, so it runs uncompiled.")
        return result

    def _family(self, stage: Stage, key: Key, shapes: object) -> _Family:
        family = self._families.pop((stage, key), None) or _Family(key, shapes)
        if any(a is not b for a, b in zip(key, family.key, strict=True)):
            # An equal model shares the graphs if Dynamo's guards allow. If they do not, a series
            # of such models must not run into the limit on recompilations.
            family.key = key
            family.forms = {usual: form for usual, form in family.forms.items() if form.graphs < 4}
        self._families[stage, key] = family
        if len(self._families) > _MOST_FAMILIES:
            del self._families[next(iter(self._families))]
        return family


def _describe(stage: Any) -> str:
    return "the loss" if stage.__name__ == "forward" else "the update"


def _first_line(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)
    return f"{type(cause).__name__}: {cause}".partition("\n")[0]
