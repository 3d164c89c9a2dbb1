"""Truth is what the user's own module gives."""

import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxcov
from jaxcov import InputError
from jaxcov.backends.cpu.rules import lower, pack
from jaxcov.backends.cpu.tiled import GatherPool, TiledConv
from jaxcov.graph.module import GraphModule
from jaxcov.graph.saving import can_be_saved
from jaxcov.importers.loading import open_model
from tests.tiers import in_tiers


def normal(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


IMAGES, ROWS, STEPS = normal(8, 8, 8, 2), normal(8, 5), normal(8, 4, 3)
TOKENS = np.random.default_rng(1).integers(11, size=(8, 6))


class Net(nn.Module):
    body: Callable

    @nn.compact
    def __call__(self, x, train=True):
        return self.body(x, train) if self.body.__code__.co_argcount == 2 else self.body(x)


def drawn(shapes):
    """Random values, so that biases and statistics matter too. Variances are positive."""
    rng = np.random.default_rng(0)

    def draw(path, like):
        if not jnp.issubdtype(like.dtype, jnp.floating):
            return like
        value = 0.4 * rng.normal(size=like.shape)
        return jnp.asarray(np.asarray(np.exp(value) if "'var'" in str(path) else value, like.dtype))

    return jax.tree.map_with_path(draw, shapes)


def linen(body, x):
    module = Net(body)
    return module, drawn(jax.eval_shape(lambda: module.init(jax.random.key(0), x, False)))


def loaded(body, x):
    """The model, once it has given what the module gives."""
    module, variables = linen(body, x)
    model = jaxcov.load_model(module, x[:1], params=variables)
    expected = jax.jit(module.apply, static_argnums=2)(variables, x, False)
    np.testing.assert_allclose(model(x), expected, atol=1e-4, strict=True)
    return model


def trace(model, x, backend="gpu"):
    graph = lower(model.graph, backend, len(x))

    def run(params, x):
        seen = GraphModule(graph).apply({"params": params}, x)
        return {name: seen.layers[name].tiled(None).array for name in graph.neurons()}, seen.output

    return lambda x: run(pack(graph, model.params), x)


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        y = nn.BatchNorm(use_running_average=not train)(nn.Conv(4, (3, 3), use_bias=False)(x))
        return nn.leaky_relu(x + y, 0.1)


def resnet(x, train):
    x = nn.max_pool(nn.relu(nn.Conv(4, (3, 3), name="stem")(x)), (2, 2), (2, 2))
    x = nn.avg_pool(Residual()(x, train), (2, 2))
    x = nn.Dropout(0.5, deterministic=not train)(nn.gelu(x.mean((1, 2))))
    return nn.softmax(nn.Dense(3, name="head")(x))


def odd(x):
    x = jnp.sin(nn.Conv(4, (3, 2), (2, 1), "CIRCULAR", kernel_dilation=1, feature_group_count=2)(x))
    x = nn.avg_pool(nn.GroupNorm(2)(nn.ConvTranspose(4, (2, 2), (2, 1))(x)), (3, 3), (2, 2), "SAME")
    x = jnp.concatenate([x, x * nn.sigmoid(x.max((1, 2), keepdims=True))], axis=-1)
    return nn.Dense(3)(nn.max_pool(x, (3, 3), (2, 2), "SAME").transpose(0, 3, 1, 2).reshape(len(x), -1))


@pytest.mark.parametrize("body", [resnet, odd])
def test_lowered_layers_and_gradients_are_the_modules(body):
    (module, variables), model = linen(body, IMAGES), loaded(body, IMAGES)
    kinds = {type(node.op) for node in lower(model.graph, "cpu", 8).nodes}
    assert GatherPool in kinds and (TiledConv in kinds) == can_be_saved(model) == (body is resnet)

    def theirs(x):
        y, seen = module.apply(variables, x, False, capture_intermediates=True)
        flat = flax.traverse_util.flatten_dict(seen["intermediates"], sep="/")
        return {name: flat[f"{name}/__call__"][0] for name in model.graph.neurons()}, y

    def with_gradient(run):
        return jax.jit(jax.grad(lambda x: ((both := run(x))[1][:, 0].sum(), both), has_aux=True))(IMAGES)

    got, expected = with_gradient(trace(model, IMAGES, "cpu")), with_gradient(theirs)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return jnp.sin(nn.Dense(5)(x)), None


def twice(x):
    shared = nn.Dense(5, name="shared")
    return shared(nn.relu(shared(x)))


def stepped(x):
    cell = nn.LSTMCell(2, name="cell")
    carry = cell.initialize_carry(jax.random.key(0), x[:, 0].shape)
    for step in range(2):
        carry, y = cell(carry, x[:, step])
    return y


def lifted(x):
    x, _ = nn.remat(Block)(name="remat")(x)
    x, _ = nn.jit(Block)(name="jit")(x)
    x, _ = nn.vmap(Block, variable_axes={"params": None}, split_rngs={"params": False})(name="vmap")(x)
    return nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)(name="scan")(
        x, None
    )[0]


