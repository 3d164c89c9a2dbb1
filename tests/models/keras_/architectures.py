"""Keras models that between them use every layer that is read. They build in Keras 2 and 3 alike."""

import importlib
import os
from functools import partial

import numpy as np

keras = importlib.import_module(os.environ.get("JAXCOV_KERAS_PACKAGE", "keras"))
L = keras.layers
KERAS_3 = hasattr(keras, "ops")


def sequential():
    return keras.Sequential([
        L.Input((15, 13, 3)),
        L.Rescaling(0.5, 0.1),
        L.Conv2D(6, (3, 2), strides=2, padding="same", activation="relu"),
        L.BatchNormalization(scale=False),
        L.ZeroPadding2D(((1, 0), (2, 1))),
        L.Conv2D(4, 3, dilation_rate=2, padding="same", groups=2, use_bias=False),
        L.LeakyReLU(0.1),
        L.AveragePooling2D(3, 2, padding="same"),
        L.SpatialDropout2D(0.3),
        L.MaxPooling2D(2, padding="same"),
        L.Flatten(),
        L.Dropout(0.5),
        L.Dense(5),
        L.Softmax(),
    ])  # fmt: skip


def merges():
    x = L.Input((8, 8, 2))
    a, b = L.Conv2D(4, 3, padding="same")(x), L.ReLU(0.5, negative_slope=0.2)(L.Conv2D(4, 1)(x))
    merged = [kind()([a, b]) for kind in (L.Add, L.Subtract, L.Multiply, L.Maximum, L.Minimum, L.Average)]
    y = L.ELU(0.7)(L.Concatenate()([*merged, x]))
    y = L.Multiply()([y, L.GlobalAveragePooling2D(keepdims=True)(y)])
    y = L.Add()([L.GlobalMaxPooling2D()(y), y])
    rows = L.Reshape((8, -1))(L.Concatenate(axis=2)([a, b]))
    rows = L.Dot((2, 1))([L.Softmax(axis=1)(rows), L.Permute((2, 1))(rows)])
    cosine = L.Dot(-1, normalize=True)([L.Flatten()(a), L.Flatten()(b)])
    y = L.Concatenate()([L.GlobalMaxPooling2D()(y), L.Flatten()(rows), cosine])
    return keras.Model(x, L.Dense(1, activation="sigmoid")(y))


def one_dimensional():
    return keras.Sequential([
        L.Input((24,)),
        L.Reshape((-1, 2)),
        L.Conv1D(3, 3, padding="causal", dilation_rate=2),
        L.MaxPooling1D(2),
        L.ZeroPadding1D((1, 2)),
        L.DepthwiseConv1D(2, depth_multiplier=2),
        L.UpSampling1D(3),
        L.SeparableConv1D(3, 3, strides=2, padding="same"),
        L.Cropping1D((2, 0)),
        L.Conv1DTranspose(2, 3, strides=2),
        L.AveragePooling1D(3, 2),
        L.Dense(4),
        L.GlobalAveragePooling1D(),
        L.RepeatVector(3),
    ])  # fmt: skip


def three_dimensional():
    return keras.Sequential([
        L.Input((4, 5, 6, 2)),
        L.Conv3D(3, 2, padding="same"),
        L.MaxPooling3D(),
        L.UpSampling3D((1, 2, 2)),
        L.ZeroPadding3D(1),
        L.Cropping3D(((0, 1), (1, 0), (1, 1))),
        L.Conv3DTranspose(2, 2),
        L.AveragePooling3D(2),
        L.GlobalMaxPooling3D(),
    ])  # fmt: skip


