"""What a run stores of its plug-ins, and the check that those at hand are the same."""

import dataclasses
import platform
from collections.abc import Mapping, Sequence
from typing import Any

from jaxcov.core import plugins
from jaxcov.core.errors import InputError
from jaxcov.graph.model import Model
from jaxcov.importers.keras.supplied import list_supplied
from jaxcov.methods.registry import METHODS
from jaxcov.plugins.naming import list_used

# They steer a search, but have no say in whether a stored finding fails.
_STEERING = (plugins.CRITERION, plugins.SCHEDULER)


def describe_plugins(settings: Mapping[str, Any], models: Sequence[Model]) -> list[dict[str, Any]]:
    """Returns a summary's entry for each plug-in that these settings name, or that these models run."""
    layers = {each.name: each for model in models for each in list_supplied(model.graph)}
    return [
        {"role": each.role, "name": each.name, "origin": each.origin, "sha256": each.sha256}
        for each in (*list_used(settings), *layers.values())
    ]


def is_search(summary: Mapping[str, Any]) -> bool:
    """Tells whether a run is one of `generate`."""
    own = any(each["role"] == plugins.METHOD for each in summary.get("plugins", ()))
    return own or summary["method"] in METHODS


def recall_plugins(summary: Mapping[str, Any], *, exactly: bool = False) -> None:
    """Makes a run's names mean its plug-ins again. It imports nothing, since a folder must not run code.

    Unless `exactly`, the parts that only steered the search may have changed.
    """
    for then in summary.get("plugins", ()):
        role, name, sha256 = then["role"], then["name"], then["sha256"]
        current = plugins.find_plugin(role, name)
        known = [current, plugins.find_by_hash(role, sha256), *plugins.list_plugins(role)]
        if same := next((each for each in known if each and each.hash_code().sha256 == sha256), None):
            plugins.activate(same if same.name == name else dataclasses.replace(same, name=name))
            continue
        if current is None:
            where = f", from {then['origin']}" if then["origin"] else ""
            raise InputError(
                f"the run used the {role} {name}{where}; to run that code, name it with --plugin"
            )
        plugins.activate(current)
        # The hash is of bytecode, which another Python compiles otherwise.
        if summary["versions"]["python"] == platform.python_version() and (exactly or role not in _STEERING):
            raise InputError(
                f"{current} is not what the run used: its code or a value that it reads has changed"
            )
