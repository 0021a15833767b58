"""`compile_report`: what a compiled step has compiled, and why."""

import attrs

from stepfn.compiler.compile import Compiled
from stepfn.core.layer import Step, name_of
from stepfn.errors import CompositionError


@attrs.frozen(repr=False)
class CompileReport:
    """`backend` is the one that was chosen, and `None` until one is."""

    backend: str | None
    graphs: int
    graph_breaks: tuple[str, ...]
    recompilations: tuple[str, ...]
    fallbacks: tuple[str, ...]

    def __repr__(self) -> str:
        lines = [
            f"backend: {self.backend or 'none yet; call the step first'}",
            f"graphs: {self.graphs}",
        ]
        for name in ("graph_breaks", "recompilations", "fallbacks"):
            lines.append(f"{name.replace('_', ' ')}: {len(getattr(self, name))}")
            lines += [f"  {cause}" for cause in getattr(self, name)]
        return "\n".join(lines)


def compile_report(step: Step) -> CompileReport:
    """The backend, graphs, graph breaks, recompilations and fallbacks of the calls so far."""
    if not isinstance(step, Compiled):
        raise CompositionError(
            f"compile_report() takes a compiled step, but got "
            f"{getattr(step, '_name', name_of(step))}(...).\nPass the result of compile(step)."
        )
    backends = list(dict.fromkeys(step._chosen.values()))
    events = [event for backend in backends for event in backend._events]

    def causes(kind: str) -> tuple[str, ...]:
        return tuple(str(event) for event in events if event.kind == kind)

    return CompileReport(
        backend=", ".join(backend._name for backend in backends) or None,
        graphs=len(causes("graph") + causes("recompilation")),
        graph_breaks=tuple(dict.fromkeys(causes("break"))),
        recompilations=causes("recompilation"),
        fallbacks=causes("fallback"),
    )
