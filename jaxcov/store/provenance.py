"""What a run was made from, recorded so that it can be repeated and replayed from any folder."""

import dataclasses
import hashlib
import math
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxcov
from jaxcov.backends import hosts
from jaxcov.backends.batches import workers
from jaxcov.backends.compiling import backend
from jaxcov.core.domain import TEXT
from jaxcov.core.errors import InputError
from jaxcov.core.files import sha256
from jaxcov.data.dataset import DataOptions, Dataset
from jaxcov.data.domains.inference import statistics_arrays, statistics_file
from jaxcov.data.loading import drop_source
from jaxcov.data.readers.arrays import label_snapshot, snapshot
from jaxcov.data.settings import NO_PADDING
from jaxcov.graph.saving import can_be_saved, save_model
from jaxcov.importers.black_box.wrapping import explain_black_box
from jaxcov.importers.live import is_factory
from jaxcov.planning.accuracy import Scores
from jaxcov.planning.inputs import Inputs
from jaxcov.planning.profiling import ProfileOptions, Source, Training
from jaxcov.plugins.records import describe_plugins, is_search
from jaxcov.store.compatibility import is_first_release, keep_defaults, migrate_settings
from jaxcov.store.folder import FORM, write_arrays, write_text

_DATA, _TRAINING, _PROFILE = "inputs/data.npz", "inputs/training.npz", "inputs/profile.npz"
_LABELS, _TOKENIZER = "inputs/labels.npz", "inputs/tokenizer.json"
_CHOICES = {"x_key", "y_key", "label_column", "text_column", "ignore_columns"}

# Settings that name a file, which may have moved. What they hold counts, by the hashes in a record's `data`.
PLACES = ("profile", "domain", "label_file", "label_vocabulary", "synonyms", "reuse")


def _same_size(a: Dataset, b: Dataset) -> bool:
    """Tells whether two sets' inputs have the same size, wherever their channels stand."""
    return sorted(n for n in a.shape if n > 1) == sorted(n for n in b.shape if n > 1)


def _record_models(inputs: Inputs, profile: Source, folder: Path | None) -> Iterator[dict[str, Any]]:
    for index, (model, subject) in enumerate(zip(inputs.models, inputs.subjects, strict=True)):
        (source, hashed, described, loaded), checksum = model.source or (None,) * 4, model.checksum()
        # A saved model mostly has one size, and so could not read a profile of another.
        resized = (
            isinstance(profile, Training) and model.builder and not _same_size(profile.data, inputs.data)
        )
        savable = (model.any_length or not resized) and can_be_saved(model)
        # Where it can be, a model made by code is saved too, so that a replay need not run that code.
        if loaded != checksum or (source and is_factory(source) and savable):
            source = hashed = described = None
        if source is None and folder and savable:
            source = f"inputs/model{index}.safetensors"
            save_model(model.changed(tying=None), folder / source)  # a replay trains nothing
            hashed = sha256(folder / source)
        tokenizer = {"tokenizer": _TOKENIZER} if model.given_tokenizer else {}
        if tokenizer and folder:
            write_text(folder / _TOKENIZER, model.given_tokenizer.to_json())
        preprocessing = dataclasses.asdict(model.preprocessing)
        # Sets of two types may each have a default of their own.
        if not isinstance(profile, Training) or profile.data.x.dtype == inputs.data.x.dtype:
            preprocessing["divide"] = subject.divide
        yield {
            "name": model.name,
            "source": source,
            "sha256": hashed,
            "architecture_sha256": described,
            "checksum": checksum,
            "fingerprint": model.fingerprint(),
            "preprocessing": preprocessing,
            **tokenizer,
            **({"black_box": reason} if (reason := explain_black_box(model)) else {}),
        }


def _store_data(data: Dataset, folder: Path | None, name: str) -> str | None:
    if data.source or not folder:
        return data.source
    write_arrays(folder / name, snapshot(data))
    return name


def _store_labels(data: Dataset, folder: Path | None) -> str | None:
    """Saves the labels that a caller passed beside a file. Those of data in memory are saved with it."""
    if not folder or not data.source or not data.relabelled:
        return None
    write_arrays(folder / _LABELS, label_snapshot(data))
    return _LABELS


