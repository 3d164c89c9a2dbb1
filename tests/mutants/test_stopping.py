import signal

import pytest

import jaxcov
from jaxcov.data.dataset import Dataset
from jaxcov.mutation import running
from jaxcov.mutation.scoring import keep_scores
from jaxcov.store.resuming import RunDirectory
from tests.mutants.making import changes, runner_of, target_of
from tests.runs.crashing import tiny_case


def test_a_signal_does_not_wait_for_a_group_of_mutants_to_see_all_rows(monkeypatch):
    model, x = tiny_case(400)
    read, keep, firsts = running.MutantRunner._read_window, RunDirectory.keep, []

    def read_and_count(runner, data, expected, first, capacity):
        if expected:  # which the original's own pass has not
            firsts.append(first)
        return read(runner, data, expected, first, capacity)

    def keep_and_interrupt(site, state, *, now):
        if not now:
            signal.raise_signal(signal.SIGINT)
        keep(site, state, now=now)

    monkeypatch.setattr(running, "_WINDOW_BYTES", 1)
    monkeypatch.setattr(running.MutantRunner, "_read_window", read_and_count)
    monkeypatch.setattr(RunDirectory, "keep", keep_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        jaxcov.mutate(model, x, task="classes", operators="gf", mutants=40, batch_size=2, shards=4)
    assert 0 < len(firsts) <= 3 and max(firsts) < len(x) / 2


def test_the_groups_of_a_heavy_model_are_small(monkeypatch):
    model, x = tiny_case(8)
    target = target_of(model, x)
    runner, made = runner_of(target, len(x)), changes(target, "gf", 40)
    monkeypatch.setattr(running, "estimate_work", lambda _: 2**40)
    loops = runner.make_loops(
        list(map(runner.model.place, made)), made.__getitem__, Dataset(x), keep_scores, ()
    )
    assert max(len(group) for group, _, _ in loops) < 16
