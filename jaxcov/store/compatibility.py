"""Gives a run of jaxcov 0.1.0 the settings that keep its meaning, since the defaults have changed."""

import os
from typing import Any

from jaxcov.binding.layers import BY_LAYERS
from jaxcov.binding.speech import PADDED
from jaxcov.core.files import as_path, reading
from jaxcov.data.readers.arrays import open_npz
from jaxcov.data.readers.folders import walk
from jaxcov.data.readers.sound import is_sound
from jaxcov.data.settings import BY_NUMBER
from jaxcov.importers.outputs import FIRST

_ANSWERS = {
    "class_order": BY_NUMBER,
    "comments": True,
    "footer": 0,
    "renamed_columns": True,
    "bit_depth": 16,
    "file_types": "png,jpg,jpeg,jpe,jfif,bmp,gif,tif,tiff,webp,pbm,pgm,pnm,ppm,heic,heif,avif,wav,wave,flac",
    "allow_truncated": True,
    "domain_version": 1,
    "output": FIRST,
}
_SCORES = ("accuracy", "rmse", "wer", "perplexity")


def _read_no_labels(summary: dict[str, Any], source: Any) -> bool:
    """Returns whether the run found no labels in an archive or a folder, where more are now looked for."""
    settings = summary["settings"]
    if not isinstance(source, str | os.PathLike) or {"y_key", "label_file", "label_column"} & settings.keys():
        return False
    if (path := as_path(source)).is_dir():
        scored = any(name in model for model in summary["models"] for name in _SCORES)
        is_media = "resize" in settings or any(walk(path, is_sound))
        return is_media and not scored and summary["method"] != "detect"
    if path.suffix.lower() != ".npz" or not path.is_file():
        return False
    with reading(path, "an .npz archive"), open_npz(path) as archive:
        key = f"y_{settings['split']}".lower() if "split" in settings else "y"
        return key not in map(str.lower, archive)


def is_first_release(summary: dict[str, Any]) -> bool:
    return "labels" not in summary["data"]


def keep_defaults(summary: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Adds the run's --neurons and --clips. One that records none counted every layer, and padded sounds."""
    former = {"neurons": BY_LAYERS, "clips": PADDED}
    own = {name: settings.get(name) or summary["settings"].get(name, old) for name, old in former.items()}
    return settings | own


def migrate_settings(summary: dict[str, Any], settings: dict[str, Any], source: Any) -> dict[str, Any]:
    """Returns the settings of such a run on the data `source`, with the answers that it took for granted."""
    settings = _ANSWERS | ({"ignore_labels": True} if _read_no_labels(summary, source) else {}) | settings
    if settings.get("changes") == "all" and "token" in summary.get("families", {}):
        settings["changes"] = "gradient,natural"
    return settings