def recurrent(x):
    x = nn.Bidirectional(nn.RNN(nn.GRUCell(2)), nn.RNN(nn.GRUCell(2)), name="both")(x)
    (_, h), _ = nn.RNN(nn.OptimizedLSTMCell(6), return_carry=True, name="rnn")(x)
    return nn.Dense(2)(h)


def transformer(x):
    embed = nn.Embed(11, 4, name="embed")
    y = embed(x) + nn.Embed(6, 4, name="places")(jnp.arange(6))[None]
    y += nn.MultiHeadAttention(2, name="attend")(nn.LayerNorm()(y), mask=nn.make_attention_mask(x > 0, x > 0))
    return embed.attend(y.mean(axis=1))


@pytest.mark.parametrize(
    ("body", "x", "layers"),
    in_tiers(
        [
            (twice, ROWS, {"shared": 5, "shared:2": 5}),
            (stepped, STEPS, {"cell": 2, "cell:2": 2}),
            (lifted, ROWS, {"remat/Dense_0": 5, "jit/Dense_0": 5, "vmap/Dense_0": 5, "scan": 5}),
            (recurrent, STEPS, {"both": 4, "rnn": 6, "Dense_0": 2}),
            (transformer, TOKENS, {"embed": 4, "LayerNorm_0": 4, "attend": 4, "embed:2": 11}),
            (lambda x: nn.Embed(11, 3)(x[:, :-1]), TOKENS, {"Embed_0": 3}),
            (lambda x: nn.Embed(2, 3)((x > 0).astype(int)), ROWS, {"Embed_0": 3}),
            (lambda x: nn.Dense(2)(jax.nn.one_hot(x.astype(int), 11).sum(1)), TOKENS, {"Dense_0": 2}),
        ],
        quick=2,
    ),
)
def test_layers_keep_their_names(body, x, layers):
    gc.collect()
    gc.freeze()  # or the check would walk all that earlier tests have made, at every trace
    with jax.checking_leaks():
        model = loaded(body, x)
    assert model.graph.neurons() == layers
    assert (model.graph.vocabulary, model.preprocessing.divide) == ((11, 1) if x is TOKENS else (None, None))


@pytest.mark.parametrize(
    ("close", "head"),
    [
        (nn.log_softmax, "log_softmax"),
        (lambda y: nn.sigmoid(y)[..., None], "sigmoid"),
        (lambda y: {"probs": nn.softmax(y.squeeze()), "size": y * y}, "softmax"),
        (lambda y: (jnp.tanh(y), None), "tanh"),
    ],
)
def test_logits_lie_before_the_closing_function(close, head):
    module, variables = linen(lambda x: close(nn.Dense(3)(x)), ROWS)
    model, w = jaxcov.load_model((module, variables, ROWS)), variables["params"]["Dense_0"]
    assert model.graph.head.activation == head
    np.testing.assert_allclose(model.logits(ROWS), ROWS @ w["kernel"] + w["bias"], atol=1e-5)


