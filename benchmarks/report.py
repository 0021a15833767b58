"""A race as a table, and several as a chart."""

import statistics
from pathlib import Path

from .race import Score, ratios


def table(scores: dict[str, Score], matrix_seconds: float) -> str:
    """Markdown. The ratio is to the first entrant: above 1, the first is faster."""
    first = next(iter(scores))
    rows = [
        ["entrant", "ms per step", f"time / {first}", "peak MiB", "first step, s", "of ceiling"]
    ]
    for name, score in scores.items():
        low, median, high = (1e3 * x for x in statistics.quantiles(score.times, method="inclusive"))
        ratio = ratios(score, scores[first])
        warm = "" if score.warm_first_step is None else f" cold, {score.warm_first_step:.1f} warm"
        rows.append(
            [
                name,
                f"{median:.2f} ({low:.2f} to {high:.2f})",
                f"{ratio[1]:.2f} ({ratio[0]:.2f} to {ratio[2]:.2f})",
                "" if score.peak_memory is None else f"{score.peak_memory / 2**20:.1f}",
                f"{score.first_step:.1f}{warm}",
                f"{1e3 * matrix_seconds / median:.0%}",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def chart(races: dict[str, dict[str, Score]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(races), 3), layout="constrained", facecolor="white")
    panels = figure.subplots(1, len(races), squeeze=False)[0]
    for panel, (workload, scores) in zip(panels, races.items(), strict=True):
        first = next(iter(scores))
        low, median, high = zip(*(ratios(s, scores[first]) for s in scores.values()), strict=True)
        spread = [[abs(a - b) for a, b in zip(end, median, strict=True)] for end in (low, high)]
        colours = ["#2563eb" if name.startswith("stepfn") else "#9ca3af" for name in scores]
        panel.barh(list(scores), median, xerr=spread, color=colours)
        panel.axvline(1, color="black", linewidth=0.6)
        panel.set(title=workload, xlabel=f"step time / {first}'s (shorter is faster)")
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
