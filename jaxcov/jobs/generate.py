"""Runs a method from start to finish."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Unpack, cast, overload

import numpy as np
from numpy.typing import ArrayLike

from jaxcov.backends import hosts
from jaxcov.binding.checks import check_neurons
from jaxcov.core import signals
from jaxcov.core.clock import Clock
from jaxcov.core.errors import InputError, explaining_memory, naming
from jaxcov.core.files import PathLike
from jaxcov.core.keywords import GenerateKeywords
from jaxcov.core.plugins import Plugin
from jaxcov.core.terminal import Terminal, format_count
from jaxcov.coverage.tracker import SuiteCoverage
from jaxcov.data.dataset import evenly_spaced
from jaxcov.data.loading import Data
from jaxcov.data.tokens.subwords import SubwordVocabulary
from jaxcov.importers.loading import Spec
from jaxcov.jobs.recorder import Recorder
from jaxcov.methods.registry import Method
from jaxcov.planning.accuracy import CHECKED_ROWS, Scores, clean_scores, require_skill
from jaxcov.planning.plan import Plan, make_plan
from jaxcov.planning.profiling import Source, fit_criteria, follow_profile, make_profile, open_profile
from jaxcov.planning.quality import Quality
from jaxcov.planning.sampling import count_affordable
from jaxcov.plugins.naming import accepts_plugins
from jaxcov.reporting import messages
from jaxcov.reporting.comparison import compare_rows
from jaxcov.reporting.showing import print_texts
from jaxcov.search.confirmation import ConfirmingDriver
from jaxcov.search.driver import Driver
from jaxcov.store import folder, provenance
from jaxcov.store.folder import Run
from jaxcov.store.resuming import UNFINISHED, ResumeOptions, RunDirectory

_COUNTED_ROWS = 256  # whose neurons are checked before a search
_GRACE_SECONDS = 1.0  # for which a run that must stop goes on shrinking its findings


def make_trackers(plan: Plan, source: Source) -> list[SuiteCoverage]:
    """Returns the empty coverage of each model that is measured, with its criteria fitted to its profile."""
    profiles = (make_profile(source, plan, i, list(own.values())) for i, own in enumerate(plan.criteria))
    return [
        plan.search.make_tracker(fit_criteria(*pair)) for pair in zip(plan.criteria, profiles, strict=True)
    ]


def check_models(plan: Plan, driver: Driver, terminal: Terminal) -> tuple[Scores | None, Quality | None]:
    """Refuses models that do not work on the seeds. Returns their scores, and a measure of sequences."""
    rows = evenly_spaced(len(plan.data), min(CHECKED_ROWS, count_affordable(plan, plan.options.seconds)))
    some, has_labels = rows[evenly_spaced(len(rows), _COUNTED_ROWS)], plan.data.y is not None
    # Sequences are compared with their seeds' answers at the end, so those are needed for every row.
    has_sequences = plan.subjects[0].meaning.sequential and not plan.compares
    checked = np.arange(len(plan.data)) if has_sequences else rows if has_labels else some
    answers, finite = driver.check_seeds(checked)
    for name, subject, flags in zip(plan.names, plan.subjects, finite, strict=False):
        broken = some[~flags[checked.searchsorted(some)]]
        check_neurons(name, subject, plan.inferred.domain, plan.data, broken, len(some))
    scores = clean_scores(plan, rows, answers[checked.searchsorted(rows)]) if has_labels else None
    messages.print_models(terminal, plan, scores)
    require_skill(plan, scores, plan.options.min_accuracy)
    return scores, Quality(plan, answers) if has_sequences else None


class _Search:
    """Runs a driver until a budget or a signal ends it, with checkpoints on the way."""

    def __init__(
        self,
        driver: Driver,
        recorder: Recorder,
        clock: Clock,
        directory: RunDirectory,
        before: float,
        asked: Callable[[], bool],
    ) -> None:
        """`before` are the seconds that earlier attempts searched, and `asked` tells of a signal."""
        self.driver, self.recorder, self.options = driver, recorder, recorder.plan.options
        self._clock, self._directory, self._before = clock, directory, before
        self._started, self._ended = time.perf_counter(), math.inf
        self._asked, self._interrupted = asked, False
        self._noticed = math.inf  # when it first knew that it must stop
        self._hurried = False  # whether findings were left unshrunk for that

    def _searched(self) -> float:
        return min(time.perf_counter(), self._ended) - self._started + self._before

    def seconds(self) -> dict[str, float]:
        parts = self._clock.seconds()
        return parts | {"total": parts["total"] + self._before, "search": self._searched()}

    def _covered(self) -> bool:
        wanted, first = self.options.until_coverage, self.recorder.coverage[0][0]
        return wanted is not None and bool(first.total) and first.value >= wanted

    def _state(self) -> tuple[Any, dict[str, Any]]:
        trees, notes = self.recorder.state(self._searched())
        return self.driver.snapshot() | trees, notes

    def _must_stop(self) -> bool:
        """Tells whether a signal has come or the time is up, on any host."""
        if not hosts.anywhere(self._asked() or self._searched() > (self.options.seconds or math.inf)):
            return False
        self._interrupted = hosts.anywhere(self._asked())
        self._noticed = min(self._noticed, time.perf_counter())
        return True

    def _is_overdue(self) -> bool:
        if self._must_stop() and hosts.anywhere(time.perf_counter() > self._noticed + _GRACE_SECONDS):
            self._hurried = True
        return self._hurried

    def run(self, show: Callable[[int, str], None]) -> str:
        """Searches, and returns why it stopped."""
        driver, recorder, budget = self.driver, self.recorder, self.options.evaluations or math.inf

        def should_stop(done: int) -> bool:
            show(done, format_count(recorder.counts["findings"], "finding"))
            stop = self._must_stop()
            if not self._hurried:  # or a resumed run would differ from an unbroken one
                self._directory.keep(self._state, now=self._interrupted)
            return stop or self._covered()

        driver.watch(self._is_overdue)
        for result in driver.run(budget, should_stop):
            recorder.add(result, self.seconds())
        self._ended = time.perf_counter()
        if driver.exhausted and not (self._interrupted and self._hurried):
            return "finished"
        if self._interrupted:
            return "interrupted"
        if self._covered():
            return "coverage"
        return "evaluations" if recorder.counts["evaluations"] >= budget else "seconds"


def _run(plan: Plan, source: Source, directory: RunDirectory, clock: Clock, terminal: Terminal) -> Run:
    def describe(scores: Scores | None, path: Path | None) -> dict[str, Any]:
        whole = bool(path or directory.earlier)
        record = provenance.record(plan.method, plan, {}, source, scores, path, whole=whole)
        return {"compared": plan.names, **record}

    if ended := directory.ended(functools.partial(describe, None)):
        terminal.say("The run has ended already.")
        return ended
    with clock("load"):
        trackers = make_trackers(plan, source)
    if plan.options.min_coverage:
        plan.options.on_coverage([tracker.results() for tracker in trackers])
    with clock("compile"):
        driver = plan.search.make_driver(
            trackers, plan.data, plan.options.seed, plan.execution, plan.settings["round_size"]
        )
    saved = directory.saved()
    scores, quality = check_models(plan, driver, terminal)
    compared = {}
    if driver.survey and (plan.compares or not plan.models[0].is_black_box):
        surveyed = evenly_spaced(len(plan.data), plan.options.survey_rows or len(plan.data))
        with clock("seeds"), terminal.progress("rows", len(surveyed)) as show:
            if plan.compares:
                judge = cast(ConfirmingDriver, driver).confirmer
                compared["comparison"] = compare_rows(plan, judge, surveyed, show)
            else:
                driver.survey(surveyed, show)
    with signals.defer_signals() as asked:
        fixed = directory.begin(functools.partial(describe, scores)) | compared
        recorder = directory.enter_context(Recorder(plan, directory.path, fixed, driver, trackers, quality))
        if saved:
            driver.restore(saved.take)
            recorder.restore(saved)
            terminal.say(f"Resuming with {format_count(recorder.counts['findings'], 'finding')}")
        search = _Search(
            driver, recorder, clock, directory, saved.notes["seconds"] if saved else 0.0, asked.is_set
        )
        recorder.save("running", search.seconds())
        directory.drop_findings(recorder.counts["findings"])
        with terminal.progress(*driver.progress(plan.options.evaluations)) as show:
            stopped = search.run(show)
        if directory.path and driver.corpus and plan.settings.get("save_corpus"):
            folder.write_arrays(directory.path / folder.CORPUS, driver.corpus())
        run = recorder.finish(stopped, search.seconds)
        if stopped not in UNFINISHED:
            directory.finish()
        return run


@overload
def generate(
    method: str,
    models: Sequence[Spec] | Spec,
    data: Data,
    labels: ArrayLike | None = None,
    *,
    profile: Any = None,
    out: PathLike | None = None,
    verbose: bool = False,
    **keywords: Unpack[GenerateKeywords],
) -> Run: ...


@overload  # a plug-in method may have keywords of its own
def generate(
    method: Plugin | Method | Callable[..., Any],
    models: Sequence[Spec] | Spec,
    data: Data,
    labels: ArrayLike | None = None,
    **keywords: Any,
) -> Run: ...


@naming(model="models")
@explaining_memory("batch_size", "shards", "rows")
@accepts_plugins
def generate(
    method: Any,
    models: Sequence[Spec] | Spec,
    data: Data,
    labels: ArrayLike | None = None,
    *,
    profile: Any = None,
    out: PathLike | None = None,
    verbose: bool = False,
    **keywords: Any,
) -> Run:
    """Searches for inputs on which the models fail, starting from each row of the data.

    Ctrl-C ends the search and returns what it found, with `summary["stopped"] == "interrupted"`.

    Args:
        method: The name of a search, such as "auto", "deephunter", "deepxplore" or "bim", or a plug-in.
        models: One model or a list of them, each as `load_model` takes it.
        data: The seeds, as `load_data` takes them.
        labels: Their labels, unless the data holds them.
        profile: The training data or its `Profile`, for a criterion that needs one.
        out: A new folder to save the run in. Without it nothing is written.
        verbose: Whether to print what the command prints.
        **keywords: The other flags of `jaxcov generate`. A part, such as `criterion`, may be a plug-in.

    Returns:
        The run, with its findings and coverage.

    Example:
        >>> model = jaxcov.train("lenet1", "digits", epochs=3)
        >>> run = jaxcov.generate("fgsm", model, "digits", rows="0:20", linf=8)
        >>> bool((run.findings["got"][:, 0] != run.findings["expected"]).all())
        True
    """
    clock, terminal = Clock(), hosts.terminal(verbose)
    with RunDirectory(out, ResumeOptions.among(keywords)) as directory:
        settings = directory.carry_over(keywords)
        with clock("load"):
            profile, settings = follow_profile(profile, settings)
            plan = make_plan(method, models, data, labels, settings, profiled=profile is not None)
            source = open_profile(profile, plan, plan.criteria[0], settings)
        if plan.settings.get("save_corpus") and out is None:
            raise InputError("save_corpus needs an `out` folder")
        messages.print_plan(terminal, plan, source)
        run = _run(plan, source, directory, clock, terminal)
    if verbose and isinstance(plan.data.vocabulary, SubwordVocabulary):
        print_texts(terminal, plan, run.parts())
    messages.print_summary(terminal, plan, run.summary, directory.path)
    return run
