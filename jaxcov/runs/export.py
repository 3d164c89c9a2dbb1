"""All of a run's findings in text or sound, as files that people can read and play."""

from collections.abc import Sequence
from pathlib import Path

from jaxcov.data.domain import AUDIO, TEXT
from jaxcov.errors import InputError
from jaxcov.files import PathLike, as_path
from jaxcov.models.loading import Spec
from jaxcov.runs.folder import FINDINGS, Run, check_free
from jaxcov.runs.replay import reopened
from jaxcov.runs.showing import export_findings


def export(
    run: Run | PathLike,
    out: PathLike,
    *,
    models: Sequence[Spec] | None = None,
    data: PathLike | None = None,
    domain: PathLike | None = None,
) -> Path:
    """Writes `findings.txt` into the new folder `out` and, for sound, a WAV file of each finding and seed.

    The other arguments are as for `replay`.
    """
    check_free(folder := as_path(out))
    run, plan = reopened(run, models, data, domain)
    if plan.search.domain.kind not in (TEXT, AUDIO):
        raise InputError(f"only text and sound are exported; other findings are the arrays x in {FINDINGS}/")
    export_findings(folder, plan, run.parts())
    return folder
