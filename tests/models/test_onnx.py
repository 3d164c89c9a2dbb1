"""Graphs in the styles of several exporters, against ONNX Runtime."""

import jax
import numpy as np
import pytest

import jaxcov
from jaxcov.backends.cpu.rules import lower
from jaxcov.graph.graph import GraphBuilder
from jaxcov.graph.module import GraphModule
from jaxcov.graph.ops import BatchNorm, Conv, Dense, MaxPool, Reshape
from tests.models.onnx_graphs import assert_close, normal, one_by_one, runtime, trace_of, write

ints = np.int64


@pytest.mark.integration
@pytest.mark.parametrize(
    ("file", "mean", "std", "accuracy"),
    [
        ("onnx_zoo/mnist", 0, 1, 0.9890),
        ("rten/mnist", 0.1307, 0.3081, 0.7721),
        ("nncase_caffe/mnist_lstm", 0, 1, 0.9098),
    ],
)
def test_published_models_have_their_accuracy(assets, mnist, file, mean, std, accuracy):
    model = jaxcov.load_model(path := assets / f"models/{file}.onnx")
    x = np.float32((mnist[0] / 255 - mean) / std).reshape(-1, *model.graph.source_shape)
    y = np.concatenate([model(part) for part in np.split(x, 20)])
    assert (y.argmax(axis=1) == mnist[1]).mean() == pytest.approx(accuracy, abs=1e-6)
    assert_close(y[:5], one_by_one(path, x[:5]))


_LAYERS = """
    c = Conv<pads=[1,1,1,1]>(image, w1)  d = Add(c, b1)  r = Relu(d)
    p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
    e = Conv(p, w2, b2)  n = BatchNormalization<epsilon=0.001>(e, gamma, beta, mean, variance)
"""
_HEAD = "f = Reshape(maps, flat)  g = MatMul(f, w3)  h = Add(g, b3)  y = Softmax(h)"


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("channels_first", [True, False])
def test_either_layout_gets_the_lowering_and_neurons_of_keras(tmp_path, channels_first, channels):
    net = GraphBuilder((8, 10, channels))
    net.add("c", Conv((3, 3), (1, 1), ((1, 1),) * 2, 4, (1, 1)), activation="relu")
    net.add("p", MaxPool((2, 2), (2, 2), ((0, 0),) * 2))
    net.add("e", Conv((3, 3), (1, 1), ((0, 0),) * 2, 5, (1, 1)))
    net.add("n", BatchNorm(float(np.float32(0.001))))
    net.add("flatten", Reshape((30,)))
    net.add("g", Dense(40), activation="softmax")
    graph = net.graph()
    params = {
        n: {
            k: abs(normal(*w.shape)) if "var" in k else normal(*w.shape, seed=len(k)) / 3
            for k, w in ws.items()
        }
        for n, ws in graph.weights.items()
    }
    keras = jaxcov.Model(graph, params)
    w1, w2 = (params[name]["kernel"].transpose(3, 2, 0, 1) for name in "ce")
    w3 = params["g"]["kernel"]
    if channels_first:
        text = f"(float[1,{channels},8,10] image) => (y) {{ {_LAYERS} maps = Identity(n) {_HEAD} }}"
        w3 = w3.reshape(2, 3, 5, 40).transpose(2, 0, 1, 3).reshape(30, 40)
    else:
        text = f"""(float[N,8,10,{channels}] x) => (y) {{
            image = Transpose<perm=[0,3,1,2]>(x) {_LAYERS} maps = Transpose<perm=[0,2,3,1]>(n) {_HEAD} }}"""
    statistics = dict(zip(("gamma", "beta", "mean", "variance"), params["n"].values(), strict=True))
    biases = {"b1": params["c"]["bias"][:, None, None], "b2": params["e"]["bias"], "b3": params["g"]["bias"]}
    path = write(tmp_path, text, 9, w1=w1, w2=w2, w3=w3, flat=ints([-1, 30]), **statistics, **biases)
    model, x = jaxcov.load_model(path), normal(3, 8, 10, channels)
    given = np.moveaxis(x, -1, 1) if channels_first else x
    assert_close(model(given), one_by_one(path, given))
    assert (model.graph.input_shape, model.graph.channels_first) == (graph.input_shape, channels_first)
    assert model.graph.neurons() == graph.neurons()
    ours, theirs = ([(n.op, n.activation) for n in lower(g, "cpu", 12).nodes] for g in (model.graph, graph))
    assert ours == theirs
    assert_close(
        trace_of(model, given, lambda t: t.neurons())[:, :18],
        trace_of(keras, x, lambda t: t.neurons())[:, :18],
    )
    assert_close(model.logits(given), keras.logits(x))


