"""One pass of a model over a data set, which feeds any number of criteria."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxcov.backends import hosts
from jaxcov.backends.execution import ExecutionOptions
from jaxcov.binding.checks import check_neurons
from jaxcov.core.clock import Clock
from jaxcov.core.errors import InputError
from jaxcov.core.files import as_path, check_new
from jaxcov.core.options import Options, refuse_unknown
from jaxcov.core.terminal import format_count, format_rows
from jaxcov.coverage.criterion import Coverage
from jaxcov.coverage.measuring import CoveragePass, RowResults
from jaxcov.coverage.passes import DataStream, choose_execution, read_activations
from jaxcov.coverage.profile import is_profile, read_profile
from jaxcov.coverage.reading import LOGITS
from jaxcov.coverage.tracker import SuiteCoverage
from jaxcov.data.dataset import Dataset, evenly_spaced
from jaxcov.data.loading import Data
from jaxcov.graph.preprocessing import split_preprocessing
from jaxcov.importers.loading import Spec
from jaxcov.planning import inputs
from jaxcov.planning.accuracy import Scores, SkillOptions, check_feeding, clean_scores, require_skill
from jaxcov.planning.profiling import (
    ProfileOptions,
    Training,
    bind_criteria,
    fit_criteria,
    follow_profile,
    make_profile,
    open_profile,
)
from jaxcov.planning.sampling import count_affordable
from jaxcov.reporting import messages
from jaxcov.store import folder, provenance

INPUT_GROUPS: tuple[type[Options], ...] = (*inputs.GROUPS, ProfileOptions, SkillOptions)
GROUPS = (*INPUT_GROUPS, ExecutionOptions)

# A job with this many rows and about this much work first checks its accuracy on a sample.
_LONG_ROWS, _LONG_SECONDS, _SAMPLE = 20_000, 5.0, 200


def _can_be_scored(loaded: inputs.Inputs) -> bool:
    """Tells whether the labels are one for each output, under a task that is known."""
    y, outputs = loaded.data.y, loaded.subjects[0].graph.outputs
    return (
        "task" in loaded.settings
        and y is not None
        and y.size == len(y) * outputs
        and not loaded.data.classes_sorted
    )


class CoverageJob:
    """Loads and checks when it is made. Then `start` profiles and compiles, and `rows` runs the model.

    The caller gives each row's results to `note`, and ends with `conclude`.
    """

    def __init__(
        self,
        model: Spec,
        data: Data,
        labels: Any,
        criteria: str | Sequence[str],
        settings: dict[str, Any],
        out: Path | None = None,
        verbose: bool = False,
        *,
        resuming: bool = False,
    ) -> None:
        self.clock, self.terminal = Clock(), hosts.terminal(verbose)
        settings, self._resuming = dict(settings), resuming
        given, self._save_as = settings.pop("profile", None), settings.pop("save_profile", None)
        refuse_unknown(split_preprocessing(settings)[1], *GROUPS)
        self._least, options = SkillOptions.among(settings).min_accuracy, ExecutionOptions.among(settings)
        if self._save_as is not None and hosts.leads():
            file = as_path(self._save_as)
            if not (resuming and is_profile(file)):
                check_new(file)
            if out and out.resolve().is_relative_to(file.resolve()):
                raise InputError(f"--save_profile={file} names a file where --out needs a folder")
        with self.clock("load"):
            given, settings = follow_profile(given, settings)
            self.inputs = inputs.load_inputs([model], data, labels, settings, judged=False)
        (subject,), rows = self.inputs.subjects, len(self.inputs.data)
        self.criteria = bind_criteria(criteria, subject)
        if not self.criteria:
            raise InputError("no criterion was given")
        self.labelled = self.inputs.meaning.single_class and self.inputs.data.y is not None
        with self.clock("load"):
            self.source = open_profile(
                given, self.inputs, self.criteria, settings, wanted=bool(self._save_as)
            )
        self._all_rows = rows + (len(self.source.data) if isinstance(self.source, Training) else 0)
        self.execution = choose_execution(subject, self._all_rows, options)
        self.results = RowResults(np.ones(rows, bool), np.zeros(rows, np.int32) if self.labelled else None)
        self.scores: Scores | None = None

    def describe(self, method: str, own: dict[str, Any], path: Path | None, *, whole: bool = False) -> Any:
        """Returns the summary's fixed part, as `provenance.record` does. `own` are the job's settings."""
        usual = {"criterion": list(self.criteria), **SkillOptions(self._least).given()}
        settings = usual | self.execution._asdict() | own
        return provenance.record(method, self.inputs, settings, self.source, None, path, whole=whole)

    def start(self, *, detailed: bool = False) -> None:
        """Makes the profile, the `tracker` and the stream of `rows`, whose results may be `detailed`."""
        (subject,), data, domain = self.inputs.subjects, self.inputs.data, self.inputs.inferred.domain
        messages.print_inputs(self.terminal, self.inputs, self.source)
        if not self.labelled and self._least is None and _can_be_scored(self.inputs):
            check_feeding(self.inputs)
        if self.labelled and self._all_rows >= max(_LONG_ROWS, count_affordable(self.inputs, _LONG_SECONDS)):
            self._check_sample()
        with self.clock("profile"):
            criteria, spare = list(self.criteria.values()), self._save_as is not None
            self.profile = make_profile(self.source, self.inputs, 0, criteria, self.execution, spare=spare)
            self.tracker = tracker = SuiteCoverage(fit_criteria(self.criteria, self.profile))
        with self.clock("compile"):
            reads_classes = self.inputs.meaning.single_class and (self.labelled or detailed)
            needs = [*tracker.needs, LOGITS] if reads_classes else tracker.needs
            job = CoveragePass.create(subject, needs, self.execution.batch_size, tracker.criteria, detailed)
            self.rows = DataStream(job, data, domain, self.execution, tracker.states)
            self.rows.stream.compile()

    def _check_sample(self) -> None:
        (subject,), data, domain = self.inputs.subjects, self.inputs.data, self.inputs.inferred.domain
        rows = evenly_spaced(len(data), _SAMPLE)
        sample = Dataset(data.take(rows), fixed=data.take_fixed(rows))
        stretches = read_activations(subject, domain, sample, [LOGITS], self.execution)
        self._check(rows, np.concatenate([parts[LOGITS].argmax(axis=1) for _, parts in stretches]))

    def _check(self, rows: Int[np.ndarray, " n"], predicted: Int[np.ndarray, " n"]) -> None:
        self.scores = clean_scores(self.inputs, rows, predicted[:, None])
        require_skill(self.inputs, self.scores, self._least)

    def note(self, rows: slice | Int[np.ndarray, " n"], results: RowResults) -> None:
        """Keeps whether these rows counted, and their classes if there are labels to compare them with."""
        self.results.finite[rows] = results.finite
        if self.results.predicted is not None:
            self.results.predicted[rows] = results.predicted

    @property
    def not_finite(self) -> list[int]:
        """The rows that are left out, numbered as in the data file."""
        return (self.inputs.data.first_row + np.flatnonzero(~self.results.finite)).tolist()

    def conclude(self) -> list[Coverage]:
        """Checks and reports how the model did on all rows, and returns their coverage."""
        (subject,), data, domain = self.inputs.subjects, self.inputs.data, self.inputs.inferred.domain
        check_neurons(
            self.inputs.names[0], subject, domain, data, np.flatnonzero(~self.results.finite), len(data)
        )
        if self.results.predicted is not None:
            self._check(np.arange(len(data)), self.results.predicted)
        if self.scores:
            self.terminal.say(f"Accuracy: {self.scores.values[0]:.2%}")
        if rows := self.not_finite:
            self.terminal.say(
                "Left out for a NaN or an infinity in the model: "
                f"{format_count(len(rows), 'row')}: {format_rows(rows)}"
            )
        self.terminal.say()
        self.tracker.states = self.rows.stream.carry
        return self.tracker.results()

    def save_profile(self) -> None:
        """Saves the profile, if that was asked for and no earlier attempt has saved the same."""
        if not self.profile or self._save_as is None or not hosts.leads():
            return
        file, hashes = as_path(self._save_as), functools.partial(provenance.contents, self.inputs)
        if not (self._resuming and is_profile(file) and hashes(read_profile(file)) == hashes(self.profile)):
            self.profile.save(file)
        self.terminal.say(f"Profile saved in {self._save_as}")

    def save_summary(
        self, path: Path, record: dict[str, Any], coverage: list[Coverage], entries: dict[str, Any]
    ) -> None:
        """Ends the run in that folder. `record` is from `describe`, and `entries` are further results."""
        if self.scores:
            record["models"][0][self.scores.measure] = self.scores.values[0]
        left_out = {"not_finite": len(self.not_finite), "not_finite_rows": self.not_finite}
        counts = count_rows(len(self.inputs.data)) | left_out | entries
        folder.write_summary(
            path, folder.summary("finished", counts, self.clock.seconds(), [coverage], record)
        )
        self.terminal.say(f"Saved in {path}")


def count_rows(rows: int) -> dict[str, int]:
    """Returns the counts that every summary has, for a pass over so many rows."""
    return {"seeds": rows, "evaluations": rows, "findings": 0, "failing_seeds": 0}
