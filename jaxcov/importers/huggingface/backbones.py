"""Loads a ResNet backbone that was saved for timm into the equal one of transformers, if timm is missing."""

import importlib.util
from typing import Any

import transformers

_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3], "resnet152": [3, 8, 36, 3]}
_PARTS = {"conv": "convolution", "bn": "normalization"}


def _list_renamings() -> dict[str, str]:
    renamings = {}
    for place, (old, new) in enumerate(_PARTS.items()):
        renamings[rf"\.model\.{old}1\."] = f".model.embedder.embedder.{new}."
        for stage in range(4):
            before, after = (
                rf"\.model\.layer{stage + 1}\.(\d+)\.",
                rf".model.encoder.stages.{stage}.layers.\1.",
            )
            renamings[rf"{before}downsample\.{place}\."] = f"{after}shortcut.{new}."
            renamings |= {rf"{before}{old}{n + 1}\.": f"{after}layer.{n}.{new}." for n in range(3)}
    return renamings


def avoid_timm(config: Any) -> dict[str, str] | None:
    """Changes the configuration's backbone if it must and can, and then returns the weights' new names."""
    backbone = getattr(config, "backbone_config", None)
    if importlib.util.find_spec("timm") or getattr(backbone, "model_type", None) != "timm_backbone":
        return None
    assert backbone is not None
    if backbone.backbone not in _DEPTHS or backbone.output_stride not in (None, 32):
        return None
    config.backbone_config = transformers.ResNetConfig(
        depths=_DEPTHS[backbone.backbone], out_indices=list(backbone.out_indices)
    )
    return _list_renamings()
