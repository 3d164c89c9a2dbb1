"""Tells which function a Keras file means by an activation, since one name may stand for several."""

from typing import Any

from jaxcov.core.errors import InputError
from jaxcov.graph.activations import ACTIVATIONS
from jaxcov.importers.keras.architecture import Version

OWN_CODE = "of the user's own is code, which a file does not hold"

# These are ours. In a Keras file the same name would be a function of the user's own.
_NOT_IN_KERAS = {"affine", "angle", "clip", "gelu_tanh", "rectify", "scaled_tanh", "thresholded_relu"}
_SYNONYMS = {"softmax_v2": "softmax", "log_softmax_v2": "log_softmax", "exp": "exponential"}
# From which version Keras 2, or the TensorFlow under it, has each. Before, the name was the user's.
_IN_KERAS_2: dict[str, Version] = {"gelu": (2, 4), "leaky_relu": (2, 4), "mish": (2, 12)} | dict.fromkeys(
    (
        "elu", "exponential", "hard_sigmoid", "linear", "log_softmax", "relu", "relu6", "selu", "sigmoid",
        "silu", "softmax", "softplus", "softsign", "swish", "tanh",
    ),
    (2,),
)  # fmt: skip
# The modules whose functions are known, each with those whose defaults are not as in `keras.activations`.
_LIBRARIES: dict[str, dict[str, str | None]] = {
    "keras.activations": {},
    "keras.src.activations": {},
    "keras.ops": {"gelu": "gelu_tanh"},
    "keras.src.ops": {"gelu": "gelu_tanh"},
    "jax": {"gelu": "gelu_tanh", "leaky_relu": "leaky_relu:0.01"},
    "tensorflow": {},
    "torch": {"leaky_relu": "leaky_relu:0.01", "softmax": None, "log_softmax": None},
}


def _find_library(module: str | None, name: str) -> dict[str, str | None] | None:
    if module == "builtins":  # older versions record this for every function that they do not know
        return {} if name.endswith("_v2") else None
    return next((known for path, known in _LIBRARIES.items() if f"{module}.".startswith(f"{path}.")), None)


def resolve_activation(key: str, value: str | dict[str, Any], version: Version) -> str:
    """Returns our name for the activation in setting `key`, which is a name or a serialised function."""
    if isinstance(value, dict) and value["class_name"] != "function":
        raise InputError(f"{key}={value['class_name']!r} is not supported")
    stated = value["config"] if isinstance(value, dict) else value
    name = _SYNONYMS.get(stated, stated)
    if name not in ACTIVATIONS or name in _NOT_IN_KERAS:
        raise InputError(f"{key}={stated!r} is not supported")
    library = _find_library(value.get("module"), stated) if isinstance(value, dict) else {}
    is_foreign_name = stated == "exp" and not isinstance(value, dict)
    if library is None or is_foreign_name or version < _IN_KERAS_2.get(name, (3,)):
        raise InputError(f"{key}={stated!r} is not Keras's, and a function {OWN_CODE}")
    if (resolved := library.get(name, name)) is None:
        raise InputError(f"{key}={stated!r} is not supported")
    return "hard_sigmoid:0.2,0.5" if resolved == "hard_sigmoid" and version < (3,) else resolved


def name_rectifier(slope: float, ceiling: float | None, level: float) -> str:
    """Returns our name for Keras's ReLU with a `negative_slope`, a `max_value` and a `threshold`."""
    if level < 0 and ceiling is not None:
        raise InputError("a negative threshold together with a max_value is not supported")
    if not (slope or level) and ceiling is None:
        return "relu"
    return f"rectify:{float(slope)},{float('inf' if ceiling is None else ceiling)},{float(level)}"
