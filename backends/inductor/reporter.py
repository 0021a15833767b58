"""Telling `compile_report`, and the user, what has become of a stage."""

from torch import fx

from stepfn._backend_api import CompileLog, Stage, kind_of

from . import dynamo


class Reporter:
    """For one compiled form of a stage. `again` says that it has a form for other shapes."""

    def __init__(self, log: CompileLog, stage: Stage, again: bool) -> None:
        self.strict = log.strict
        self._log, self._name = log, kind_of(stage).value
        self._cause = "the shapes of its inputs are new" if again else None

    def compiled(self, graph: fx.GraphModule) -> None:
        if cause := self._cause or dynamo.recompilation_cause():
            self._log.note("recompilation", f"{self._name} was compiled again: {cause}")
        else:
            self._log.note("graph", f"{self._name} was compiled")
        self._cause = None
        if cause := dynamo.graph_break_cause(graph):
            self._log.note("break", f"{self._name} breaks at {cause}")

    def slower(self, how: str, warn: bool = True) -> None:
        if warn:
            self._log.warn_once(f"{self._name} {how}.")
        else:
            self._log.note("fallback", f"{self._name} {how}.")


def first_line(error: Exception) -> str:
    cause = dynamo.compiler_cause(error)
    return f"{type(cause).__name__}: {cause}".partition("\n")[0]
