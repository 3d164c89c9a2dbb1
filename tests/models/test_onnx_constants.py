"""Constants that are computed while a file is read, and small files that ask for a great deal of work."""

import numpy as np
import pytest

import jaxcov
from tests.models.onnx_graphs import assert_close, normal, runtime, write

X = normal(2, 3, 4)


def ints(*values):
    return np.array(values, np.int64)


@pytest.mark.parametrize(
    ("opset", "node", "settings"),
    [
        (11, "Unsqueeze<axes=[-2,-1]>(w)", {"w": (3,)}),
        (11, "Unsqueeze<axes=[2,0]>(w)", {"w": (3,)}),
        (11, "Squeeze<axes=[-3,-1]>(w)", {"w": (3, 1, 1, 1)}),
        (13, "Slice(w, a, a, last, last)", {"w": (3, 4), "a": ints(-99), "last": ints(-1)}),
        (13, "OneHot(at, n, v)", {"at": np.float32([0.5, 2.7, 1]), "n": np.float32(4.5), "v": (2,)}),
        (14, "CumSum(w, last)", {"w": (3, 4), "last": ints(-1)}),
        (10, "Resize(w, s)", {"w": (3, 2), "s": np.float32([1, 2])}),
        (13, 'Resize<mode="linear">(w, , s)', {"w": (3, 4), "s": np.float32([1, 1.1])}),
    ],
)
def test_constants_are_those_of_the_runtime(tmp_path, opset, node, settings):
    path = write(tmp_path, f"(float[1,3,4] x) => (y) {{ c = {node}  y = Mul(x, c) }}", opset, **settings)
    expected = runtime(path, X[:1])
    assert_close(np.reshape(jaxcov.load_model(path)(X[:1]), expected.shape), expected)


def test_negative_axes_before_opset_11(tmp_path):
    text = "(float[N,4] x) => (y) { u = Unsqueeze<axes=[-1]>(x)  y = Mul(u, w) }"
    path = write(tmp_path, text, 9, w=(4,))
    assert_close(jaxcov.load_model(path)(X[0]), runtime(path, X[0]))


@pytest.mark.parametrize("rounding", ["Floor", "Cast<to=7>", "Cast<to=2>"])
def test_a_whole_quotient_is_not_rounded_down(tmp_path, rounding):
    text = f"(float[N,300] x) => (y) {{ q = Div(x, n)  r = {rounding}(q)  y = Cast<to=1>(r) }}"
    path, x = write(tmp_path, text, n=np.float32(41)), np.float32([41 * np.arange(300)])
    assert_close(jaxcov.load_model(path)(x), runtime(path, x))


def function(name, body, attributes=""):
    return (
        f'<domain: "custom", opset_import: ["": 17, "custom": 1]> {name} {attributes} (a) => (b) {{ {body} }}'
    )


def doubling(depth):
    twice = (function(f"f{k + 1}", f"t = custom.f{k}(a)  b = custom.f{k}(t)") for k in range(depth))
    return " ".join([function("f0", "b = Relu(a)"), *twice])


def doubling_branches(depth):
    """Each function hands on a graph that holds its own caller's graph twice."""
    both = "If<then_branch: graph = @g, else_branch: graph = @g>(a)"
    calls = (
        function(f"f{k + 1}", f"b = custom.f{k}<g = g{k} () => (o) {{ o = {both} }}>(a)", "<g>")
        for k in range(depth)
    )
    return " ".join([function("f0", f"b = {both}", "<g>"), *calls])


SQUARE = "c = ConstantOfShape(square)"
WIDE = "m = ReduceMax<axes=[1]>(x)"
COPIES = " ".join(f"v{k} = Max(m{k}, c)  m{k + 1} = ReduceMax<axes=[1]>(v{k})" for k in range(20))


@pytest.mark.parametrize(
    ("nodes", "functions", "message"),
    [
        ("y = custom.f40(x)", doubling(40), "functions expand"),
        ("y = custom.f40<g = g () => (o) { o = Relu(x) }>(x)", doubling_branches(40), "functions expand"),
        ("y = custom.f(x)", function("f", "b = custom.f(a)"), "call themselves"),
        ("y = Loop(many, , x) <body = g (i, c, s) => (c, o) { o = Relu(s) }>", "", "too many steps"),
        (f"{SQUARE} p = MatMul(c, c) m = ReduceMax(p) y = Add(x, m)", "", "too many operations"),
        (f'{SQUARE} p = Einsum<equation="ab,bc,ca->">(c, c, c) y = Add(x, p)', "", "too many operations"),
        (
            "c = ConstantOfShape(row) s = SplitToSequence<axis=1>(c) e = SequenceAt(s, many) y = Add(x, e)",
            "",
            "parts",
        ),
        (f"{WIDE} e = Expand(m, cube) y = Trilu(e)", "", "too many"),
        (f"c = ConstantOfShape(row) m0 = ReduceMax<axes=[1]>(x) {COPIES} y = Relu(m20)", "", "copy its"),
    ],
    ids=["calls", "branches", "recursion", "loop", "product", "einsum", "sequence", "triangle", "copies"],
)
def test_a_small_file_cannot_ask_for_much_work(tmp_path, nodes, functions, message):
    sizes = {"square": ints(5000, 5000), "cube": ints(1, 20_000, 20_000), "row": ints(1, 2**24)}
    path = write(
        tmp_path, f"(float[1,3] x) => (y) {{ {nodes} }}", extra=functions, many=np.int64(10**9), **sizes
    )
    with pytest.raises(jaxcov.InputError, match=message):
        jaxcov.load_model(path)
