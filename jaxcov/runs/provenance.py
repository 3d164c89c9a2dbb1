"""What a run was made from, recorded so that it can be repeated and replayed from any folder."""

import dataclasses
import math
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxcov
from jaxcov.devices.compiling import backend
from jaxcov.devices.lanes import workers
from jaxcov.errors import InputError
from jaxcov.files import sha256
from jaxcov.models.store import save_model
from jaxcov.runs.folder import write_arrays
from jaxcov.runs.plan import Plan

_DATA = "inputs/data.npz"


def _models(plan: Plan, folder: Path | None) -> Iterator[dict[str, Any]]:
    for index, (model, subject) in enumerate(zip(plan.models, plan.search.subjects, strict=True)):
        source, digest, described, checksum = model.source or (None,) * 4
        if checksum is None or checksum != model.checksum():
            source = digest = described = None
        if source is None and folder:
            source = f"inputs/model{index}.safetensors"
            save_model(model, folder / source)
            digest = sha256(folder / source)
        preprocessing = dataclasses.asdict(model.preprocessing) | {"divide": subject.divide}
        yield {
            "name": model.name,
            "source": source,
            "sha256": digest,
            "architecture_sha256": described,
            "preprocessing": preprocessing,
        }


def _data(plan: Plan, folder: Path | None) -> dict[str, Any]:
    data, source = plan.data, plan.data.source
    if source is None and folder:
        whole = data.whole or data  # so that row numbers keep their meaning
        write_arrays(
            folder / _DATA, {"x": whole.take(slice(None))} | ({} if whole.y is None else {"y": whole.y})
        )
        source = _DATA
    rules = plan.settings.get("domain")
    return {
        "source": source,
        "sha256": data.sha256(),
        "rows": len(data),
        "domain_sha256": rules and sha256(Path(rules)),
    }


def record(plan: Plan, folder: Path | None) -> dict[str, Any]:
    """The fixed part of a summary. Models and data that exist in memory alone are saved into `folder`."""
    return {
        "method": plan.method,
        "settings": {name: "inf" if value == math.inf else value for name, value in plan.settings.items()},
        "models": list(_models(plan, folder)),
        "data": _data(plan, folder),
        "versions": {
            "jaxcov": jaxcov.__version__,
            "jax": jax.__version__,
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
        "device": {"backend": backend(), "kind": jax.devices()[0].device_kind, "threads": workers()},
    }


def locate(source: str, folder: Path) -> str:
    """What was saved into a run's folder is recorded relative to it, so that the folder can move."""
    return str(folder.absolute() / source) if source.startswith("inputs/") else source


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{'no' * (not value)}{name}"
    text = ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    if text.splitlines() not in ([], [text]):
        raise InputError(f"--{name}={text!r} holds a line break, which a flag file cannot")
    return f"--{name}={text}"


def flag_file(summary: dict[str, Any], folder: Path) -> str:
    """Repeats the run under `jaxcov generate --flagfile`."""
    flags = [("method", summary["method"])]
    for model in summary["models"]:
        flags += [("model", locate(model["source"], folder)), *model["preprocessing"].items()]
    flags.append(("data", locate(summary["data"]["source"], folder)))
    for name, value in summary["settings"].items():
        flags += [(name, each) for each in (value if name == "criterion" else [value])]
    return "".join(f"{_flag(*flag)}\n" for flag in flags)