def test_one_number_for_each_input_and_half_precision():
    assert loaded(lambda x: nn.sigmoid(nn.Dense(1)(x))[:, 0], ROWS).graph.head.activation == "sigmoid"
    module, variables = linen(lambda x: nn.Dense(3, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)(x), ROWS)
    model = jaxcov.load_model((module, variables, ROWS))
    np.testing.assert_allclose(model(ROWS), np.float32(module.apply(variables, ROWS)), atol=2e-2)
    assert model.checksum()


def test_the_layers_of_another_output_count():
    module, variables = linen(lambda x: (nn.Dense(3)(x), nn.Dense(2, name="aside")(x)), ROWS)
    model = jaxcov.load_model((module, variables, ROWS), output=0)
    assert model.graph.neurons() == {"Dense_0": 3, "aside": 2}
    np.testing.assert_allclose(model(ROWS), module.apply(variables, ROWS)[0], atol=1e-5)


def test_shared_weights_are_held_once():
    assert loaded(twice, ROWS).graph.size == 5 * 5 + 5

    def tied(x):
        embed = nn.Embed(11, 4)
        return embed.attend(embed(x).sum(axis=1))

    assert loaded(tied, TOKENS).graph.size == 11 * 4


def test_hashed_tokens_are_neither_scaled_nor_bounded():
    model = loaded(lambda x: nn.Embed(3, 2)(x % 3), TOKENS)
    assert model.preprocessing.divide == 1 and model.graph.vocabulary > TOKENS.max()


def test_every_form_of_variables():
    module, variables = linen(twice, ROWS)
    expected = module.apply(variables, ROWS)
    for spec in [
        (module, variables["params"]),
        (module, flax.core.freeze(variables)),
        module.bind(variables),
    ]:
        np.testing.assert_allclose(jaxcov.load_model(spec, ROWS)(ROWS), expected, atol=1e-5)
    with pytest.raises(InputError, match="holds no weights"):
        jaxcov.load_model(module, ROWS)
    with pytest.raises(InputError, match="shared/bias of Net is not an array"):
        jaxcov.load_model((module, jax.eval_shape(lambda: variables), ROWS))
    module, variables = linen(resnet, IMAGES)
    with pytest.raises(InputError, match="batch_stats too"):
        jaxcov.load_model((module, variables["params"], IMAGES))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, train: nn.Dropout(0.5, deterministic=False)(x), "draws random numbers"),
        (lambda x, train: nn.BatchNorm(use_running_average=False)(x), "changes its variables"),
        (lambda x: x - x.mean(axis=0), "whatever the other inputs are"),
        (lambda x: {"a": x + 1, "b": x + 2}, "several outputs: a .* b "),
        (lambda x: x.argmax(axis=1), "array of floats"),
    ],
)
def test_modules_that_are_refused(body, message):
    with pytest.raises(InputError, match=message):
        jaxcov.load_model((*linen(body, ROWS), ROWS))


def test_no_reading_of_the_datas_shape_runs_by_accident():
    def net(x):
        return nn.Dense(2)(nn.Conv(3, (3, 3))(x).mean((-3, -2)))

    grey = IMAGES[..., :1]
    assert open_model(linen(net, grey)).sized((8, 8)).graph.input_shape == (8, 8, 1)
    adding = linen(lambda x: net(x[..., None]), grey[..., 0])
    assert open_model(adding).sized((8, 8, 1)).graph.input_shape == (8, 8)
    with pytest.raises(InputError, match="batch must be the first axis"):
        jaxcov.load_model((*linen(net, grey), grey[0]))


def test_only_equal_modules_share_kernels():
    def graph(table, slope):
        @jax.custom_jvp
        def step(x):
            return jnp.round(x)

        step.defjvp(lambda x, t: (step(*x), slope * t[0]))
        scale = jax.jit(lambda x: x * np.float32(table))
        body = lambda x: step(jax.lax.fori_loop(0, 2, lambda _, x: scale(x), nn.Dense(2)(x)))  # noqa: E731
        return jaxcov.load_model((*linen(body, ROWS), ROWS)).graph

    assert len({graph([1, 2], 1), graph([1, 2], 1)}) == 1
    assert len({graph([1, 2], 1), graph([1, 3], 1), graph([1, 2], 2)}) == 3


