"""A run's findings in text or sound, as files that people can read and play; or a mutant, as a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcov.core.domain import AUDIO, TEXT
from jaxcov.core.errors import InputError, naming
from jaxcov.core.files import PathLike, as_path
from jaxcov.data.dataset import Dataset
from jaxcov.data.readers.arrays import as_arrays
from jaxcov.data.tokens.subwords import SubwordVocabulary
from jaxcov.data.tokens.verbatim import is_verbatim
from jaxcov.graph.saving import check_destination, save_model
from jaxcov.importers.loading import Spec, list_specs
from jaxcov.plugins.naming import accepts_plugins
from jaxcov.reporting.listing import PLAIN_TEXTS, write_plain_texts
from jaxcov.reporting.rows import write_rows
from jaxcov.reporting.showing import export_findings
from jaxcov.store.folder import FINDINGS, ROWS, Run, check_free, write_arrays
from jaxcov.store.reopening import reopen_search


def _name_findings(run: Run, data: Dataset) -> dict[str, np.ndarray]:
    """Returns the seeds' rows of every input, with the findings in place of the varied ones."""
    seeds = run.findings.get("seed_row", np.zeros(0, int))
    found = data.split(run.findings["x"]) if len(seeds) else {}
    return as_arrays(data, seeds - data.first_row) | found | {"seed_row": seeds}


@naming(model="models")
@accepts_plugins
def export(
    run: Run | PathLike,
    out: PathLike,
    *,
    mutant: str | None = None,
    models: Sequence[Spec] | None = None,
    data: PathLike | None = None,
    domain: PathLike | None = None,
    profile: PathLike | None = None,
    plugin: Any = None,
) -> Path:
    """Writes a run's findings in a form that other programs read, or one of its mutants as a model.

    Texts go into `findings.txt`, and sounds also into a WAV file for each finding and seed. For a model with
    several inputs, `findings.npz` has each input under its name and the seeds' labels, as `--data` takes it.
    For a model with a real tokenizer, `findings.jsonl` has each raw text. A black box's table goes into
    `findings.csv`.

    Args:
        run: A saved `Run`, or its folder.
        out: A new folder or, for a mutant, a new `.safetensors` file.
        mutant: The name of a mutant of a run of `mutate`.
        models: The run's models, if their files have moved.
        data: Its data, likewise.
        domain: Its file of rules, likewise.
        profile: Its training data, likewise.
        plugin: The modules or parts that the run used as plug-ins.

    Returns:
        The path that was written.

    Example:
        >>> model = jaxcov.train("lenet1", "digits", epochs=3)
        >>> run = jaxcov.mutate(model, "digits", operators="gf", mutants=2)
        >>> jaxcov.export(run, "damaged.safetensors", mutant="gf-0").exists()
        True
    """
    if mutant is not None:
        from jaxcov.jobs.mutate.job import load_mutant  # which imports optax, slowly

        check_destination(file := as_path(out))
        if len(specs := list_specs(models or [])) > 1:
            raise InputError(f"a mutant has one --model, got {len(specs)}")
        original = next(iter(specs), None)
        damaged = load_mutant(run, mutant, model=original, data=data, domain=domain, profile=profile)
        save_model(damaged.changed(tying=None), file)
        return file
    check_free(folder := as_path(out))
    run, plan = reopen_search(run, models, data, domain)
    is_listed = plan.search.domain.kind in (TEXT, AUDIO)
    if plan.data.form:
        write_rows(folder / ROWS, plan, run.parts())
    elif not (is_listed or plan.data.layout):
        raise InputError(f"only text and sound are exported; other findings are the arrays x in {FINDINGS}/")
    if plan.data.layout:
        write_arrays(folder / f"{FINDINGS}.npz", _name_findings(run, plan.data))
    if is_listed:
        export_findings(folder, plan, run.parts())
    if isinstance(plan.data.vocabulary, SubwordVocabulary) or is_verbatim(plan.data.vocabulary):
        write_plain_texts(folder / PLAIN_TEXTS, run.parts())
    return folder
