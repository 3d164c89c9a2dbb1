"""Layers that make masks, and attention."""

from typing import Any

from jaxcov.core.errors import InputError
from jaxcov.graph import ops
from jaxcov.importers.keras.call import AddNodes, Converter, KerasCall, KerasTensor
from jaxcov.importers.keras.settings import LayerConfig

# The versions from which attention heeds masks, takes them off its inputs, and with dropout gives a query
# that may see nothing zeros in place of the mean of all values.
_HEEDS_MASKS, _ERASES_MASKS, _BLIND_IS_ZERO = (2, 10), (3, 8), (3, 10)


def _embedding(s: LayerConfig) -> AddNodes:
    op, masks = ops.Embedding(s.pop("input_dim"), s.pop("output_dim")), s.pop("mask_zero", False)
    s.expect("dtype", "float32", "float64", "int32", None)  # Keras 2.0 states that of the input

    def apply(call: KerasCall) -> KerasTensor:
        x = call.input()
        return call.add(op, x, mask=call.add(ops.Mask(), x, inner="mask") if masks else None)

    return apply


def _masking(s: LayerConfig) -> AddNodes:
    op = ops.Mask(float(s.pop("mask_value")), features=True)

    def apply(call: KerasCall) -> KerasTensor:
        mask = call.add(op, x := call.input(), inner="mask")
        return call.add(ops.FillPadding(), x, mask, mask=mask)

    return apply


def _attention(s: LayerConfig) -> AddNodes:
    heads, key_size, bias = s.pop("num_heads"), s.pop("key_dim"), s.pop("use_bias")
    value_size, features = s.pop("value_dim", None) or key_size, s.per_axis("output_shape", 1, ())
    axes = s.per_axis("attention_axes", 1, ())
    blind_is_zero = s.version >= _BLIND_IS_ZERO and s.get("dropout", 0) > 0
    if len(features) > 1:
        raise InputError(f"output_shape={list(features)} is not supported, only one axis")

    def apply(call: KerasCall) -> KerasTensor:
        given: dict[str, Any] = dict(zip(("query", "value", "key"), call.inputs, strict=False))
        given = {"key": None} | call.options | given
        given["key"] = given["key"] or given["value"]
        inputs = {role: call.lay_out(given[role]) for role in ("query", "value", "key")}
        shape = call.shape(inputs["query"])
        if axes and [call.axis(inputs["query"], axis) for axis in axes] != list(range(1, len(shape))):
            raise InputError(f"attention_axes={list(axes)} is not supported, only all axes but the last")
        masks = {role: given.get(f"{role}_mask") or x.mask for role, x in inputs.items()}
        masks = masks if s.version >= _HEEDS_MASKS else {}
        rules = [
            call.add(ops.Reshape((-1, 1) if role == "query" else (1, -1)), mask, inner="mask")
            for role, mask in masks.items()
            if mask
        ]
        if (pairs := given.get("attention_mask")) is not None:
            rules.append(pairs if isinstance(pairs, KerasTensor) else call.constant(pairs, inputs["query"]))
        causal = bool(given.get("use_causal_mask"))
        if (rules or causal) and {len(call.shape(x)) for x in (inputs["query"], *rules)} != {2}:
            raise InputError("masks are supported over one axis only, and alike for all heads")
        if s.version >= _ERASES_MASKS:
            for role in inputs:
                given[role].mask = None
        width = features[0] if features else shape[-1]
        op = ops.MultiHeadAttention(heads, key_size, value_size, width, bias, causal, blind_is_zero)
        return call.add(op, *inputs.values(), *rules, mask=masks.get("query"))

    return apply


CONVERTERS: dict[str, Converter] = {
    "Embedding": _embedding,
    "Masking": _masking,
    "MultiHeadAttention": _attention,
}