def images():
    dilation = 1 if KERAS_3 and keras.backend.backend() == "tensorflow" else 2  # which it cannot run on a CPU
    return keras.Sequential([
        L.Input((11, 12, 3)),
        keras.Sequential([L.RandomFlip(), L.RandomRotation(0.2), L.RandomZoom(0.2), L.RandomContrast(0.3)]),
        L.RandomTranslation(0.1, 0.1),
        L.GaussianNoise(1.0),
        L.Rescaling([0.5, 1.0, 2.0], [0.0, 0.1, -1.0]),
        L.CenterCrop(8, 9),
        L.Resizing(5, 13),
        L.DepthwiseConv2D((2, 3), depth_multiplier=2, padding="same", dilation_rate=2, activation="tanh"),
        L.PReLU(shared_axes=[1, 2]),
        L.UpSampling2D((2, 3), interpolation="bilinear"),
        L.SeparableConv2D(4, 3, strides=2, depth_multiplier=2, activation="elu"),
        L.Resizing(7, 5, interpolation="nearest"),
        L.Cropping2D(((1, 2), (0, 1))),
        L.Conv2DTranspose(3, (3, 4), strides=2, padding="same"),
        L.Conv2DTranspose(2, (1, 2), strides=(2, 3)),
        L.MaxPooling2D(4),
        L.Conv2DTranspose(2, 2, dilation_rate=dilation, padding="same"),
        L.UpSampling2D(),
        L.PReLU(),
    ])  # fmt: skip


def normalisations():
    return keras.Sequential([
        L.Input((3, 4, 6)),
        L.Normalization(),
        L.LayerNormalization(),
        L.Normalization(axis=(1, 3), invert=True),
        L.GroupNormalization(2),
        L.Normalization(axis=None),
        L.LayerNormalization(axis=[2, 3], center=False),
        L.Normalization(mean=[1, 2, 3, 4, 5, 6], variance=[2] * 6),
        L.GroupNormalization(-1, scale=False),
        L.LayerNormalization(axis=1, epsilon=0.1),
        L.UnitNormalization(),
    ])  # fmt: skip


def activations():
    x = L.Input((6,))
    y = L.Dense(6)(x)
    left_out = ("deserialize", "get", "serialize", "glu", "sparsemax", "threshold")
    names = [name for name in dir(keras.activations) if name[0] != "_" and name not in left_out]
    layers = [L.Activation(name) for name in names if callable(getattr(keras.activations, name))]
    layers += [L.ReLU(2.0, 0.1, 0.5), L.ReLU(6.0), L.Dense(3, activation=L.LeakyReLU(0.3))]
    return keras.Model(x, L.Concatenate()([layer(y) for layer in layers]))


def recurrent():
    return keras.Sequential([
        L.Input((5, 3)),
        L.LSTM(4, return_sequences=True, recurrent_activation="hard_sigmoid", dropout=0.2),
        L.GRU(3, return_sequences=True, go_backwards=True),
        L.GRU(4, return_sequences=True, reset_after=False, activation="relu"),
        L.Bidirectional(L.SimpleRNN(3, return_sequences=True, use_bias=False), merge_mode="sum"),
        L.RNN(L.LSTMCell(3, activation="softsign"), return_sequences=True),
        L.Bidirectional(L.GRU(2), backward_layer=L.LSTM(3, go_backwards=True)),
    ])  # fmt: skip


def states():
    x = L.Input((4, 3))
    y, h, c = L.LSTM(3, return_sequences=True, return_state=True)(x)
    y = L.LSTM(3, return_sequences=True)(y, initial_state=[c, h])
    a, b = L.Bidirectional(L.GRU(3, return_sequences=True), merge_mode=None)(y)
    y, *last = L.Bidirectional(L.GRU(3, return_state=True), merge_mode="ave")(a, initial_state=[h, c])
    return keras.Model(x, L.Concatenate()([y, last[1], L.Flatten()(b)]))


def masked_tokens():
    x = L.Input((7,), dtype="int32")
    y = L.Dropout(0.1)(L.Embedding(9, 4, mask_zero=True)(x))
    both = L.Bidirectional(L.LSTM(2, return_sequences=True), merge_mode="mul")(y)
    ends = [
        L.GlobalAveragePooling1D()(L.LayerNormalization()(L.Dense(3)(y))),
        L.GlobalMaxPooling1D()(L.SimpleRNN(2, return_sequences=True, go_backwards=True)(y)),
        L.GRU(3)(both),
        L.GlobalAveragePooling1D()(L.TimeDistributed(L.Dense(2))(y)),
        L.GlobalAveragePooling1D()(L.Conv1D(2, 3, padding="same")(y)),
        keras.Sequential([L.Dense(3), L.Bidirectional(L.GRU(2))])(y),
    ]
    return keras.Model(x, L.Concatenate()(ends))


