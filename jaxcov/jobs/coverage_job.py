"""One pass of a model over a data set, which feeds any number of criteria."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcov.backends import hosts
from jaxcov.binding.bound_model import default_batch_size
from jaxcov.binding.checks import check_neurons
from jaxcov.core.clock import Clock
from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike, as_path, check_new
from jaxcov.core.options import Options, refuse_unknown
from jaxcov.core.task_names import CLASSES
from jaxcov.core.terminal import counted, listed
from jaxcov.coverage.criterion import Criterion
from jaxcov.coverage.reading import FINITE, LOGITS, Activations, Reader
from jaxcov.coverage.tracker import CoverageTracker
from jaxcov.data.dataset import Dataset, evenly_spaced
from jaxcov.data.loading import Data
from jaxcov.graph.preprocessing import split_preprocessing
from jaxcov.importers.loading import Spec
from jaxcov.planning import inputs
from jaxcov.planning.accuracy import Scores, SkillOptions, check_feeding, clean_scores, require_skill
from jaxcov.planning.profiling import (
    ProfileOptions,
    Training,
    bound_criteria,
    fitted,
    make_profile,
    open_profile,
    profile_parts,
)
from jaxcov.reporting import messages
from jaxcov.store import folder, provenance

GROUPS: tuple[type[Options], ...] = (*inputs.GROUPS, ProfileOptions, SkillOptions)

# A job of this many rows first checks its accuracy on a sample.
_LONG, _SAMPLE = 20_000, 200


def _can_be_scored(loaded: inputs.Inputs) -> bool:
    """Whether the labels are one for each output, under a task that is known."""
    y, outputs = loaded.data.y, loaded.subjects[0].graph.outputs
    return (
        "task" in loaded.settings
        and y is not None
        and y.size == len(y) * outputs
        and not loaded.data.classes_sorted
    )


class CoverageJob:
    """Loads and checks when it is made; `start` profiles and compiles; `readings` then runs the model."""

    def __init__(
        self,
        model: Spec,
        data: Data,
        labels: Any,
        criteria: str | Sequence[str],
        settings: dict[str, Any],
        out: PathLike | None = None,
        verbose: bool = False,
    ) -> None:
        self._clock = Clock()
        self.terminal = hosts.terminal(verbose)
        self.settings = dict(settings)
        self._given = self.settings.pop("profile", None)
        self._save_as = self.settings.pop("save_profile", None)
        refuse_unknown(split_preprocessing(self.settings)[1], *GROUPS)
        self.path = folder.destination(out)
        self.least = SkillOptions.among(settings).min_accuracy
        if self._save_as is not None and hosts.leads():
            check_new(file := as_path(self._save_as))
            if self.path and self.path.resolve().is_relative_to(file.resolve()):
                raise InputError(f"--save_profile={file} names a file where --out needs a folder")
        with self._clock("load"):
            self.inputs = inputs.load_inputs([model], data, labels, self.settings, judged=False)
        self.criteria = bound_criteria(criteria, self.inputs.subjects[0])
        if not self.criteria:
            raise InputError("no criterion was given")
        self.labelled = self.inputs.task == CLASSES and self.inputs.data.y is not None
        with self._clock("load"):
            self.source = open_profile(
                self._given, self.inputs, self.criteria, self.settings, wanted=bool(self._save_as)
            )
        self.reader: Any = None
        self.scores: Scores | None = None
        self.not_finite: list[int] = []
        own = {"criterion": list(self.criteria)}
        provenance.require_alike(
            lambda: provenance.record("coverage", self.inputs, own, self.source, None, None)
        )

    def start(self, *, logits: bool = False) -> CoverageTracker:
        (subject,), data, source = self.inputs.subjects, self.inputs.data, self.source
        messages.surveying(self.terminal, self.inputs, source)
        if not self.labelled and self.least is None and _can_be_scored(self.inputs):
            check_feeding(self.inputs)
        rows = len(data) + (len(source.data) if isinstance(source, Training) else 0)
        lanes = default_batch_size([subject], rows, gradients=False)

        def read(criteria: Iterable[Criterion]) -> None:
            needs = [need for criterion in criteria for need in criterion.needs]
            needs += [LOGITS] if self.labelled or logits else []
            needs += profile_parts(subject) if isinstance(source, Training) else ()
            with self._clock("compile"):
                self.reader = Reader(subject, self.inputs.inferred.domain, needs, lanes)

        # Some criteria know what to read only once they are fitted. Otherwise the profile shares the kernel.
        late = not all(criterion.needs for criterion in self.criteria.values())
        if not late or (self.labelled and rows >= _LONG):
            read(() if late else self.criteria.values())
        if self.labelled and rows >= _LONG:
            sample = evenly_spaced(len(data), _SAMPLE)
            self._check(
                sample, [each[LOGITS].argmax(axis=1) for each in self.reader(Dataset(data.take(sample)))]
            )

        with self._clock("profile"):
            criteria, spare = list(self.criteria.values()), self._save_as is not None
            self.profile = make_profile(source, self.inputs, 0, criteria, self.reader, spare=spare)
            self.meter = CoverageTracker(fitted(self.criteria, self.profile))
        if late:
            read(self.meter.criteria)
        with self._clock("compile"):
            self.meter.compile(self.reader.blank)
        return self.meter

    def _check(self, rows: np.ndarray, predicted: list[np.ndarray]) -> None:
        self.scores = clean_scores(self.inputs, rows, np.concatenate(predicted)[:, None])
        require_skill(self.inputs, self.scores, self.least)

    def readings(self) -> Iterator[Activations]:
        data, predicted, done = self.inputs.data, [], 0
        with self.terminal.progress("rows", len(data)) as show:
            for reading in self.reader(data):
                if self.labelled:
                    predicted.append(reading[LOGITS].argmax(axis=1))
                if not reading[FINITE].all():
                    self.not_finite += (data.first_row + done + np.flatnonzero(~reading[FINITE])).tolist()
                done += len(reading[FINITE])
                show(done, "")
                yield reading
        (subject,), uncounted = self.inputs.subjects, np.array(self.not_finite, int) - data.first_row
        check_neurons(self.inputs.names[0], subject, self.inputs.inferred.domain, data, uncounted, len(data))
        if self.labelled:
            self._check(np.arange(len(data)), predicted)

    def finish(
        self,
        method: str,
        own: dict[str, Any],
        entries: dict[str, Any],
        write: Callable[[Path], None] | None = None,
    ) -> None:
        """Saves the profile and the run, where asked. `own` are the job's settings, `entries` its results."""
        if self.path:  # first, since the profile may go into it
            folder.claim(self.path)
        if self.profile and self._save_as is not None and hosts.leads():
            self.profile.save(self._save_as)
            self.terminal.say(f"Profile saved in {self._save_as}")
        if not self.path:
            return
        settings = {"criterion": list(self.criteria), **SkillOptions(self.least).given(), **own}
        record = provenance.record(method, self.inputs, settings, self.source, self.scores, self.path)
        folder.write_text(self.path / folder.FLAGS, provenance.flag_file(record, self.path))
        if write:
            write(self.path)
        rows, seconds = len(self.inputs.data), self._clock.seconds()
        counts = {"seeds": rows, "evaluations": rows, "findings": 0, "failing_seeds": 0}
        results = {"not_finite": len(self.not_finite), **entries}
        folder.write_summary(
            self.path, folder.summary("finished", counts | results, seconds, [self.meter.results()], record)
        )
        self.terminal.say(f"Saved in {self.path}")

    def report(self) -> None:
        if self.scores:
            self.terminal.say(f"Accuracy: {self.scores.values[0]:.2%}")
        if rows := self.not_finite:
            self.terminal.say(
                f"Left out for a NaN or an infinity in the model: {counted(len(rows), 'row')}: {listed(rows)}"
            )
        self.terminal.say()
