import signal

import pytest

import jaxcov
from jaxcov.mutation import running
from jaxcov.store.resuming import RunDirectory
from tests.runs.crashing import tiny_case
from tests.sequence_toys import quick_compiling  # noqa: F401


def test_a_signal_does_not_wait_for_a_group_of_mutants_to_see_all_rows(monkeypatch):
    model, x = tiny_case(400)
    answer, keep, sizes = running.Runner._answers, RunDirectory.keep, []

    def answer_and_count(runner, group, batches):
        sizes.append(sum(len(bundle.numbers) for bundle in group))
        return answer(runner, group, batches)

    def keep_and_interrupt(site, state, *, now):
        if not now:
            signal.raise_signal(signal.SIGINT)
        keep(site, state, now=now)

    monkeypatch.setattr(running, "_lanes", lambda *_: 2)
    monkeypatch.setattr(running, "estimate_work", lambda _: 2**40)
    monkeypatch.setattr(running.Runner, "_answers", answer_and_count)
    monkeypatch.setattr(RunDirectory, "keep", keep_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        jaxcov.mutate(model, x, task="classes", operators="gf", mutants=40)
    assert 0 < sum(size > 1 for size in sizes) < len(x) / 2 and max(sizes) < 16