def masked_merges():
    x = L.Input((7, 3))
    a, plain = L.Masking()(x), L.Dense(3)(x)
    b = L.Dense(3)(L.Masking()(L.ZeroPadding1D((1, 0))(L.Cropping1D((0, 1))(x))))
    merged = [kind()(pair) for kind in (L.Add, L.Multiply, L.Concatenate) for pair in ([a, b], [b, plain])]
    merged.append(L.Concatenate(axis=1)([a, plain if KERAS_3 else b]))
    return keras.Model(x, L.Concatenate()([L.SimpleRNN(2)(each) for each in merged]))


def attention():
    x = L.Input((7,), dtype="int32")
    y = L.Embedding(9, 4, mask_zero=True)(x)
    y = L.LayerNormalization()(L.Add()([y, L.MultiHeadAttention(2, 3)(y, y, use_causal_mask=True)]))
    y = L.MultiHeadAttention(2, 2, use_bias=False)(y, y, L.Dense(3)(y))
    other = L.Embedding(9, 3, mask_zero=True)(x)
    other = L.MultiHeadAttention(1, 2, 5, dropout=0.1, output_shape=(4,))(query=other, value=other)
    grid = L.Reshape((7, 2, 2))(y)
    grid = L.MultiHeadAttention(2, 2)(grid, grid)
    ends = [L.GlobalAveragePooling1D()(y), L.Flatten()(other), L.Flatten()(grid)]
    return keras.Model(x, L.Concatenate()(ends))


def time_distributed():
    frames = keras.Sequential([L.Input((4, 4, 3)), L.Conv2D(2, 2), L.BatchNormalization(), L.MaxPooling2D()])
    return keras.Sequential([
        L.Input((3, 6, 6, 2)),
        L.TimeDistributed(L.Conv2D(3, 3, strides=2, padding="same")),
        L.TimeDistributed(L.ZeroPadding2D(((1, 0), (0, 1)))),
        L.TimeDistributed(frames),
        L.TimeDistributed(L.TimeDistributed(L.GRU(3))),
        L.TimeDistributed(L.Flatten()),
        L.TimeDistributed(L.Dense(2, activation="softmax")),
    ])  # fmt: skip


def nested():
    x = L.Input((4,))
    middle = L.BatchNormalization()(L.Dense(4, trainable=False)(x))
    deep = keras.Sequential([L.Input((4,)), L.Dense(4), L.Normalization(), L.Dense(4, activation="tanh")])
    base = keras.Model(x, deep(L.Dense(4)(middle)))
    left, right = L.Input((4,)), L.Input((4,))
    pair = keras.Model([left, right], [L.Dense(4)(L.Subtract()([left, right])), L.Dense(2)(right)])
    shared, x = L.Dense(4, activation="tanh"), L.Input((4,))
    y = base(shared(base(shared(x), training=False)))
    return keras.Model(x, pair([y, shared(y)])[0])


def operations():
    x = L.Input((4, 6))
    y = L.Dense(6)(x)
    y = 2 - (y + x) * np.float32([1, 2, 3, 4, 5, 6]) / 7 + 1 / (y**2 + 1) - 0.5
    if KERAS_3:
        k = keras.ops
        mean, top, join, clip, nn = k.mean, k.max, k.concatenate, k.clip, k
    else:
        k = importlib.import_module("tensorflow")
        mean, top, join, clip, nn = k.reduce_mean, k.reduce_max, k.concat, k.clip_by_value, k.nn
    y = join([nn.gelu(y[:, 1:, ::-2]), k.sqrt(k.abs(y[..., :3]) + 1), -nn.relu(y)[:, :1, 3:]], axis=1)
    y = k.maximum(y - mean(y, axis=1, keepdims=True), -0.5)
    y = k.transpose(nn.softmax(k.reshape(y, (-1, 6, 4)), axis=1), (0, 2, 1))
    y = k.stack([top(y, axis=-1), y[:, :, -1], k.squeeze(k.expand_dims(y[..., 0], 1), axis=1)], axis=-1)
    return keras.Model(x, clip(k.exp(k.cast(y, "float32"))[:, None], 1.05, 1.3))


