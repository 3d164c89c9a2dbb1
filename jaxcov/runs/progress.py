"""The plot of coverage and failures against evaluations."""

from pathlib import Path
from typing import Any

from jaxcov.files import writing


def write_progress(path: Path, summary: dict[str, Any]) -> None:
    from matplotlib.figure import Figure  # slow to import

    timeline, figure = summary["timeline"], Figure((10, 3.6))
    left, right = figure.subplots(1, 2, gridspec_kw={"left": 0.07, "right": 0.98, "bottom": 0.15, "top": 0.9})
    evaluations = [point["evaluations"] for point in timeline]
    for index, result in enumerate(summary["coverage"]):
        # A count has no total, so it is drawn as a share of where it ended.
        whole, of = (
            result["total"] or result["covered"] or 1,
            f", of its final {result['covered']:,.6g}" * (not result["total"]),
        )
        shares = [100 * point["covered"][index] / whole for point in timeline]
        left.plot(evaluations, shares, ".-", label=result["criterion"].replace("$", r"\$") + of)
    for key in ("findings", "failing_seeds"):
        right.plot(evaluations, [point[key] for point in timeline], ".-", label=key.replace("_", " "))
    for axes, title in ((left, "Coverage, %"), (right, "Failures")):
        axes.set(title=title, xlabel="evaluations")
        axes.locator_params(nbins=5)
        axes.legend(frameon=False)
    with writing(path) as partial:
        figure.savefig(partial, format="png", pil_kwargs={"compress_level": 1})
