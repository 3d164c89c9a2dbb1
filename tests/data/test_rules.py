import numpy as np
import pytest

import jaxcov
from jaxcov import InputError
from jaxcov.data.domains.inference import DomainOptions, infer_domain
from jaxcov.data.domains.rules import read_rules

CLEAN = "feature,rule,integer,mean,scale\nsize,grow,yes,10.5,2\nratio,free,no,,\nkind,frozen,,0,1\n"


@pytest.fixture
def rules(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "rules.csv").write_bytes(text.encode(encoding))
        return tmp_path / "rules.csv"

    return write


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace("10.5", "10,5"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Rules, for the scanner\n\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
        CLEAN.replace("rule,integer", "Rule,INTEGER").replace("grow,yes", "Grow only,TRUE"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("scale\n", "scale,Remarks\n").replace(",2\n", ",2,in bytes\n"),
    ],
)
def test_rules_as_people_save_them(rules, text):
    got = read_rules(rules(text))
    assert got.names == ("size", "ratio", "kind")
    assert [column.tolist() for column in got[1:6]] == [
        [1, 1, 0],
        [0, 1, 0],
        [1, 0, 0],
        [10.5, 0, 0],
        [2, 1, 1],
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rule", "how", "no line is a header with a column named 'rule'"),
        ("integer", "int", "unknown column 'int'"),
        ("grow", "up", "line 2: unknown rule 'up'"),
        ("10.5", "ten", "line 2: mean 'ten' is not a number"),
        ("10.5", '"1,050"', "line 2: mean '1,050' is ambiguous"),
        ("10.5", "10,5", "line 2 has more cells"),
        (",2\n", ",0\n", "size has a scale that is not"),
    ],
)
def test_bad_rules(rules, old, new, message):
    with pytest.raises(InputError, match=message):
        read_rules(rules(CLEAN.replace(old, new)))


def test_another_encoding_is_named(rules):
    with pytest.raises(InputError, match="not UTF-8"):
        read_rules(rules(CLEAN, "utf-16"))


def test_rules_fit_raw_and_standardised_data_and_nothing_else(rules):
    def domain(x):
        return infer_domain(jaxcov.load_data(np.array(x)), (3,), DomainOptions(domain=rules(CLEAN))).domain

    assert domain([[12.0, 0.3, 1]]).scale.tolist() == [1, 1, 1]
    standardised = domain([[0.75, 0.3, -1]])
    assert (standardised.scale.tolist(), standardised.low.tolist()) == ([2, 1, 1], [-5.25, 0, -np.inf])
    with pytest.raises(
        InputError, match=r"size is marked as an integer, but in row 0 its raw value is 11\.1"
    ):
        domain([[0.3, 0.75, 1]])
    with pytest.raises(InputError, match="rules for 3 features, but the data has 2"):
        domain([[1.0, 2]])