def _make_repeatable(inputs: Inputs, profile: Source) -> tuple[Inputs, Source]:
    """Drops the source of a set that the flags would not read again as it is, so that it is saved."""
    data, settings, domain = inputs.data, inputs.settings, inputs.inferred.domain
    if data.source and data.relabelled and inputs.meaning.has_end:  # whose labels may set the rows' length
        data = drop_source(data)
        settings = {name: value for name, value in settings.items() if name not in DataOptions.names()}
        settings |= data.options.given()
    if data.whole and not data.source and domain.kind == TEXT and not data.vocabulary:
        # The rows that are left out helped to decide the padding.
        settings = {"padding": NO_PADDING if domain.padding is None else int(domain.padding)} | settings
    if isinstance(profile, Training) and profile.data.source:
        asked = profile.asked.given() if profile.asked else {}
        # The data keeps its choice of columns, which a replay must not make anew.
        asked |= profile.data.options.only(*_CHOICES & settings.keys()).given()
        unrecorded = [name for name in asked.keys() - {"split", "rows"} if asked[name] != settings.get(name)]
        if unrecorded or profile.data.relabelled or profile.data.options.label_file:
            profile = Training(drop_source(profile.data))
    return dataclasses.replace(inputs, data=data, settings=settings), profile


def _describe_inputs(data: Dataset) -> list[dict[str, Any]]:
    """Lists several inputs: first those that `x` holds, in its order, and then the fixed ones."""
    return [
        {
            "name": name,
            "shape": list(rows.shape[1:]),
            "dtype": rows.dtype.name,
            "varied": name not in data.fixed,
        }
        for name, rows in data.named_arrays(slice(1)).items()
    ]


def _record_data(inputs: Inputs, folder: Path | None) -> dict[str, Any]:
    data, rules = inputs.data, inputs.settings.get("domain")
    if folder and data.whole and not data.source and inputs.inferred.statistics:
        # The rows that are not saved helped to decide the domain.
        write_arrays(statistics_file(folder / _DATA), statistics_arrays(inputs.inferred))
    if folder and data.form:
        write_text(folder / FORM, data.form.to_json())
    return {
        "source": _store_data(data, folder, _DATA),
        "labels": _store_labels(data, folder),
        "classes": data.classes,
        "sha256": data.sha256(),
        "rows": len(data),
        "domain_sha256": rules and sha256(Path(rules)),
        **({"inputs": _describe_inputs(data)} if data.layout else {}),
    }


def digest(arrays: Any) -> str | None:
    found = hashlib.sha256()
    for array in (leaves := jax.tree.leaves(arrays)):
        found.update(np.ascontiguousarray(array).tobytes())
    return found.hexdigest() if leaves else None


def contents(inputs: Inputs, profile: Source) -> dict[str, str | None]:
    """Returns the hashes of the labels, the profile and the synonyms, for a summary's `data`."""
    if isinstance(profile, Training):
        of_profile = digest([np.array(profile.data.sha256()), profile.data.y])
    else:
        of_profile = (
            None
            if profile is None
            else digest([dict(part) for part in (profile.ranges, profile.vectors, profile.statistics)])
        )
    synonyms = {"synonyms_sha256": sha256(Path(file))} if (file := inputs.settings.get("synonyms")) else {}
    return {"labels_sha256": digest(inputs.data.y), "profile_sha256": of_profile, **synonyms}


def _record_profile(source: Source, folder: Path | None) -> dict[str, Any]:
    if isinstance(source, Training):
        options = ProfileOptions(source.data.options.split, source.data.options.rows)
        return {"profile": _store_data(source.data, folder, _TRAINING), **options.given()}
    if source and folder and not source.path:
        source.save(folder / _PROFILE)
    return {"profile": str(source.path or _PROFILE)} if source else {}