GRAPHS = {
    "softmax before opset 13 spans the later axes": ("(float[N,3,4] x) => (y) { y = Softmax(x) }", 11, {}),
    "softmax over channels": ("(float[N,3,4,5] x) => (y) { y = LogSoftmax<axis=1>(x) }", 13, {}),
    "settings as attributes": (
        """(float[N,2,4,5] x) => (y) {
            a = Pad<pads=[0,0,1,-1,0,1,0,2], value=0.5>(x)  b = Clip<min=-1.0, max=0.7>(a)
            c = Slice<axes=[2], starts=[1], ends=[99]>(b)  d, e = Split<axis=1, split=[1,2]>(c)
            f = Upsample<scales=[1.0,1.0,2.0,1.5], mode="linear">(e)  g = ReduceMax<axes=[3], keepdims=0>(f)
            h = Unsqueeze<axes=[1]>(g)  y = Dropout<ratio=0.3>(h) }""",
        7,
        {},
    ),
    "resize of opset 10": (
        "(float[N,2,5,7] x) => (y) { y = Resize(x, s) }",
        10,
        {"s": np.float32([1, 1, 1.7, 0.6])},
    ),
    "windows": (
        """(float[N,4,9,8] x) => (y) {
            a = Conv<auto_pad="SAME_LOWER", strides=[2,1], group=2>(x, w)
            b = ConvTranspose<strides=[2,3], pads=[1,0,0,2], dilations=[1,2], group=2>(a, v)
            c = AveragePool<kernel_shape=[3,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(b)
            d = MaxPool<kernel_shape=[2,3], strides=[2,2], auto_pad="SAME_UPPER">(c)
            y = LRN<size=3, alpha=0.5>(d) }""",
        19,
        {"w": (6, 2, 2, 4), "v": (6, 2, 3, 2)},
    ),
    "batch fixed above one": (
        """(float[4,5,6] x) => (y) {
            a = Transpose<perm=[1,0,2]>(x)  b = Reshape(a, rows)  c = Gemm<transB=1>(b, w, bias)
            d = Reshape(c, steps)  y = ReduceMean<axes=[0], keepdims=0>(d) }""",
        13,
        {"rows": ints([20, 6]), "steps": ints([5, 4, 3]), "w": (3, 6), "bias": (3,)},
    ),
    "shapes computed in the graph": (
        """(float[N,3,4] x) => (y) {
            n = Shape<end=1>(x)  s = Concat<axis=0>(n, rest)  a = Reshape(x, s)  z = Shape(a)
            ones = ConstantOfShape<value=float[1]{2}>(z)  k = Size(rest)  f = Cast<to=1>(k)
            b = Mul(a, ones)  y = Sub(f, b) }""",
        17,
        {"rest": ints([2, -1])},
    ),
    "constant on the left": (
        "(float[N,3,4] x) => (y) { a = MatMul(w, x)  b = MatMul(a, v)  y = Div(k, b) }",
        17,
        {"w": np.float32(np.ones((5, 3))), "v": np.float32([9, 0, 0, 0]), "k": np.float32(1e-3)},
    ),
    "branch on a shape": (
        """(float[N,3] x) => (y) {
            s = Shape<start=1>(x)  wide = Greater(s, two)
            y = If<then_branch = t () => (float[N,3] a) { a = Tanh(x) },
                   else_branch = e () => (float[N,3] b) { b = Neg(x) }>(wide) }""",
        17,
        {"two": ints([2])},
    ),
    "loop over steps": (
        """(float[N,4,3] x) => (y) {
            t = Transpose<perm=[1,0,2]>(x)  n = Shape<end=1>(x)  lengths = Expand(four, n)
            r = ReverseSequence(t, lengths)  start = ReduceMax<axes=[1], keepdims=0>(x)
            last, all = Loop<body = step (int64 i, bool go, float[N,3] h)
                    => (bool on, float[N,3] new, float[N,3] out) {
                on = Identity(go)  now = Gather(r, i)  back = MatMul(h, w)  sum = Add(now, back)
                new = Tanh(sum)  out = Identity(new) }>(four, yes, start)
            both = Add(all, last)  y = Transpose<perm=[1,0,2]>(both) }""",
        17,
        {"four": ints(4), "yes": True, "w": (3, 3)},
    ),
    "assignment to a column": (
        """(float[N,4] x) => (y) {
            t = Transpose(x)  first = Gather(t, zero)  row = Exp(first)  u = ScatterND(t, place, row)
            y = Transpose(u) }""",
        17,
        {"zero": ints([0]), "place": ints([[2]])},
    ),
    "each input picks its own rows": (
        "(float[2,3] x) => (y) { a = Reshape(x, flat)  y = Gather(a, at) }",
        17,
        {"flat": ints([6]), "at": ints([[2, 0], [5, 3]])},
    ),
    "sequences": (
        """(float[N,5,2] x) => (y) {
            s = SplitToSequence<axis=1>(x, two)  a = SequenceAt(s, two)
            t = SplitToSequence<axis=-1, keepdims=0>(x)  b = SequenceAt(t, last)  c = Flatten(a)
            u = SplitToSequence<axis=1>(b, sizes)  d = SequenceAt(u, last)  y = Concat<axis=1>(c, d) }""",
        17,
        {"two": ints(2), "last": ints(-1), "sizes": ints([1, 4])},
    ),
    "einsum": (
        """(float[N,3,4] x) => (y) {
            a = Einsum<equation="...i,ijk->...jk">(x, w)  y = Einsum<equation="bqhd,bkhd->bhqk">(a, a) }""",
        17,
        {"w": (4, 2, 2)},
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_outputs_match_the_runtime(tmp_path, name):
    text, opset, weights = GRAPHS[name]
    model = jaxcov.load_model(path := write(tmp_path, text, opset, **weights))
    batch = text.partition("[")[2][0]
    x = normal(5 if batch == "N" else int(batch), *model.graph.source_shape)
    assert_close(model(x), expected := runtime(path, x))
    if batch != "N":
        assert_close(model(x[1:]), expected[1:])


def test_an_open_batch_that_is_reshaped_to_one_runs_in_batches(tmp_path):
    text = "(float[N,2,3] x) => (y) { a = Reshape(x, flat)  y = Gemm(a, w) }"
    path, x = write(tmp_path, text, flat=ints([1, -1]), w=(6, 2)), normal(4, 2, 3)
    assert_close(jaxcov.load_model(path)(x), one_by_one(path, x))


def test_open_sizes_follow_the_input(tmp_path):
    text = "(float[N,C,H,W] x) => (y) { a = Conv(x, w)  b = GlobalMaxPool(a)  y = Flatten(b) }"
    model = jaxcov.load_model(path := write(tmp_path, text, w=(4, 3, 3, 3)))
    for x in (normal(2, 3, 7, 9), normal(2, 3, 5, 5)):
        assert_close(model(x), runtime(path, x))


def test_local_functions_and_initializers_listed_as_inputs(tmp_path):
    function = """<domain: "custom", opset_import: ["": 17]>
        Layer <slope> (a, k) => (c) { b = MatMul(a, k)  c = LeakyRelu<alpha: float = @slope>(b) }"""
    text = "(float[N,3] x, float[3,2] w) => (y) { y = custom.Layer<slope=0.25>(x, w) }"
    path, x = write(tmp_path, text, extra=function, w=(3, 2)), normal(4, 3)
    assert_close(jaxcov.load_model(path)(x), runtime(path, x))


def test_the_first_output_is_the_logits_or_else_the_first_of_floats(tmp_path):
    text = """(float[N,3] x) => (int64[N,1] label, float[N,3] hidden, float[N,2] NAME) {
        hidden = Tanh(x)  NAME = MatMul(hidden, w)  label = custom.Unknown(NAME) }"""
    for name, width in (("logits", 2), ("other", 3)):
        path = write(tmp_path, text.replace("NAME", name), w=(3, 2))
        assert jaxcov.load_model(path, output="first").graph.outputs == width


@pytest.mark.parametrize(
    "ending",
    [
        "y = Softmax(z)",
        "a = Sigmoid(z)  y = Flatten(a)",
        "m = ReduceMax<axes=[1]>(z)  d = Sub(z, m)  e = Exp(d)  s = ReduceSum<axes=[1]>(e)  y = Div(e, s)",
    ],
)
def test_logits_lie_before_the_closing_function(tmp_path, ending):
    path = write(
        tmp_path, f"(float[N,3] x) => (y) {{ z = MatMul(x, w)  {ending} }}", 11, w=(w := normal(3, 4))
    )
    model, x = jaxcov.load_model(path), normal(5, 3)
    assert_close(model(x), runtime(path, x))
    assert_close(model.logits(x), x @ w)


def test_a_layer_takes_only_an_activation_that_alone_reads_it(tmp_path):
    text = """(float[N,3] x) => (y) {
        a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, w)  d = Tanh(c)  y = Add(a, d) }"""
    model, x = jaxcov.load_model(path := write(tmp_path, text, w=(3, 3))), normal(4, 3)
    layers = [(node.name, node.activation, node.tied) for node in model.graph.nodes]
    assert layers == [("a", "linear", None), ("b", "relu", None), ("c", "tanh", "a"), ("y", "linear", None)]
    assert_close(model(x), runtime(path, x))


def test_training_would_move_weights_but_not_constants(tmp_path):
    text = "(float[N,2,3] x) => (y) { a = Sub(x, mean)  b = Mul(a, grid)  y = MatMul(b, w) }"
    model = jaxcov.load_model(write(tmp_path, text, mean=(3,), grid=(2, 3), w=(3, 2)))
    total = jax.grad(lambda w: GraphModule(model.graph).apply({"params": w}, normal(4, 2, 3)).output.sum())
    moved = {name: any(w.any() for w in ws.values()) for name, ws in jax.jit(total)(model.params).items()}
    assert moved == {"a": False, "b/constant": False, "y": True}


_ENCODER = """(int64[N,T] input_ids, int64[N,T] attention_mask, int64[N,T] token_type_ids) => (y) {{
    {tokens}  words = Gather(table, ids)  kind = Mul(token_type_ids, {scale})  kinds = Gather(types, kind)
    e = Add(words, kinds)
    real = Cast<to=1>(attention_mask)  off = Sub(one, real)  far = Mul(off, low)  row = Unsqueeze(far, axis)
    k = Transpose<perm=[0,2,1]>(e)  s = MatMul(e, k)  m = Add(s, row)  p = Softmax(m)  c = MatMul(p, e)
    out = MatMul(c, w)  y = Gather<axis=1>(out, zero) }}"""


@pytest.mark.parametrize(
    ("tokens", "padding"),
    [
        ("ids = Identity(input_ids)", 0),
        ("below = Less(input_ids, zero)  up = Add(input_ids, size)  ids = Where(below, up, input_ids)", 0),
        ("end = Equal(input_ids, unit)  ids = Where(end, unit, input_ids)", 0),
        (
            """pad = Equal(input_ids, unit)  word = Not(pad)  flag = Cast<to=7>(word)
            place = CumSum(flag, unit)  ids = Identity(input_ids)""",
            1,
        ),
    ],
)
def test_a_text_encoder_gets_its_mask_and_padding_does_not_count(tmp_path, tokens, padding):
    numbers = {
        "one": np.float32(1),
        "low": np.float32(-1e9),
        "axis": ints([1]),
        "zero": ints(0),
        "unit": ints(1),
    }
    path = write(
        tmp_path,
        _ENCODER.format(tokens=tokens, scale="place" if padding else "unit"),
        table=(9, 4),
        types=(2, 4),
        w=(4, 3),
        size=ints(9),
        **numbers,
    )
    short = ints([[1 - padding, 5, 8], [2, 3, 7]])
    padded = np.pad(short, ((0, 0), (0, 2)), constant_values=padding)
    model = jaxcov.load_model(path, padded)
    assert (model.graph.vocabulary, model.preprocessing.divide) == (9, 1)
    assert_close(
        model(padded),
        runtime(path, padded, attention_mask=ints(padded != padding), token_type_ids=0 * padded),
    )

    def neurons(x):
        def read(trace):
            return trace._replace(
                layers={name: trace.layers[name] for name in ("words", "c", "out")}
            ).neurons()

        return trace_of(jaxcov.load_model(path, x), x, read)

    assert_close(neurons(padded), neurons(short))


def test_arithmetic_on_an_index_is_kept(tmp_path):
    text = "(int64[N,3] x) => (y) { at = Min(x, most)  y = Gather(table, at) }"
    path, x = write(tmp_path, text, most=ints(4), table=(5, 2)), ints([[0, 4, 9]])
    assert_close(jaxcov.load_model(path)(x), runtime(path, x))