def channels_first():
    first = {"data_format": "channels_first"}
    x = L.Input((2, 7, 6))
    y = L.ReLU()(L.BatchNormalization(axis=1)(L.Conv2D(3, 3, padding="same", **first)(x)))
    y = L.Concatenate(axis=1)([x, L.Add()([y, L.DepthwiseConv2D(3, padding="same", **first)(y)])])
    y = L.MaxPooling2D(**first)(L.ZeroPadding2D((1, 0), **first)(y))
    ends = [L.Flatten(data_format="channels_last"), L.Flatten(**first), L.GlobalAveragePooling2D(**first)]
    return keras.Model(x, L.Concatenate()([end(y) for end in ends]))


def generated(seed):
    """A random chain with skips, over images for an even seed and over sequences for an odd one."""
    rng, rank = np.random.default_rng(seed), 2 - seed % 2

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def kind(name):
        return getattr(L, name.format(f"{rank}D"))

    def window():
        spread = {pick("strides", "dilation_rate"): pick(1, 2)}
        activation = pick(None, "relu", "tanh", "hard_sigmoid", "swish")
        return {"kernel_size": pick(1, 2, 3), "padding": "same", "activation": activation, **spread}

    def memory():
        cell = pick(L.LSTM, L.GRU, partial(L.GRU, reset_after=False), L.SimpleRNN)
        layer = cell(3, return_sequences=True, go_backwards=(backwards := pick(False, True)))
        return layer if backwards else L.Bidirectional(layer, merge_mode=pick("concat", "ave"))

    blocks = [
        lambda y: kind("Conv{}")(pick(2, 4), use_bias=pick(True, False), **window())(y),
        lambda y: kind("DepthwiseConv{}")(depth_multiplier=pick(1, 2), **window())(y),
        lambda y: kind("SeparableConv{}")(3, **window())(y),
        lambda y: kind("Conv{}Transpose")(2, pick(1, 2, 3, 4), pick(1, 2), pick("same", "valid"))(y),
        lambda y: kind(pick("MaxPooling{}", "AveragePooling{}"))(pick(2, 3), pick(1, 2), "same")(y),
        lambda y: pick(L.BatchNormalization, L.LayerNormalization, L.PReLU, kind("ZeroPadding{}"))()(y),
        lambda y: pick(L.Add, L.Multiply, L.Concatenate)()([y, L.Dense(y.shape[-1], "tanh")(y)]),
        *[lambda y: memory()(y), lambda y: L.MultiHeadAttention(2, 2)(y, y)] * (rank == 1),
    ]
    x = y = L.Input((*[pick(7, 8, 9) for _ in range(rank)], 3))
    for _ in range(6):
        y = pick(*blocks)(y)
    return keras.Model(x, L.Dense(3)(pick(L.Flatten, kind("GlobalAveragePooling{}"))()(y)))


def randomised(model):
    """Scaled so that a signal neither dies nor explodes in a deep network."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        values, name = rng.normal(size=weight.shape), weight.name
        if "variance" in name or "gamma" in name:
            values = 1 + values.clip(-2, 2) / 10
        elif "kernel" in name:
            values /= np.sqrt(np.prod(weight.shape[:-1]) / (weight.shape[-2] if "depthwise" in name else 1))
        else:
            values /= 3
        weight.assign(np.asarray(values).astype(getattr(weight.dtype, "name", weight.dtype)))
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
    return model


_WRITTEN = (
    sequential, merges, one_dimensional, three_dimensional, images, normalisations, activations, recurrent,
    states, masked_tokens, masked_merges, attention, time_distributed, nested, operations, channels_first,
)  # fmt: skip
SMALL = {build.__name__: build for build in _WRITTEN} | {
    f"generated{n}": partial(generated, n) for n in range(2)
}
FURTHER = {f"generated{n}": partial(generated, n) for n in range(2, 24)}
