"""A layer's configuration, from which converters pop what they understand, so that the rest is refused."""

import re
from typing import Any

from jaxcov.core.errors import InputError
from jaxcov.graph.ops import Shape
from jaxcov.importers.keras.architecture import Version, is_custom
from jaxcov.importers.keras.layers.activations import OWN_CODE, name_rectifier, resolve_activation

# Settings with no bearing on what a trained layer computes.
_IRRELEVANT = re.compile(
    r".*_(initializer|regularizer|constraint)|name|trainable|autocast|(batch_)?input_shape|input_(dim|length)"
    r"|(renorm_)?momentum|synchronized|fused|seed|noise_shape|rank|(recurrent_)?dropout|implementation|unroll"
    r"|unit_forget_bias|use_cudnn|(query|key|value)_shape|softmax_robust_masking|flash_attention"
)
ACTIVATION_LAYERS = ("ELU", "LeakyReLU", "ReLU", "ThresholdedReLU")


class LayerConfig(dict[str, Any]):
    def __init__(self, config: dict[str, Any], version: Version) -> None:
        super().__init__(config)
        self.version = version
        if isinstance(policy := self.get("dtype"), dict):
            self["dtype"] = policy["config"].get("name", policy["class_name"])

    def expect(self, key: str, *allowed: Any) -> Any:
        """Pops a setting, and refuses it unless it is `allowed`. The first allowed value is the default."""
        value = self.pop(key, allowed[0])
        if value not in allowed:
            raise InputError(f"{key}={value!r} is not supported")
        return value

    def per_axis(self, key: str, rank: int, default: Any = 1) -> Shape:
        """Pops a number for each of `rank` axes, from one number or a list. None means the default."""
        value = default if (stated := self.pop(key, None)) is None else stated
        return (value,) * rank if isinstance(value, int) else tuple(value)

    def axes(self) -> Shape:
        """Pops the setting `axis`. None is refused, since it stands for all axes, the batch included."""
        if self.get("axis", -1) is None:
            raise InputError("axis=None would mix the inputs of a batch")
        return self.per_axis("axis", 1, -1)

    def channels_first(self) -> bool:
        return self.expect("data_format", "channels_last", "channels_first", None) == "channels_first"

    def activation(self, key: str = "activation", default: str = "linear") -> str:
        value = self.pop(key, default) or "linear"
        if not isinstance(value, dict) or value["class_name"] not in ACTIVATION_LAYERS:
            return resolve_activation(key, value, self.version)
        if is_custom(value):
            raise InputError(f"{key}={value['class_name']!r} is not Keras's, and a class {OWN_CODE}")
        inside = LayerConfig(value["config"], self.version)
        name = inside.as_activation(value["class_name"])
        inside.refuse_rest()
        return name

    def as_activation(self, kind: str) -> str:
        """Returns the spec of the activation that a layer of `ACTIVATION_LAYERS` computes."""
        if kind == "ELU":
            return f"elu:{float(self.pop('alpha', 1))}"  # Keras 3.3 to 3.10 leave out a default
        if kind == "ThresholdedReLU":
            return name_rectifier(0, None, self.pop("theta"))
        if kind == "LeakyReLU":
            return name_rectifier(self.pop("alpha" if "alpha" in self else "negative_slope"), None, 0)
        return name_rectifier(self.pop("negative_slope", 0), self.pop("max_value"), self.pop("threshold", 0))

    def refuse_rest(self) -> None:
        self.expect("dtype", "float32", "float64", None)
        if rest := [
            f"{key}={value!r}" for key, value in self.items() if value and not _IRRELEVANT.fullmatch(key)
        ]:
            raise InputError(f"{', '.join(rest)} is not supported")
