"""Layers that join several inputs, and what becomes of their masks."""

from functools import partial

from jaxcov.core.errors import InputError
from jaxcov.graph import ops
from jaxcov.importers.keras.call import AddNodes, Converter, KerasCall, KerasTensor
from jaxcov.importers.keras.settings import LayerConfig

# From this version a merged step is real if it is so in any input. Before, it had to be so in all.
_ANY_INPUT = (3, 4)


def _align_layouts(call: KerasCall) -> list[KerasTensor]:
    """Returns the call's inputs, all in the same layout."""
    moved = any(x.moved for x in call.inputs) and len({len(call.shape(x)) for x in call.inputs}) == 1
    return [call.lay_out(x, moved=moved) for x in call.inputs]


def _masks(call: KerasCall, s: LayerConfig) -> dict[str, KerasTensor]:
    """Returns the masks of the call's inputs. Before `_ANY_INPUT`, Keras 3 loses those of a list."""
    return {x.mask.node: x.mask for x in call.inputs if x.mask and not (3,) <= s.version < _ANY_INPUT}


def _merge_masks(call: KerasCall, s: LayerConfig) -> KerasTensor | None:
    masks = _masks(call, s)
    if s.version >= _ANY_INPUT and not all(x.mask for x in call.inputs):
        return None
    if len(masks) < 2:
        return next(iter(masks.values()), None)
    return call.add(
        ops.Merge("maximum" if s.version >= _ANY_INPUT else "minimum"), *masks.values(), inner="mask"
    )


def _merge(how: str, s: LayerConfig) -> AddNodes:
    def apply(call: KerasCall) -> KerasTensor:
        inputs, mask = _align_layouts(call), _merge_masks(call, s)
        if s.version >= _ANY_INPUT and how in ("maximum", "minimum") and any(x.mask for x in inputs):
            raise InputError("a mask on its input is not supported")
        skips_padding = s.version >= _ANY_INPUT and how == "multiply"
        rank = max(len(call.shape(x)) for x in inputs)
        for index, x in enumerate(inputs):
            if skips_padding and x.mask:
                x = call.add(ops.FillPadding(1.0), x, x.mask, inner="real")
            if missing := rank - len(call.shape(x)):
                x = call.add(ops.Reshape((1,) * missing + call.shape(x)), x, inner="axes")
            inputs[index] = x
        if skips_padding and mask:
            inputs[0] = call.add(ops.FillPadding(), inputs[0], mask, inner="real")
        return call.add(ops.Merge(how), *inputs, mask=mask)

    return apply


def _concatenate(s: LayerConfig) -> AddNodes:
    stated = s.pop("axis")

    def apply(call: KerasCall) -> KerasTensor:
        inputs = _align_layouts(call)
        axis, last = call.axis(inputs[0], stated), len(call.shape(inputs[0]))
        if axis == last or not _masks(call, s):
            mask = _merge_masks(call, s)
        else:
            masks = [x.mask or call.add(ops.Mask(float("inf"), True), x, inner="mask") for x in inputs]
            mask = call.add(ops.Concatenate(axis), *masks, inner="mask")
        axis = axis - 1 or last if inputs[0].moved else axis
        return call.add(ops.Concatenate(-1 if axis == last else axis), *inputs, mask=mask)

    return apply


def _dot(s: LayerConfig) -> AddNodes:
    stated, normalize = s.per_axis("axes", 2), s.pop("normalize", False)

    def apply(call: KerasCall) -> KerasTensor:
        inputs = list(map(call.lay_out, call.inputs))
        first, second = map(call.axis, inputs, stated)
        if normalize:
            pairs = zip(inputs, (first, second), strict=True)
            inputs = [call.add(ops.UnitLength((axis,)), x, inner="unit") for x, axis in pairs]
        return call.add(ops.BatchDot((first, second)), *inputs)

    return apply


def _scaled_residual(s: LayerConfig) -> AddNodes:
    """Converts the one custom layer of `keras.applications.InceptionResNetV2`."""
    scale = ops.Rescale(float(s.pop("scale")))

    def apply(call: KerasCall) -> KerasTensor:
        trunk, branch = _align_layouts(call)
        return call.add(ops.Merge("add"), trunk, call.add(scale, branch, inner="scaled"))

    return apply


CONVERTERS: dict[str, Converter] = {
    "Concatenate": _concatenate,
    "CustomScaleLayer": _scaled_residual,
    "Dot": _dot,
    **{
        kind: partial(_merge, kind.lower())
        for kind in ("Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract")
    },
}
