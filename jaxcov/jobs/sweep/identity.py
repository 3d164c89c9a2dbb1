"""Names a point by all that decides its results, so that no run is ever taken for another's."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcov.core.code_hash import hash_package
from jaxcov.core.files import contents
from jaxcov.core.plugins import activate
from jaxcov.data.loading import load_data
from jaxcov.graph.model import Model
from jaxcov.importers.loading import Spec, open_model
from jaxcov.jobs.sweep.commands import COMMANDS, Call
from jaxcov.store import provenance
from jaxcov.store.folder import Run
from jaxcov.store.resuming import ResumeOptions

_FILES = ("domain", "synonyms", "speaker", "reuse", "adversarial")  # by contents, not by path


class Identity(NamedTuple):
    key: str  # leaves out the seed
    data: dict[str, str | None]  # hashes, as a summary names them
    files: Sequence[str | None]  # the hash of each model that was named by its file
    code: tuple[str, ...]  # the hashes of jaxcov and of each plug-in

    def matches(self, run: Run) -> bool:
        """Tells whether a run was made from these files.

        It was not if one changed between the check and the run, or differs on a worker.
        """
        hashes = zip(self.files, (model["sha256"] for model in run.summary["models"]), strict=False)
        same_data = all(run.summary["data"].get(name, ours) == ours for name, ours in self.data.items())
        return same_data and all(a in (None, b) for a, b in hashes)


def _digest(value: Any) -> str:
    def plain(part: Any) -> Any:
        return (
            dataclasses.astuple(part) if dataclasses.is_dataclass(type(part)) else np.asarray(part).tolist()
        )

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=plain).encode()).hexdigest()[:16]


def _describe_model(model: Model) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(model) if field.name != "tying")  # no point trains
    return {name: getattr(model, name) for name in names} | {
        "graph": repr(model.graph),
        "params": model.checksum(),
        "source": model.source and model.source._replace(spec=""),  # a file may move
        "builder": None,
    }


def _read_contents(value: Any) -> Any:
    if value is None or isinstance(value, Run):
        return value and value.summary
    return contents(value) if isinstance(value, str | os.PathLike) else load_data(value).sha256()


def activate_code(call: Call) -> tuple[str, ...]:
    """Makes a call's names mean its own plug-ins, and returns the hashes of all the code that it runs."""
    return hash_package(), *(activate(plugin).sha256 for plugin in call.plugins)


class Identifier:
    """Loads each point as its command would. The models of one point serve the next, if they are the same."""

    def __init__(self, command: str) -> None:
        self._command, self._opened = command, dict[tuple[Any, str], Spec]()

    def _models(self, call: Call) -> list[Spec]:
        keys = [(spec if isinstance(spec, str) else id(spec), _digest(how)) for spec, how in call.specs]
        self._opened = {
            key: self._opened.get(key) or open_model(spec, **how)
            for key, (spec, how) in zip(keys, call.specs, strict=True)
        }
        return [self._opened[key] for key in keys]

    def __call__(self, call: Call) -> Identity:
        code = activate_code(call)
        inputs, profile = COMMANDS[self._command].load(call, self._models(call))
        settings = {
            name: _read_contents(value) if name in _FILES else value
            for name, value in (call.parsed | call.own | inputs.settings).items()
            if name not in ("seed", *ResumeOptions.names())
        }
        data, models = inputs.data.sha256(), list(map(_describe_model, inputs.models))
        rest = provenance.contents(inputs, profile)
        files = [
            model.source.sha256 if isinstance(spec, str | os.PathLike) and model.source else None
            for (spec, _), model in zip(call.specs, inputs.models, strict=True)
        ]
        key = _digest([code, self._command, settings, models, data, rest])
        return Identity(key, {"sha256": data, **rest}, files, code)