class Mixed(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(11, 4, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(2, 4, decode=False, dropout_rate=0.5, rngs=rngs)
        self.rnn = nnx.RNN(nnx.LSTMCell(4, 5, rngs=rngs))
        self.cell = nnx.GRUCell(5, 3, rngs=rngs)
        self.head = nnx.Sequential(
            nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.relu, nnx.Linear(3, 2, rngs=rngs)
        )

    def __call__(self, x):
        x = self.rnn(self.attend(self.embed(x)))
        step = nnx.scan(lambda cell, h, x: cell(h, x), in_axes=(None, nnx.Carry, 1))
        return nnx.log_softmax(self.head(step(self.cell, jnp.zeros((len(x), 3)), x)[0]))


def nnx_module(make):
    """With random weights, and without compiling each initialiser."""
    structure, rngs, weights = nnx.split(nnx.eval_shape(make), nnx.RngState, ...)
    keys = jax.tree.map(lambda a: jnp.uint32(0) if a.dtype == jnp.uint32 else jax.random.key(0), rngs)
    return nnx.merge(structure, keys, drawn(weights))


def test_an_nnx_module_is_read_in_inference_mode_and_left_as_it_is():
    module = nnx_module(lambda: Mixed(nnx.Rngs(0)))
    structure, leaves = nnx.graphdef(module), jax.tree.leaves(module)
    model = jaxcov.load_model(module, TOKENS)
    with ThreadPoolExecutor(2) as pool:
        (layers, got), _ = pool.map(lambda x: jax.jit(trace(model, x))(np.float32(x)), (TOKENS, TOKENS[:2]))
    assert nnx.graphdef(module) == structure
    assert all(a is b for a, b in zip(leaves, jax.tree.leaves(module), strict=True))
    names = {"embed": 4, "attend": 4, "rnn": 5, "cell": 3, "head/layers/0": 3, "head/layers/3": 2}
    assert (model.graph.neurons(), model.graph.vocabulary) == (names, 11)
    module.eval()
    output, rnn = nnx.jit(lambda m, x: (m(x), m.rnn(m.attend(m.embed(x)))))(module, TOKENS)
    np.testing.assert_allclose(got, output, atol=1e-4)
    np.testing.assert_allclose(layers["rnn"], rnn, atol=1e-4)


class Restless(nnx.Module):
    def __init__(self, noisy):
        self.calls, self.rngs, self.noisy = nnx.Variable(jnp.zeros((), int)), nnx.Rngs(0), noisy

    def __call__(self, x):
        if self.noisy:
            return x + self.rngs.normal(x.shape)
        self.calls[...] += 1
        return 2 * x


@pytest.mark.parametrize(("noisy", "message"), [(True, "draws random numbers"), (False, "changes calls")])
def test_nnx_modules_that_are_refused(noisy, message):
    with pytest.raises(InputError, match=message):
        jaxcov.load_model(Restless(noisy), ROWS)


def test_a_step_of_training_is_the_modules_own_or_is_refused():
    (module, variables), y = linen(twice, ROWS), np.arange(8) % 5
    step = {"epochs": 1, "optimizer": "sgd", "learning_rate": 0.1}
    trained = jaxcov.train(jaxcov.load_model((module, variables, ROWS)), ROWS, y, **step)
    slope = jax.jit(jax.grad(lambda v: -nn.log_softmax(module.apply(v, ROWS))[np.arange(8), y].mean()))
    moved = jax.tree.map(lambda w, g: w - 0.1 * g, variables, slope(variables))
    np.testing.assert_allclose(trained(ROWS), module.apply(moved, ROWS), atol=1e-5)
    with pytest.raises(InputError, match="train it with Flax"):
        jaxcov.train(loaded(lambda x: nn.Dense(5)(jnp.sin(x)), ROWS), ROWS, y, **step)
