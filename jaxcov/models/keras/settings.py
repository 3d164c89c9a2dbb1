"""A layer's configuration, from which each setting that is understood is taken out."""

import math
import re
from typing import Any

from jaxcov.errors import InputError
from jaxcov.models.activations import ACTIVATIONS
from jaxcov.models.ops import Shape

Version = tuple[int, ...]  # major and minor

# Settings with no bearing on what a trained layer computes.
_IRRELEVANT = re.compile(
    r".*_(initializer|regularizer|constraint)|name|trainable|autocast|(batch_)?input_shape|input_(dim|length)"
    r"|(renorm_)?momentum|synchronized|fused|seed|noise_shape|rank|(recurrent_)?dropout|implementation|unroll"
    r"|unit_forget_bias|use_cudnn|(query|key|value)_shape|softmax_robust_masking|flash_attention"
)
# These are ours. In a Keras file the same name would be a function of the user's own.
_NOT_IN_KERAS = {"affine", "angle", "clip", "gelu_tanh", "rectify", "scaled_tanh", "thresholded_relu"}
ACTIVATION_LAYERS = ("ELU", "LeakyReLU", "ReLU", "ThresholdedReLU")


class Settings(dict[str, Any]):
    def __init__(self, config: dict[str, Any], version: Version) -> None:
        super().__init__(config)
        self.version = version
        if isinstance(policy := self.get("dtype"), dict):
            self["dtype"] = policy["config"].get("name", policy["class_name"])

    def expect(self, key: str, *allowed: Any) -> Any:
        """The first value that is allowed is the default."""
        value = self.pop(key, allowed[0])
        if value not in allowed:
            raise InputError(f"{key}={value!r} is not supported")
        return value

    def per_axis(self, key: str, rank: int, default: Any = 1) -> Shape:
        value = self.pop(key, None) or default
        return (value,) * rank if isinstance(value, int) else tuple(value)

    def channels_first(self) -> bool:
        return self.expect("data_format", "channels_last", "channels_first", None) == "channels_first"

    def activation(self, key: str = "activation", default: str = "linear") -> str:
        value = self.pop(key, default) or "linear"
        if isinstance(value, dict) and value["class_name"] in ACTIVATION_LAYERS:
            return Settings(value["config"], self.version).as_activation(value["class_name"])
        if isinstance(value, dict):
            value = value["config"] if value["class_name"] == "function" else value["class_name"]
        name = "softmax" if value == "softmax_v2" else value
        if name not in ACTIVATIONS or name in _NOT_IN_KERAS:
            raise InputError(f"{key}={value!r} is not supported")
        return "hard_sigmoid:0.2,0.5" if name == "hard_sigmoid" and self.version < (3,) else name

    def as_activation(self, kind: str) -> str:
        """What a layer of one of `ACTIVATION_LAYERS` computes."""
        if kind == "ELU":
            return f"elu:{float(self.pop('alpha'))}"
        slope = float(self.pop("alpha" if "alpha" in self else "negative_slope", 0))
        level = float(self.pop("theta" if "theta" in self else "threshold", 0))
        ceiling = math.inf if (top := self.pop("max_value", None)) is None else float(top)
        return f"rectify:{slope},{ceiling},{level}" if slope or level or top is not None else "relu"

    def refuse_rest(self) -> None:
        self.expect("dtype", "float32", "float64", None)
        if rest := [
            f"{key}={value!r}" for key, value in self.items() if value and not _IRRELEVANT.fullmatch(key)
        ]:
            raise InputError(f"{', '.join(rest)} is not supported")
