"""Forward passes in NumPy and float64 that share no code with jaxcov."""

import h5py
import numpy as np
import safetensors.numpy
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
