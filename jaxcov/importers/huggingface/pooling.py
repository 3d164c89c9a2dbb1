"""How a sentence-transformers model makes one embedding of its tokens' states."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from jaxcov.core.errors import InputError
from jaxcov.importers.huggingface.files import read_json

# The modes in the order in which they are joined, each with its switch in older files.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


def _pool(mode: str, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mode == "cls":
        return states[:, 0]
    if mode == "max":
        return (states - 1e9 * (1 - mask)).amax(1)
    if mode in ("weightedmean", "lasttoken"):
        places = mask * mask.cumsum(1)
        mask = places if mode == "weightedmean" else (places == mask.sum(1, keepdim=True)).float()
    total = mask.sum(1).clamp(min=1e-9)
    return (states * mask).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Pooling(NamedTuple):
    modes: tuple[str, ...]
    normalises: bool
    longest: int | None  # the most tokens that it reads

    def __call__(self, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        pooled = torch.cat([_pool(mode, states, mask[..., None].float()) for mode in self.modes], 1)
        return torch.nn.functional.normalize(pooled, dim=1) if self.normalises else pooled


def make_pooling(kinds: Sequence[str], pooling: Mapping[str, Any], settings: Mapping[str, Any]) -> Pooling:
    """Takes the class names of a model's modules, the settings of the second, and those of the model."""
    if list(kinds) not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise InputError(
            f"its modules are {', '.join(kinds)}, but only Transformer, Pooling and Normalize are supported"
        )
    if odd := [
        name for name in ("default_prompt_name", "do_lower_case", "truncate_dim") if settings.get(name)
    ]:
        raise InputError(f"its setting {odd[0]} is not supported")
    modes = pooling.get("pooling_mode") or [
        m for m, old in _MODES.items() if pooling.get(f"pooling_mode_{old}")
    ]
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    if not modes or not _MODES.keys() >= set(modes):
        raise InputError(f"its pooling must be among {', '.join(_MODES)}, got {', '.join(modes) or 'none'}")
    return Pooling(modes, "Normalize" in kinds, settings.get("max_seq_length"))


def read_pooling(folder: Path) -> Pooling | None:
    """Returns the pooling that sentence-transformers has recorded in a folder, if it has."""
    if not (listing := folder / "modules.json").exists():
        return None
    modules = read_json(listing)
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds == ["Transformer"]:  # a cross-encoder, whose head is its own
        return None
    files = [*folder.glob("sentence_*config.json"), *folder.glob("config_sentence_transformers.json")]
    settings = {name: value for file in files for name, value in read_json(file).items()}
    pooling = read_json(folder / modules[1]["path"] / "config.json") if kinds[1:2] == ["Pooling"] else {}
    try:
        return make_pooling(kinds, pooling, settings)
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
