"""Runs a method from start to finish."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import ArrayLike

from jaxcov.data.loading import Data
from jaxcov.files import PathLike, as_path
from jaxcov.models.model import Model
from jaxcov.runs import messages
from jaxcov.runs.accuracy import clean_scores, require_skill
from jaxcov.runs.folder import Run, check_free
from jaxcov.runs.plan import make_plan
from jaxcov.runs.recorder import Recorder
from jaxcov.search.gradient import GradientEngine
from jaxcov.terminal import Terminal, counted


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
    models: Sequence[Model | PathLike],
    data: Data,
    labels: ArrayLike | None = None,
    *,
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
    plan = make_plan(method, models, data, labels, settings)
    options, loaded = plan.options, time.perf_counter()
    messages.opening(terminal, plan)
    engine = GradientEngine(
        plan.search, list(plan.criteria.values()), plan.data, options.seed, plan.settings["round_size"]
    )
    seconds = {"load": loaded - started, "compile": time.perf_counter() - loaded}
    scores = clean_scores(plan, engine.judge)
    messages.models(terminal, plan, scores)
    require_skill(plan, scores)

    with _deferred_interrupt() as interrupted:
        recorder, searching = Recorder(plan, path, engine.judge.empty, scores), time.perf_counter()
        deadline, budget = searching + (options.seconds or math.inf), options.evaluations or math.inf

        def times(now: float) -> dict[str, float]:
            return {"total": time.perf_counter() - started, **seconds, "search": now - searching}

        def should_stop(done: int) -> bool:
            show(done, counted(recorder.counts["findings"], "finding"))
            return interrupted.is_set() or time.perf_counter() > deadline

        recorder.save("running", times(searching))
        with terminal.progress("seeds", len(plan.data)) as show:
            for result in engine.run(budget, should_stop):
                recorder.add(result)
                recorder.save("running", times(time.perf_counter()))
        ended, counts = time.perf_counter(), recorder.counts
        recorder.draw()
        if counts["seeds"] == len(plan.data) and not counts["cut_short"]:
            stopped = "finished"
        elif interrupted.is_set():
            stopped = "interrupted"
        else:
            stopped = "evaluations" if counts["evaluations"] >= budget else "seconds"
        run = recorder.save(stopped, times(ended))
    messages.closing(terminal, plan, run.summary, path)
    return run
