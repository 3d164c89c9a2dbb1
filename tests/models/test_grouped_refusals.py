"""A refusal stays short, however many layers it is about."""

import pytest

from jaxcov import InputError
from jaxcov.importers.onnx.reading import open_onnx
from jaxcov.importers.refusals import Refusal, explain_refusals
from tests.models.onnx_graphs import write


def test_layers_with_one_cause_share_a_line(tmp_path):
    nodes = " ".join(
        f"a{n} = Hardmax(x{n})  b{n} = custom.Odd(a{n})  x{n + 1} = Hardmax(b{n})" for n in range(40)
    )
    path = write(tmp_path, f"(float[N,3] x0) => (y) {{ {nodes} y = Relu(x40) }}")
    with pytest.raises(InputError) as caught:
        open_onnx(path).build((3,))
    heading, *causes, advice = str(caught.value).splitlines()
    assert heading.endswith("120 layers are not supported:")
    assert causes == [
        "  'a0', 'x1', 'a1' and 77 more (80 Hardmax): the operation is not supported",
        "  'b0', 'b1', 'b2' and 37 more (40 Odd): operations of custom are not supported",
    ]
    assert "jaxcov.black_box" in advice


def test_causes_beyond_the_first_few_are_counted():
    refusals = [Refusal(f"pool{n}", "MaxPool", f"dilations={n} is not supported") for n in range(30)]
    lines = explain_refusals([*refusals, *refusals]).splitlines()
    assert lines[:2] == ["30 layers are not supported:", "  'pool0' (MaxPool): dilations=0 is not supported"]
    assert lines[9:] == ["  'pool8', 'pool9', 'pool10' and 19 more (22 MaxPool): 22 other causes"]
