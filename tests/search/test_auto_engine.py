"""The engine of `auto`: its loops, its windows of seeds, its shrinking, and how it stops."""

import jax
import numpy as np
import pytest

import jaxcov
from jaxcov.backends import loops
from jaxcov.binding import bound_model
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.planning.plan import make_plan
from jaxcov.search.auto import driver as auto
from jaxcov.search.auto import windows
from jaxcov.search.auto.climbing import TextWalk
from jaxcov.search.confirmation import Confirmer
from tests import sequence_toys as toys
from tests.methods.test_auto import LINEAR, X, least_changes
from tests.tiers import in_tiers

SMALL = {"batch_size": 4, "shards": 2}


def make_driver(model=LINEAR, data=X, **settings):
    plan = make_plan("auto", [model], data, None, settings)
    trackers = list(map(plan.search.make_tracker, plan.criteria))
    return plan.search.make_driver(trackers, plan.data, 0, plan.execution, plan.settings["round_size"])


def list_seeds(findings, family):
    return sorted(findings["seed_row"][findings["family"] == family])


@pytest.fixture
def windows_read(monkeypatch):
    """Leaves room for 16 of the 60 seeds, and gets the rows of each window."""
    monkeypatch.setattr(windows, "WINDOW_BYTES", 16 * 72)
    read, rows = windows.Windows.read_seeds, []
    monkeypatch.setattr(windows.Windows, "read_seeds", lambda own: rows.append(own.rows) or read(own))
    return rows


def test_both_loops_find_the_same_and_the_device_loop_hides_no_transfer(windows_read):
    rounds = {}
    for loop in ("host", "device"):
        driver = make_driver(loop=loop, **SMALL)
        with jax.transfer_guard("disallow" if loop == "device" else "allow"):
            rounds[loop] = list(driver.run(3000))
    np.testing.assert_equal(rounds["device"], rounds["host"])
    assert sum(each.counts["findings"] for each in rounds["host"]) > 40


@pytest.mark.integration
def test_windows_give_every_row_its_first_attempts_within_the_budget_that_a_gate_names(windows_read):
    budget = make_plan("auto", [LINEAR], X, None, {}).search.sufficient_budget(len(X), 8)
    run = jaxcov.generate("auto", LINEAR, X, evaluations=budget, max_failing_seeds=60, **SMALL)
    assert run.passed and run.summary["evaluations"] == budget and run.summary["seeds"] == len(X)
    assert sorted(np.concatenate(windows_read[:4])) == list(range(len(X)))
    assert max(map(len, windows_read)) == 16 and len(windows_read) > 5
    assert list_seeds(run.findings, "pixel") == np.flatnonzero(least_changes(X) <= 8).tolist()
    assert len(set(natural := list_seeds(run.findings, "natural"))) == len(natural) > 20
    short = jaxcov.generate("auto", LINEAR, X, evaluations=300, max_failing_seeds=60, **SMALL)
    assert short.cut_short and not short.passed


@pytest.mark.integration
def test_a_search_resumes_within_any_window(windows_read):
    whole, saved = make_driver(**SMALL), []
    rounds = []

    def save(_):
        saved.append((len(rounds), jax.tree.map(np.array, whole.snapshot())))

    rounds.extend(whole.run(3000, save))
    for done, snapshot in (saved[len(saved) // 4], saved[-2]):
        resumed = make_driver(**SMALL)
        resumed.restore(lambda name, _, snapshot=snapshot: snapshot[name])
        np.testing.assert_equal(list(resumed.run(3000)), rounds[done:])
        assert resumed.describe(ended=True) == whole.describe(ended=True)


@pytest.mark.parametrize("overdue", in_tiers([False, True]))
def test_a_stopped_search_keeps_every_failure(overdue, monkeypatch):
    monkeypatch.setattr(loops, "_HOST_CALL_SECONDS", 0)
    driver = make_driver(**SMALL)
    driver.watch(lambda: overdue)

    def holds_unshrunk_failure(_):
        return 3 in np.array(driver.loop.shared.table.stage)

    found = sum(each.counts["findings"] for each in driver.run(3000, holds_unshrunk_failure))
    assert found == (~driver.windows.queue.open).sum() > 0 and not driver.exhausted


def test_a_seed_whose_failure_is_not_confirmed_is_tried_again(monkeypatch):
    confirm, doubted = Confirmer.confirm, set()

    def doubt_each_once(confirmer, rows, *rest, **keywords):
        columns, verdicts = confirm(confirmer, rows, *rest, **keywords)
        known = np.isin(rows, list(doubted))
        doubted.update(rows.tolist())
        return columns, verdicts._replace(fails=verdicts.fails & known)

    monkeypatch.setattr(Confirmer, "confirm", doubt_each_once)
    run = jaxcov.generate("auto", LINEAR, X, linf=255, changes="gradient")
    assert sorted(run.findings["seed_row"]) == list(range(len(X)))
    assert (run.summary["unconfirmed"], run.summary["stopped"]) == (len(X), "finished")


def test_an_edited_text_loses_one_run_of_edits_at_a_time():
    plan = make_plan("auto", [toys.text_classifier()], toys.texts(4), None, {"mutations": "swap,deletion"})
    attack, domain, no = plan.search.attacks["natural"], plan.search.domain, NO_TOKEN
    seed = np.int32([[4, 5, 6, 7, 8, 9, 5, no]] * 4)
    # The first token is replaced, a 9 is inserted after the 5, and the 7 and the 8 are deleted.
    tokens, was = np.int32([[[7, 5, 9, 6, 9, 5, no, no]] * 4, [[4, 5, no, 6, 9, 5, no, no]] * 4])
    text = attack.encode(domain, toys.texts(4))._replace(tokens=tokens, was=was)
    memory, zeros = TextWalk(text, text, seed), np.zeros((4, 8), np.float32)
    fewer, parts = attack.without(attack.vectors(zeros, memory), np.arange(4))
    assert parts.tolist() == [3] * 4
    assert attack.hold(fewer, zeros, memory)[1].tried.tokens.tolist() == [
        [4, 5, 9, 6, 9, 5, no, no],
        [7, 5, 6, 9, 5, no, no, no],
        [7, 5, 9, 6, 7, 8, 9, 5],
        [7, 5, 9, 6, 9, 5, no, no],
    ]


@pytest.mark.parametrize(
    ("model", "x", "settings"),
    in_tiers(
        [
            (LINEAR, X, {}),
            (toys.text_classifier(), toys.texts(8), {"changes": "gradient,natural"}),
            (toys.text_classifier(), toys.texts(8), {"mutations": "swap,deletion"}),
        ]
    ),
)
def test_the_step_lowers_for_accelerators(monkeypatch, model, x, settings):
    monkeypatch.setattr(bound_model, "backend", lambda: "gpu")
    monkeypatch.setattr(auto, "compile_all", lambda *jobs: None)
    driver = make_driver(model, x, batch_size=8, **settings)
    leaves, structure = jax.tree.flatten((driver.loop.engine, driver.loop.snapshot()))
    step = jax.jit(lambda *leaves: jax.tree.leaves(type(driver.engine).step(*structure.unflatten(leaves))))
    assert "stablehlo.case" in jax.export.export(step, platforms=["cuda", "tpu"])(*leaves).mlir_module()
