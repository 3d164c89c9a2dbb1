"""Runs a method from start to finish."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxcov.data.loading import Data
from jaxcov.errors import InputError
from jaxcov.files import PathLike, as_path
from jaxcov.models.loading import Spec
from jaxcov.runs import messages
from jaxcov.runs.accuracy import clean_scores, evenly_spaced, require_skill
from jaxcov.runs.engines import make_engine, meter_for
from jaxcov.runs.folder import CORPUS, Run, check_free, write_arrays
from jaxcov.runs.plan import make_plan
from jaxcov.runs.profiling import fitted, make_profile, open_profile
from jaxcov.runs.quality import Quality
from jaxcov.runs.recorder import Recorder
from jaxcov.search.fuzz.engine import FuzzEngine
from jaxcov.terminal import Terminal, counted

_CHECKED_ROWS = 1000


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, so that the search can end in order. A second one acts at once."""
    pressed = threading.Event()
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield pressed
        return

    def press(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, press)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, usual)


def generate(
    method: str,
    models: Sequence[Spec] | Spec,
    data: Data,
    labels: ArrayLike | None = None,
    *,
    profile: Any = None,
    out: PathLike | None = None,
    verbose: bool = False,
    **settings: Any,
) -> Run:
    """Searches for inputs on which the models fail, starting from each row of `data`.

    Each flag of `jaxcov generate` is a keyword here. With `out` the run is saved in that new folder.
    Ctrl-C ends the search and returns what it found, with `summary["stopped"] == "interrupted"`.
    """
    started, terminal = time.perf_counter(), Terminal(not verbose)
    path = None if out is None else as_path(out)
    if path:
        check_free(path)
    plan = make_plan(method, models, data, labels, settings, profiled=profile is not None)
    if plan.settings.get("save_corpus") and not path:
        raise InputError("save_corpus needs an `out` folder")
    source = open_profile(profile, plan, plan.criteria[0], settings)
    messages.opening(terminal, plan, source)
    meters = [
        meter_for(plan.search, fitted(criteria, make_profile(source, plan, index, list(criteria.values()))))
        for index, criteria in enumerate(plan.criteria)
    ]
    options, loaded = plan.options, time.perf_counter()
    engine = make_engine(plan.search, meters, plan.data, options.seed, plan.settings["round_size"])
    seconds = {"load": loaded - started, "compile": time.perf_counter() - loaded}
    rows = evenly_spaced(len(plan.data), _CHECKED_ROWS)
    # Sequences are compared with their seeds' answers at the end, so those are needed for every row.
    every = engine.answers(np.arange(len(plan.data))) if plan.subjects[0].decoder else None
    scores = None
    if plan.data.y is not None:
        scores = clean_scores(plan, rows, engine.answers(rows) if every is None else every[rows])
    messages.models(terminal, plan, scores)
    require_skill(plan, scores, options.min_accuracy)
    quality = None if every is None else Quality(plan, every)

    with _deferred_interrupt() as interrupted:
        recorder = Recorder(plan, path, meters, engine.counts, source, scores, quality)
        searching = time.perf_counter()
        deadline, budget = searching + (options.seconds or math.inf), options.evaluations or math.inf

        def times(now: float) -> dict[str, float]:
            return {"total": time.perf_counter() - started, **seconds, "search": now - searching}

        def covered() -> bool:
            wanted, first = options.until_coverage, recorder.coverage[0][0]
            return wanted is not None and bool(first.total) and first.value >= wanted

        def should_stop(done: int) -> bool:
            show(done, counted(recorder.counts["findings"], "finding"))
            return interrupted.is_set() or time.perf_counter() > deadline or covered()

        recorder.save("running", times(searching))
        with terminal.progress(*engine.progress(options.evaluations)) as show:
            for result in engine.run(budget, should_stop):
                recorder.add(result, time.perf_counter() - searching)
                recorder.save("running", times(time.perf_counter()))
        ended = time.perf_counter()
        if engine.exhausted:
            stopped = "finished"
        elif interrupted.is_set():
            stopped = "interrupted"
        elif covered():
            stopped = "coverage"
        else:
            stopped = "evaluations" if recorder.counts["evaluations"] >= budget else "seconds"
        if isinstance(engine, FuzzEngine) and path and plan.settings["save_corpus"]:
            write_arrays(path / CORPUS, engine.corpus())
        run = recorder.finish(stopped, lambda: times(ended))
    messages.closing(terminal, plan, run.summary, path)
    return run
