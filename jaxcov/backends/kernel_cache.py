"""Keeps compiled kernels between commands, in JAX's persistent cache."""

import contextlib
import functools
import os
import re
import warnings
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxcov.core.caches import make_cache_folder

_FOLDER, _LEAST_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '(.+?)':")


def _delete_damaged(folder: Path, kernel: str) -> bool:
    """Deletes the entries of that name that cannot be unpacked, and tells whether there were any."""
    deleted = False
    for entry in folder.glob("*-cache"):
        if entry.name.startswith(f"{kernel}-"):
            with contextlib.suppress(OSError):
                try:
                    zlib.decompress(entry.read_bytes())
                except zlib.error:  # where JAX packs with Zstandard, sound namesakes are compiled again too
                    entry.unlink()
                    deleted = True
    return deleted


def _heal_or_show(show: Callable[..., None], message: Warning | str, *details: Any) -> None:
    """Deletes a damaged cache entry that JAX warns of, and shows any other warning.

    JAX compiles such an entry again, but never overwrites it.
    """
    unreadable, folder = _UNREADABLE.match(str(message)), getattr(jax.config, _FOLDER)
    if not (unreadable and folder and _delete_damaged(Path(folder), unreadable[1])):
        show(message, *details)


def get_cache_settings() -> dict[str, Any]:
    """Returns this process's settings, for `configure_cache` in another."""
    return {name: getattr(jax.config, name) for name in (_FOLDER, _LEAST_SECONDS)}


def configure_cache(settings: Mapping[str, Any]) -> None:
    """Applies JAX's settings, and has damaged entries replaced. It is for processes that jaxcov owns."""
    for name, value in settings.items():
        jax.config.update(name, value)
    warnings.filterwarnings("always", _UNREADABLE.pattern)
    if getattr(warnings.showwarning, "func", None) is not _heal_or_show:
        warnings.showwarning = functools.partial(_heal_or_show, warnings.showwarning)


def make_cache_settings() -> dict[str, Any]:
    """Returns the settings for the user's cache folder, or none if the environment names a folder."""
    if _FOLDER.upper() in os.environ:
        return {}
    return {_FOLDER: str(make_cache_folder("kernels")), _LEAST_SECONDS: 0.02}
