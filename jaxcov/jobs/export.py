"""A run's findings in text or sound, as files that people can read and play; or a mutant, as a model."""

from collections.abc import Sequence
from pathlib import Path

from jaxcov.core.domain import AUDIO, TEXT
from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike, as_path
from jaxcov.graph.saving import check_destination, save_model
from jaxcov.importers.loading import Spec, listed_specs
from jaxcov.reporting.showing import export_findings
from jaxcov.store.folder import FINDINGS, Run, check_free
from jaxcov.store.reopening import reopened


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
        from jaxcov.jobs.mutate.job import load_mutant  # which imports optax, slowly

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
