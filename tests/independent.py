"""Forward passes in NumPy and float64 that share no code with jaxcov."""

import itertools

import h5py
import numpy as np
import safetensors.numpy
import scipy.signal
from numpy.lib.stride_tricks import sliding_window_view


def read_layers(path):
    """(name, kernel, bias) for each layer with weights, in the order in which the zoo's chains run."""
    if str(path).endswith(".h5"):
        with h5py.File(path) as file:
            names = [name.decode() for name in file.attrs["layer_names"] if len(file[name])]
            return [(n, file[n][n]["kernel:0"][()], file[n][n]["bias:0"][()]) for n in names]
    tensors = safetensors.numpy.load_file(path)
    names = {key.split("/")[0] for key in tensors if "/" in key}
    names = sorted(names, key=lambda name: (name.startswith("before"), name))
    return [(name, tensors[f"{name}/kernel"], tensors[f"{name}/bias"]) for name in names]


def conv(x, kernel, stride=1, pad=0):
    x = np.pad(x, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    windows = sliding_window_view(x, kernel.shape[:2], axis=(1, 2))[:, ::stride, ::stride]
    return np.einsum("bhwcij,ijco->bhwo", windows, kernel, optimize=True)


def pool(x):
    b, h, w, c = x.shape
    return x[:, : h // 2 * 2, : w // 2 * 2].reshape(b, h // 2, 2, w // 2, 2, c).max(axis=(2, 4))


def forward(path, x, pad=2, pooled=True, strided=False):
    """The last dense layer's output. The defaults are those of DeepXplore's LeNets."""
    x, layers = np.asarray(x, float), read_layers(path)
    for name, kernel, bias in layers:
        if kernel.ndim == 4:
            x = conv(x, kernel, 2 if strided and len(kernel) == 5 else 1, pad) + bias
            x = pool(x) if pooled else x
        else:
            x = x.reshape(len(x), -1) @ kernel + bias
        x = x if name == layers[-1][0] else np.maximum(x, 0)
    return x


def votes(paths, x):
    return np.stack([forward(path, x).argmax(axis=1) for path in paths], axis=1)


def steering(path, x):
    plain = {"pooled": False, "strided": True} if "dropout" not in path.name else {}
    return 2 * np.arctan(forward(path, x, pad=0, **plain)[:, 0])


def _sigmoid(a):
    return (1 + np.tanh(a / 2)) / 2


def _lstm(tensors, layer, steps):
    """h after each step of one sequence."""
    kernel, back, bias = (tensors[f"{layer}/{name}"] for name in ("kernel", "recurrent_kernel", "bias"))
    h, c, states = np.zeros(len(back)), 0, []
    for step in steps:
        i, f, g, o = np.split(step @ kernel + h @ back + bias, 4)
        c = _sigmoid(f) * c + _sigmoid(i) * np.tanh(g)
        states.append(h := _sigmoid(o) * np.tanh(c))
    return np.array(states)


def _dense(tensors, layer, x):
    return x @ tensors[f"{layer}/kernel"] + tensors[f"{layer}/bias"]


def lstm_votes(path, x):
    """The classes that the zoo's `lstm` gives to steps of features, or to tokens of which 0 pads."""
    tensors = safetensors.numpy.load_file(path)
    table = tensors.get("embedding/embeddings")
    sequences = x if table is None else [table[row[row > 0]] for row in x]
    last = np.array([_lstm(tensors, "lstm_1", np.float64(steps))[-1] for steps in sequences])
    return _dense(tensors, "before_softmax", last).argmax(axis=1)


def log_mel(x, rate):
    """32 bands for each hop of 16 ms, two hops to a step."""
    hop = round(rate * 0.016)
    steps, window = -(-len(x) // (2 * hop)), scipy.signal.get_window("hann", 2 * hop)
    frames = sliding_window_view(np.pad(x, (0, 3 * hop)), 2 * hop)[::hop][: 2 * steps]
    power = np.abs(np.fft.rfft(frames * window)) ** 2 / (window**2).sum()
    mels, top = (
        2595 * np.log10(1 + f / 700) for f in (np.fft.rfftfreq(2 * hop, 1 / rate), min(rate / 2, 8000))
    )
    edges = np.linspace(0, top, 34)
    bands = np.array([np.interp(mels, edges[k : k + 3], [0, 1, 0]) for k in range(32)])
    return (np.log1p(power @ bands.T / bands.sum(axis=1) * 4096**2) / 4).reshape(steps, 64)


def transcribe(path, sound, rate):
    """The tokens that the zoo's `ctc` hears in one 16-bit sound. Token 0 is the blank."""
    tensors = safetensors.numpy.load_file(path)
    steps = np.maximum(_dense(tensors, "projection", log_mel(np.trim_zeros(sound, "b") / 32768, rate)), 0)
    both = _lstm(tensors, "lstm_1:forward", steps), _lstm(tensors, "lstm_1:backward", steps[::-1])[::-1]
    best = _dense(tensors, "logits", np.hstack(both)).argmax(axis=1)
    return tuple(token for token, _ in itertools.groupby(best.tolist()) if token)
