"""A run's findings in text or sound, as files that people can read and play; or a mutant, as a model."""

from collections.abc import Sequence
from pathlib import Path

from jaxcov.data.domain import AUDIO, TEXT
from jaxcov.errors import InputError
from jaxcov.files import PathLike, as_path
from jaxcov.models.loading import Spec, listed_specs
from jaxcov.models.store import check_destination, save_model
from jaxcov.runs.folder import FINDINGS, Run, check_free
from jaxcov.runs.reopening import reopened
from jaxcov.runs.showing import export_findings


def export(
    run: Run | PathLike,
    out: PathLike,
    *,
    mutant: str | None = None,
    models: Sequence[Spec] | None = None,
    data: PathLike | None = None,
    domain: PathLike | None = None,
    profile: PathLike | None = None,
) -> Path:
    """Writes `findings.txt` into the new folder `out` and, for sound, a WAV file of each finding and seed.

    Of a run of `mutate` it saves that `mutant` as the new file `out`. The rest are as for `replay`.
    """
    if mutant is not None:
        from jaxcov.runs.mutation.job import load_mutant  # which imports optax, slowly

        check_destination(file := as_path(out))
        if len(specs := listed_specs(models or [])) > 1:
            raise InputError(f"a mutant has one --model, got {len(specs)}")
        original = next(iter(specs), None)
        damaged = load_mutant(run, mutant, model=original, data=data, domain=domain, profile=profile)
        save_model(damaged.changed(restraint=None), file)
        return file
    check_free(folder := as_path(out))
    run, plan = reopened(run, models, data, domain)
    if plan.search.domain.kind not in (TEXT, AUDIO):
        raise InputError(f"only text and sound are exported; other findings are the arrays x in {FINDINGS}/")
    export_findings(folder, plan, run.parts())
    return folder