def record(
    method: str,
    inputs: Inputs,
    own: dict[str, Any],
    profile: Source,
    scores: Scores | None,
    folder: Path | None,
    *,
    whole: bool = False,
) -> dict[str, Any]:
    """Returns the fixed part of a summary, with the job's `own` settings. Inputs without a file are saved.

    The `whole` record also hashes the labels and the profile, as a run needs that may be resumed.
    """
    inputs, profile = _make_repeatable(inputs, profile)
    # Where the two sets were read differently, a flag would force one's way on the other.
    theirs = profile.data.options.given() if isinstance(profile, Training) and profile.data.source else {}
    differing = {
        name for name in theirs.keys() - {"split", "rows"} if theirs[name] != inputs.settings.get(name)
    }
    settings = {name: value for name, value in inputs.settings.items() if name not in differing}
    settings |= _record_profile(profile, folder) | own
    models = list(_record_models(inputs, profile, folder))
    if scores:
        for model, score in zip(models, scores.values, strict=False):
            model[scores.measure] = score if math.isfinite(score) else None
    plugins = describe_plugins(settings | {"method": method}, inputs.models)
    return {
        "method": method,
        **({"plugins": plugins} if plugins else {}),
        "settings": {name: "inf" if value == math.inf else value for name, value in settings.items()},
        "models": models,
        "data": _record_data(inputs, folder)
        | (contents(inputs, profile) if whole or hosts.several() else {}),
        "versions": {
            "jaxcov": jaxcov.__version__,
            "jax": jax.__version__,
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
        "device": {
            "backend": backend(),
            "kind": jax.devices()[0].device_kind,
            "threads": workers(),
            "count": jax.device_count(),
            "processes": jax.process_count(),
        },
    }


def require_alike(make_record: Callable[[], dict[str, Any]]) -> None:
    """Checks that all hosts have been given the same job, wherever each keeps its files."""
    if not hosts.several():
        return
    own = make_record()
    settings = {name: value for name, value in own["settings"].items() if name not in PLACES}
    hosts.require_alike(
        {
            "version of jaxcov": own["versions"]["jaxcov"],
            "models": [(model["fingerprint"], model["preprocessing"]) for model in own["models"]],
            "data, labels and profile": own["data"] | {"source": None},
            "plug-ins": [each["sha256"] for each in own.get("plugins", ())],
            "flags": (own["method"], settings),
        }
    )


def locate(source: Any, folder: Path) -> Any:
    """Resolves a recorded path. Those into a run's folder are relative to it, so that it can move."""
    return str(folder.absolute() / source) if source and source.startswith("inputs/") else source


def recorded_settings(summary: dict[str, Any], folder: Path, data: Any = None) -> dict[str, Any]:
    """Returns the settings that read a run's inputs as it read them. `data` is where the data has moved."""
    settings = keep_defaults(summary, summary["settings"])
    if is_first_release(summary):
        source = locate(summary["data"]["source"], folder) if data is None else data
        return migrate_settings(summary, _locate_files(settings, folder), source)
    return _locate_files(settings | _label_file(summary), folder)


def _label_file(summary: dict[str, Any]) -> dict[str, str]:
    return {"label_file": saved} if (saved := summary["data"].get("labels")) else {}


def _locate_files(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    return settings | {
        name: locate(settings[name], folder) for name in ("profile", "label_file") if name in settings
    }


def _format_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name if value else f'no{name}'}"
    text = ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    if text.splitlines() not in ([], [text]):
        raise InputError(f"--{name}={text!r} holds a line break, which a flag file cannot")
    return f"--{name}={text}"


def flag_file(summary: dict[str, Any], folder: Path) -> str:
    """Returns the text that repeats the run when it is given to its command's `--flagfile`."""
    flags = [
        ("plugin", origin) for origin in dict.fromkeys(each["origin"] for each in summary.get("plugins", ()))
    ]
    if is_search(summary):
        flags.append(("method", summary["method"]))
    for model in summary["models"]:
        flags += [
            ("model", locate(model["source"], folder) or "package.module:function"),
            *model["preprocessing"].items(),
        ]
    flags += {("tokenizer", locate(model.get("tokenizer"), folder)) for model in summary["models"]}
    flags.append(("data", locate(summary["data"]["source"], folder)))
    for name, value in _locate_files(summary["settings"] | _label_file(summary), folder).items():
        flags += [(name, each) for each in (value if name == "criterion" else [value])]
    return "".join(f"{_format_flag(*flag)}\n" for flag in flags if flag[1] is not None)
