"""`compile_report`: what a compiled step has compiled, and why."""

import attrs

from stepfn.compiler.backend import log_of
from stepfn.compiler.compile import Compiled
from stepfn.core import Step
from stepfn.core.layer import sketch
from stepfn.errors import CompositionError


@attrs.frozen(repr=False)
class CompileReport:
    """`backend` is the one that was chosen, and `None` until one is.

    `staged` says why the step, or some of its calls, run in stages and not as one graph.
    """

    backend: str | None
    graphs: int
    graph_breaks: tuple[str, ...]
    recompilations: tuple[str, ...]
    fallbacks: tuple[str, ...]
    staged: tuple[str, ...] = ()

    def __repr__(self) -> str:
        lines = [
            f"backend: {self.backend or 'none yet; call the step first'}",
            f"graphs: {self.graphs}",
        ]
        for name in ("graph_breaks", "recompilations", "fallbacks"):
            lines.append(f"{name.replace('_', ' ')}: {len(getattr(self, name))}")
            lines += [f"  {cause}" for cause in getattr(self, name)]
        return "\n".join([*lines, *self.staged])


def compile_report(step: Step) -> CompileReport:
    """What a compiled step has compiled so far, and why anything runs more slowly than it could.

    The result prints as a report. It has the chosen `backend`, the count of `graphs`, and the
    causes of `graph_breaks`, `recompilations` and `fallbacks`. `staged` says why the step is not
    one graph.

    Args:
        step: The result of `compile`.

    Raises:
        CompositionError: For any other step.

    Examples:
        >>> step = sf.compile(sf.make_step(torch.mul, optim.sgd(1.0)), "eager")
        >>> _ = step(step.init(torch.zeros(())), torch.tensor(2.0))
        >>> sf.compile_report(step).backend, sf.compile_report(step).fallbacks
        ('eager', ())
    """
    if not isinstance(step, Compiled):
        raise CompositionError(
            f"compile_report() takes a compiled step, but got {sketch(step)}.\nPass the result of "
            "compile(step)."
        )
    logs = list(dict.fromkeys(log_of(chosen.backend) for chosen in step.chosen.values()))
    events = [event for log in logs for event in log.events]

    def causes(kind: str) -> tuple[str, ...]:
        return tuple(event.what for event in events if event.kind == kind)

    return CompileReport(
        backend=", ".join(log.name for log in logs) or None,
        graphs=len(causes("graph") + causes("recompilation")),
        graph_breaks=tuple(dict.fromkeys(causes("break"))),
        recompilations=causes("recompilation"),
        fallbacks=causes("fallback"),
        staged=causes("staged"),
    )
