"""A transformer's neurons, against the frameworks that the transformers come from."""

import flax.linen as linen
import jax
import numpy as np
import pytest
import torch
from torch import nn

import jaxcov
from jaxcov.graph.blocks.finding import find_blocks
from jaxcov.reporting.blocks import tabulate_blocks
from tests.coverage import block_twins as twins
from tests.coverage.block_twins import HEADS, TOKENS, UNITS, WIDTH, assert_profiled, measure_heads, sentences
from tests.models.hub_twins import hub_twin

PARTS = [f"block{n}.{kind}" for n in (1, 2) for kind in ("attention", "feed_forward", "output")]
AROUND = {
    "bert": ([], ["inner.bert.pooler.dense", "inner.bert.pooler.activation", "inner.classifier"]),
    "gpt2": ([], ["inner.transformer.ln_f", "inner.lm_head"]),
    "vit": (["vit.embeddings.patch_embeddings.projection"], ["vit.layernorm", "classifier"]),
}


@pytest.mark.integration
@pytest.mark.parametrize("kind", twins.PROJECTIONS)
def test_neurons_are_those_of_pytorchs_hooks(kind):
    x = twins.make_inputs(kind)
    profile = jaxcov.profile(twins.load_twin(kind), x)
    assert_profiled(profile, twins.hook_twin(kind, x), None if kind == "vit" else x != 0)
    if kind in AROUND:
        assert list(profile.ranges) == [*AROUND[kind][0], *PARTS, *AROUND[kind][1]]


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_coverage_is_the_same_at_any_padded_length(kind):
    criteria = ["nc:t=0.6", "tknc:k=1", "kmnc:k=7", "hidden_state", "bscov:k=2,m=4", "btcov:k=2,m=4"]
    short, long = (
        jaxcov.measure(twins.load_twin(kind), sentences(6, n), criteria, profile=sentences(12, n, seed=1))
        for n in (9, 12)  # which is also the width
    )
    assert list(short) == list(long)
    assert all(0 < each.value < 1 for each in short)


class Encoder(nn.Module):
    def __init__(self, norm_first):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, UNITS, norm_first=norm_first)  # the steps come first
        self.embed = nn.Embedding(TOKENS, WIDTH, padding_idx=0)
        self.stack = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, ids):
        return self.head(self.stack(self.embed(ids).transpose(0, 1), src_key_padding_mask=ids == 0)[0])


def hook_encoder(module, x):
    parts = {}

    def note(name, convert):
        return lambda layer, given, y: parts.update({name: convert(layer, given[0], y).swapaxes(0, 1)})

    def undo_projection(layer, _, y):
        joined = torch.linalg.solve(layer.out_proj.weight.double(), (y[0] - layer.out_proj.bias).double().mT)
        return measure_heads(joined.mT.numpy())

    for n, layer in enumerate(module.stack.layers, 1):
        layer.self_attn.register_forward_hook(note(f"block{n}.attention", undo_projection))
        layer.linear2.register_forward_hook(note(f"block{n}.feed_forward", lambda _, x, y: x.numpy()))
        layer.register_forward_hook(note(f"block{n}.output", lambda _, x, y: y.numpy()))
    with torch.no_grad():
        module(torch.from_numpy(x))
    return parts


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore")  # of the exporter
@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_encoder_and_its_export_with_spelled_out_norms(norm_first, tmp_path):
    torch.manual_seed(0)
    module, x = Encoder(norm_first).eval(), sentences()
    torch.onnx.export(module, (torch.from_numpy(x[:1]),), tmp_path / "m.onnx", dynamo=False, opset_version=14)
    profiles = [jaxcov.profile(model, x, padding=0) for model in (module, tmp_path / "m.onnx")]
    parts = hook_encoder(module, x)
    for profile in profiles:
        assert list(profile.ranges)[:6] == PARTS
        assert_profiled(profile, parts, x != 0)


