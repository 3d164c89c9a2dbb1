"""A gate passes only when every row had every kind of change."""

import re

import pytest

import jaxcov
from tests.defaults.nets import search
from tests.tiers import in_tiers


@pytest.mark.parametrize(
    ("method", "settings"),
    in_tiers(
        [
            ("auto", {}),
            ("auto", {"linf": 8}),
            ("deephunter", {"criterion": "nc"}),
            ("deeptest", {}),
            ("deephunter", {"criterion": "nc", "scheduler": "pool"}),
        ]
    ),
)
def test_an_unfinished_search_fails_its_gate_and_names_a_budget_that_does(digit_models, method, settings):
    def run(evaluations):
        gate = {"max_failing_seeds": 1000, "evaluations": evaluations, "rows": "0:150"}
        return jaxcov.generate(method, digit_models[0], "digits", **gate, **settings)

    short = run(2000)
    assert short.cut_short and not short.passed
    (budget,) = re.findall(r"--evaluations=(\d+) would do", short.summary["gates"][0]["of"])
    assert run(int(budget)).passed


def test_a_gradient_search_that_is_cut_short_fails_its_gate(digit_models):
    short, whole = (
        jaxcov.generate("bim", digit_models[0], "digits", max_failing_seeds=1000, evaluations=budget)
        for budget in (300, None)
    )
    assert not short.passed and "leave out --evaluations" in short.summary["gates"][0]["of"]
    assert whole.passed


@pytest.mark.parametrize("evaluations", [1000, 3000])
def test_natural_changes_get_their_share_of_a_short_budget(digit_models, evaluations):
    families = search(digit_models[0], "digits", evaluations=evaluations).summary["families"]
    assert families["natural"]["evaluations"] >= evaluations / 5


def test_a_report_does_not_vouch_for_rows_that_were_not_searched(digit_models, tmp_path):
    run = jaxcov.audit(digit_models[0], "digits", evaluations=8, criterion="nc", out=tmp_path / "run")
    page = (run.path / "report.html").read_text()
    assert "No input was searched" in page and "No failure was found" not in page
