"""Finds the files of a model that `hf:NAME_OR_FOLDER` names, hashes them, and reads its weights."""

import hashlib
import importlib.util
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.files import as_path, reading, sha256

PREFIX = "hf:"

_SAFE = ("model.safetensors", "model-*.safetensors")
_PICKLED = ("pytorch_model.bin", "pytorch_model-*.bin")  # which PyTorch reads without running code
SENTENCE_FILES = (
    "modules.json",
    "sentence_*config.json",
    "config_sentence_transformers.json",
    "?_*/config.json",
)
_SETTINGS = (
    *(
        "config.json",
        "adapter_config.json",
        "*processor_config.json",
        "*.safetensors.index.json",
        "*.bin.index.json",
    ),
    *("tokenizer*.json", "vocab.*", "merges.txt", "*.model", "special_tokens_map.json", "added_tokens.json"),
    *SENTENCE_FILES,
)
_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}


class PretrainedFolder(NamedTuple):
    """A folder that `from_pretrained` loads."""

    spec: str  # as `--model` takes it: with an absolute path, or with the commit of a hub's model
    name: str
    folder: Path
    weights: tuple[Path, ...]
    sha256: str  # of the weights
    settings_sha256: str  # of the configuration, the tokenizer and the processor


def is_hub_spec(spec: object) -> bool:
    return isinstance(spec, str) and spec.startswith(PREFIX)


def require_extra() -> None:
    for package in ("transformers", "huggingface_hub", "tokenizers", "torch", "onnx"):
        if not importlib.util.find_spec(package):
            raise InputError(
                f"a Hugging Face model needs the {package} package: pip install 'jaxcov[huggingface]'"
            )


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def read_json(path: Path) -> Any:
    with reading(path, "JSON"):
        return json.loads(path.read_bytes())


def find_files(folder: Path, patterns: Iterable[str]) -> tuple[Path, ...]:
    return tuple(sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}))


def _download(name: str, revision: str | None, *, offline: bool) -> Path:
    """Returns the folder of a revision in the hub's cache. It fetches no code."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    with disable_progress_bars():
        for weights in (_SAFE, _PICKLED):
            asked = {"revision": revision, "allow_patterns": [*_SETTINGS, *weights]}
            folder = Path(snapshot_download(name, **asked, local_files_only=offline))
            if find_files(folder, weights):
                break
    return folder


def _fetch(spec: str, *, offline: bool) -> tuple[str, Path]:
    name, _, revision = spec.removeprefix(PREFIX).partition("@")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(
            f"--model={spec} names neither a folder nor a model of the hub, such as hf:OWNER/NAME"
        )
    try:
        return name, _download(name, revision or None, offline=offline)
    except Exception as error:  # the client has errors of its own, and of its HTTP library
        cause = first_line(error.__cause__ or error)
        raise InputError(
            f"--model={spec} names no folder, and the hub does not give such a model: {cause}"
        ) from error


def open_checkpoint(spec: str, *, offline: bool = False) -> PretrainedFolder:
    """Returns the folder that the spec names, or else downloads hf:NAME or hf:NAME@REVISION."""
    require_extra()
    if spec != PREFIX and (folder := as_path(spec.removeprefix(PREFIX))).exists():
        if not folder.is_dir():
            raise InputError(
                f"--model={spec} names a file; name the folder that holds the model's config.json"
            )
        name, pinned = folder.resolve().name, f"{PREFIX}{folder.absolute()}"
    else:
        repository, folder = _fetch(spec, offline=offline)
        name, pinned = repository.rpartition("/")[2], f"{PREFIX}{repository}@{folder.name}"
    if (folder / "adapter_config.json").exists():
        raise InputError(f"{spec} is an adapter; merge it into its base model, and save the result")
    if not (folder / "config.json").exists():
        raise InputError(f"{spec} has no config.json, so it is no model that transformers has saved")
    if not (weights := find_files(folder, _SAFE) or find_files(folder, _PICKLED)):
        raise InputError(f"{spec} has no weights for PyTorch: neither {_SAFE[0]} nor {_PICKLED[0]}")
    with reading(folder, "a model's folder"):
        settings = [
            (path.relative_to(folder).as_posix(), sha256(path)) for path in find_files(folder, _SETTINGS)
        ]
        digest = "+".join(map(sha256, weights))
    return PretrainedFolder(
        pinned, name, folder, weights, digest, hashlib.sha256(repr(settings).encode()).hexdigest()
    )


def read_weights(checkpoint: PretrainedFolder) -> dict[str, np.ndarray]:
    """Reads the floats of a checkpoint's safetensors files. The library would need twice the memory."""
    arrays = {}
    for path in (path for path in checkpoint.weights if path.suffix == ".safetensors"):
        content = np.fromfile(path, np.uint8)  # not mapped, since a training may overwrite the file
        size = int(content[:8].view("<u8")[0])
        for name, entry in json.loads(content[8 : 8 + size].tobytes()).items():
            if name != "__metadata__" and entry["dtype"] in _FLOATS:
                part = content[8 + size :][slice(*entry["data_offsets"])]
                arrays[name] = part.view(_FLOATS[entry["dtype"]]).reshape(entry["shape"])
    return arrays