@pytest.mark.integration
def test_keras_attention_with_convolutions_as_the_feed_forward_network():
    import keras

    keras.utils.set_random_seed(0)
    layers, given = keras.layers, keras.Input((5, WIDTH))
    attention = layers.MultiHeadAttention(HEADS, WIDTH // HEADS)
    stream = given + attention(normed := layers.LayerNormalization()(given), normed)
    units = layers.Conv1D(UNITS, 1, activation="relu")(layers.LayerNormalization()(stream))
    output = stream + layers.Conv1D(WIDTH, 1)(layers.Dropout(0.1)(units))
    model = keras.Model(given, layers.Dense(2, "softmax")(layers.GlobalAveragePooling1D()(output)))
    attention.output_dense.kernel.assign(
        np.eye(WIDTH).reshape(HEADS, -1, WIDTH)
    )  # so that it shows the heads
    x = np.random.default_rng(0).normal(size=(4, 5, WIDTH)).astype(np.float32)
    joined, *others = map(
        np.asarray, keras.Model(given, [attention.output, units, output]).predict_on_batch(x)
    )
    assert_profiled(
        jaxcov.profile(model, x), dict(zip(PARTS, [measure_heads(joined), *others], strict=False))
    )


class FlaxEncoder(linen.Module):
    """Its first block has Flax's attention and its norms first, and its second neither."""

    @linen.compact
    def __call__(self, ids):
        def feed_forward(x, block):
            units = linen.gelu(linen.Dense(UNITS)(x))
            self.sow("parts", f"{block}.feed_forward", units)
            return linen.Dense(WIDTH)(units)

        x, mask = linen.Embed(TOKENS, WIDTH)(ids), (ids > 0)[:, None, None]
        shows_heads = lambda key, shape, dtype: jax.numpy.eye(WIDTH).reshape(shape)  # noqa: E731
        attention = linen.MultiHeadDotProductAttention(HEADS, out_kernel_init=shows_heads)
        self.sow("parts", "block1.attention", joined := attention(linen.LayerNorm()(x), mask=mask))
        x += joined
        self.sow("parts", "block1.output", x := x + feed_forward(linen.LayerNorm()(x), "block1"))
        q, k, v = (linen.Dense(WIDTH)(x).reshape(*ids.shape, HEADS, -1).swapaxes(1, 2) for _ in "qkv")
        shares = linen.softmax(jax.numpy.where(mask, q @ k.swapaxes(2, 3), -1e9))
        self.sow("parts", "block2.attention", joined := (shares @ v).swapaxes(1, 2).reshape(x.shape))
        x = linen.LayerNorm()(x + linen.Dense(WIDTH)(joined))
        self.sow("parts", "block2.output", x := linen.LayerNorm()(x + feed_forward(x, "block2")))
        return linen.Dense(2)(x[:, 0])


@pytest.mark.integration
def test_flax():
    module, x = FlaxEncoder(), sentences()
    weights = {"params": jax.jit(module.init)(jax.random.key(0), x)["params"]}
    sown = jax.jit(lambda x: module.apply(weights, x, mutable="parts"))(x)[1]["parts"]
    parts = {name: measure_heads(y) if "attention" in name else np.asarray(y) for name, (y,) in sown.items()}
    profile = jaxcov.profile(module.bind(weights), x, "bscov", padding=0)
    assert list(profile.ranges)[:6] == PARTS
    assert_profiled(profile, parts, x != 0)
    assert jaxcov.abstract(None, profile).layers == ("block1.output",)


class Pooling(nn.Module):
    """Attention, and then a residual network that never meets the tokens again."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.network = nn.Sequential(nn.Linear(WIDTH, UNITS), nn.ReLU(), nn.Linear(UNITS, WIDTH))

    def forward(self, x):
        y = self.attention(x, x, x)[0]
        return (y + self.network(y)).mean(dim=1)


def test_attention_without_a_residual_stream_is_no_block():
    assert not find_blocks(jaxcov.load_model(Pooling().eval(), np.zeros((1, 5, WIDTH), np.float32)).graph)


def test_the_table_pools_a_long_backbone():
    layers = {f"conv{n}": (1, 2) for n in range(9)} | dict(
        zip(PARTS, [(n, 10) for n in range(6)], strict=True)
    )
    table = tabulate_blocks(layers | {"head": (2, 2)})
    assert table.rows == [
        ("block 1", [(0, 10), (1, 10), (2, 10)]),
        ("block 2", [(3, 10), (4, 10), (5, 10)]),
        ("all blocks", [(3, 20), (5, 20), (7, 20)]),
    ]
    assert table.others == {"backbone": (9, 18), "all blocks": (15, 60), "head": (2, 2)}


@pytest.mark.integration
def test_the_silence_after_a_clip_never_counts():
    spec, module, processor = hub_twin("speech")
    clip = np.random.default_rng(0).uniform(-0.3, 0.3, 2500).astype(np.float32)
    given = processor(audio=clip, sampling_rate=16000, return_tensors="pt")["input_values"]
    parts = twins.hook_parts(module, ("out_proj", "output_dense"), 2, input_values=given)
    with torch.no_grad():
        parts["lm_head"] = module(given).logits.numpy()
        first = module.wav2vec2.feature_extractor.conv_layers[0](given[:, None]).mT.numpy()
    parts["wav2vec2.feature_extractor.conv_layers.0.activation"] = first
    assert_profiled(jaxcov.profile(spec, np.pad(clip, (0, 1500))[None], sample_rate=16000), parts)


class Prefixed(Encoder):
    """Has a token of its own before the input's, so that its steps are not the input's."""

    def forward(self, ids):
        ids = nn.functional.pad(ids, (1, 0), value=1)
        return super().forward(ids)


@pytest.mark.integration
def test_tokens_that_attention_hides_never_count():
    torch.manual_seed(0)
    module, x = Prefixed(norm_first=True).eval(), sentences()
    profile = jaxcov.profile(module, x)
    assert_profiled(profile, hook_encoder(module, x), np.pad(x != 0, ((0, 0), (1, 0)), constant_values=True))
