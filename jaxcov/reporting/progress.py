"""Plots coverage and failures against evaluations."""

from pathlib import Path
from typing import Any

from jaxcov.core.files import writing


def _draw(left: Any, right: Any, summary: dict[str, Any], style: str, final: list[dict[str, Any]]) -> None:
    timeline = summary["timeline"]
    evaluations = [point["evaluations"] for point in timeline]
    for index, result in enumerate(final):
        # A count has no total, so it is drawn as a share of where it ended.
        whole = result["total"] or result["covered"] or 1
        label = result["criterion"]
        if not result["total"]:
            label += f", of its final {result['covered']:,.6g}"
        if any(each["model"] for each in final):
            label += f", {summary['compared'][result['model']]}"
        shares = [100 * point["covered"][index] / whole for point in timeline]
        left.plot(evaluations, shares, f"C{index}{style}", label=label.replace("$", r"\$"), clip_on=False)
    for index, key in enumerate(("failing_seeds", "findings")):
        if not index or summary["findings"] != summary["failing_seeds"]:
            counts = [point[key] for point in timeline]
            right.plot(evaluations, counts, f"C{index}{style}", label=key.replace("_", " "), clip_on=False)


def plot_progress(summary: dict[str, Any], unguided: dict[str, Any] | None = None) -> Any:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((10, 3.6))
    left, right = figure.subplots(1, 2, gridspec_kw={"left": 0.07, "right": 0.98, "bottom": 0.15, "top": 0.9})
    _draw(left, right, summary, ".-", summary["coverage"])
    for axes, title in ((left, "Coverage, %"), (right, "Failures")):
        axes.set(title=title, xlabel="evaluations")
        axes.locator_params(nbins=5, integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        if unguided:
            axes.plot([], [], "kx:", label="unguided")
        axes.legend(frameon=False, fontsize="small")
    if unguided:
        _draw(left, right, unguided, "x:", summary["coverage"])
    for axes in (left, right):
        axes.set(xlim=(0, None), ylim=(0, max(axes.get_ylim()[1], 1)))
    return figure


def write_progress(path: Path, summary: dict[str, Any]) -> None:
    with writing(path) as partial:
        plot_progress(summary).savefig(partial, format="png", pil_kwargs={"compress_level": 1})
