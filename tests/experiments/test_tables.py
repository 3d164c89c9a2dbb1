import csv

from experiments.papers.driver import estimate
from experiments.papers.tables import Measure, Row, Span, Table


def test_verdicts():
    def verdict(mean, published, **more):
        return Row((), [estimate([mean])], [published], **more).verdict

    assert [verdict(mean, 100) for mean in (89, 90, 110, 111)] == [
        "differs",
        "reproduced",
        "reproduced",
        "differs",
    ]
    assert [verdict(mean, Span(3, 40)) for mean in (2.9, 3, 41)] == ["differs", "reproduced", "differs"]
    assert (verdict(1, None), verdict(1, 1, stand_in=True)) == ("no published figure", "stand-in")
    assert Row((), [estimate([1]), None], [1, 2]).verdict == "differs"


def test_the_three_formats(tmp_path):
    rows = [
        Row(
            ("a_b | c",),
            [estimate([0.4, 0.6]), estimate([1200])],
            [0.25, Span(1000)],
            [estimate([0.1]), None],
            cause="50% less",
        ),
        Row(("d",), [estimate([1]), None]),
    ]
    Table("T", "About.", ("BoundModel",), [Measure("share", ".0%"), Measure("count")], rows).write(
        tmp_path / "t"
    )
    assert (tmp_path / "t.md").read_text().splitlines()[-2:] == [
        r"| a_b \| c | 25% / ≥ 1,000 | 50% ± 14% / 1,200 | 10% / – | differs: 50% less |",
        "| d |  | 100% / – |  | no published figure |",
    ]
    latex = (tmp_path / "t.tex").read_text()
    assert r"a\_b" in latex and r"50\% $\pm$ 14\%" in latex and latex.isascii()
    with (tmp_path / "t.csv").open() as file:
        records = [
            (r["measure"], r["published_low"], r["published_high"], r["whose"], r["mean"])
            for r in csv.DictReader(file)
        ]
    assert records == [
        ("share", "0.25", "0.25", "ours", "0.5"),
        ("share", "0.25", "0.25", "baseline", "0.1"),
        ("count", "1000", "", "ours", "1200.0"),
        ("share", "", "", "ours", "1.0"),
    ]
