"""python -m experiments.PAPER --out=DIR [--scale=small] [--tables=A,B] [--cluster=ADDRESS]"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import jaxcov
from experiments.assets import ASSETS
from experiments.papers.tables import Row, Table
from jaxcov.cli.common import Flags, cache_compilations
from jaxcov.cli.main import BAD_INPUT, DONE
from jaxcov.cli.sweep import keywords
from jaxcov.core.errors import InputError, choose
from jaxcov.core.files import as_path
from jaxcov.core.spelling import command_line
from jaxcov.jobs.sweep.results import Estimate, Result, Sweep
from jaxcov.store.folder import write_text

T = TypeVar("T")

SCALES = ("smoke", "small", "paper")
_FLAGS = Path(__file__).parents[1] / "flags"


@dataclass(frozen=True)
class Context:
    paper: str
    out: Path
    scale: str
    cluster: str | None

    def sized(self, smoke: T, small: T, paper: T) -> T:
        return dict(zip(SCALES, (smoke, small, paper), strict=True))[self.scale]

    def flags(self, name: str, command: str = "generate") -> dict[str, Any]:
        """Those of flags/PAPER/NAME.txt, and over them those of NAME.SCALE.txt if there is one."""
        base, scaled = (_FLAGS / self.paper / f"{name}{suffix}.txt" for suffix in ("", f".{self.scale}"))
        given = keywords(command, f"--flagfile={base}")
        return given | (keywords(command, f"--flagfile={scaled}") if scaled.exists() else {})

    def sweep(self, name: str, base: Mapping[str, Any], grid: Mapping[str, Any], **settings: Any) -> Sweep:
        """Into sweeps/NAME, where a rerun finds what is finished. A table with a hole would mislead."""
        out = self.out / "sweeps" / name
        result = jaxcov.sweep(base, grid, out=out, cluster=self.cluster, verbose=True, **settings)
        if result.failed:
            raise InputError(f"a run of {out} failed: {result.failed[0].errors[0]}")
        return result


def estimates(point: Result, *metrics: str) -> list[Estimate | None]:
    return [point.estimates.get(metric) for metric in metrics]


def beside_random(
    labels: tuple[str, ...], points: Mapping[str, Result], metrics: Sequence[str], *, stand_in: bool
) -> list[Row]:
    """A row for each point but the one called random, which is their baseline."""
    baseline = estimates(points["random"], *metrics)
    return [
        Row((*labels, name), estimates(point, *metrics), baseline=baseline, stand_in=stand_in)
        for name, point in points.items()
        if name != "random"
    ]


def estimate(values: Sequence[float]) -> Estimate:
    """Of a figure that a driver works out itself, with one value for each repeat."""
    return Estimate.of([float(value) for value in values], 0.95)


def _page(title: str, context: Context, names: Iterable[str]) -> str:
    """Of all the tables in the folder, whichever call made them."""
    files = (file for name in names if (file := context.out / f"{name}.md").exists())
    command = f"python -m experiments.{context.paper} --scale={context.scale} --out=DIR"
    return "\n".join(
        [f"# {title}\n", f"```sh\n{command}\n```\n", *(file.read_text(encoding="utf-8") for file in files)]
    )


@command_line()
def main(
    paper: str,
    title: str,
    makers: Mapping[str, Callable[[Context], Table]],
    argv: Sequence[str] | None = None,
) -> int:
    """Writes each table as NAME.md, NAME.csv and NAME.tex, and all of them as tables.md."""
    flags, argv = Flags(), sys.argv[1:] if argv is None else argv
    flags.text("out", "A folder. Given again, its finished runs are not repeated.")
    flags.text("scale", "smoke (seconds), small (minutes on two cores) or paper. By default small.", "small")
    flags.text("tables", f"Some of {','.join(makers)}. By default all.", ",".join(makers))
    flags.text("cluster", "As for jaxcov sweep.")
    if {"-h", "--help"} & set(argv):
        print(f"{title}\n\n{flags.help()}")
        return DONE
    try:
        flags.parse(argv, ())
        scale = choose("--scale", flags["scale"], {name: name for name in SCALES})
        chosen = {name.lower(): choose("table", name, makers) for name in flags["tables"].split(",")}
        context = Context(paper, as_path(flags.required("out")).absolute(), scale, flags["cluster"])
        if not ASSETS.is_dir():
            raise InputError(f"{ASSETS} is not a folder; set JAXCOV_ASSETS")
        cache_compilations()
        for name, make in chosen.items():
            make(context).write(context.out / name)
        write_text(context.out / "tables.md", page := _page(title, context, makers))
    except InputError as error:
        print(f"{paper}: {error}", file=sys.stderr)
        return BAD_INPUT
    print(f"\n{page}")
    return DONE
