"""A figure of a run's records."""

from typing import TYPE_CHECKING

from stepfn.loop._logger import Record
from stepfn.loop._validation import scalars
from stepfn.metrics.steps import innermost, is_setting, owner, prefixes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Curves = dict[str, tuple[list[int], list[float]]]  # the updates and the values, by name


def plot(records: list[Record], validations: list[Record]) -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("history.plot() needs matplotlib: pip install matplotlib") from error

    logged, scores = _curves(records), _curves([scalars(result) for result in validations])
    parts = prefixes(logged)
    losses = [f"{part}loss" for part in innermost(parts)]
    settings = [(name, name.removeprefix(owner(name, parts))) for name in logged]
    rates = [name for name, own in settings if is_setting(own) and own != "loss_scale"]
    others = [name for name in scores if name not in losses and name.split("/")[-1] != "weight"]
    panels = {
        "loss": {name: logged[name] for name in losses if name in logged}
        | {f"validation/{name}": scores[name] for name in losses if name in scores},
        "learning rate": {name: logged[name] for name in rates},
        "validation": {name: scores[name] for name in others},
    }
    panels = {title: curves for title, curves in panels.items() if curves} or {"loss": {}}
    figure: Figure = pyplot.figure(figsize=(7, 2.4 * len(panels)), layout="constrained")
    all_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, curves) in zip(all_axes, panels.items(), strict=True):
        for name, (updates, values) in curves.items():
            axes.plot(updates, values, ".-" if len(values) < 30 else "-", label=name)
        axes.set_ylabel(title)
        if curves:
            axes.legend()
    all_axes[-1].set_xlabel("updates")
    return figure


def _curves(records: list[Record]) -> Curves:
    curves: Curves = {}
    for record in records:
        for name in [name for name in record if name not in ("updates", "epoch")]:
            updates, values = curves.setdefault(name, ([], []))
            updates.append(record["updates"])
            values.append(record[name])
    return curves
