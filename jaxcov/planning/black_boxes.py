"""Decides which searches a black box can serve."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxcov.graph.model import Model
from jaxcov.methods.auto import AutoSettings
from jaxcov.methods.common import GradientSettings
from jaxcov.methods.deephunter import METHODS as PRESETS
from jaxcov.methods.deephunter import DeepHunterSettings
from jaxcov.methods.registry import Method, Published
from jaxcov.search.driver import Strategy
from jaxcov.search.gradient.step import Search

_OF_NEURONS = ("criterion", "layers", "exclude_layers", "min_coverage", "until_coverage", "hit_buckets")


def check_settings(
    method: str, recipe: Method, models: Sequence[Model], settings: Mapping[str, Any], *, profiled: bool
) -> None:
    """Refuses the methods and flags that need what a black box lacks. Coverage is that of the first model."""
    kind, first = recipe.settings, models[0]
    if isinstance(recipe, Published) and not issubclass(kind, AutoSettings):
        for model in models if issubclass(kind, GradientSettings) else ():
            model.require_white_box(method, "gradients")
        if not issubclass(kind, DeepHunterSettings):
            first.require_white_box(method, "neurons")
        elif DeepHunterSettings.among({**PRESETS.get(method, {}), **settings}).guided is not False:
            first.require_white_box(f"{method} without --noguided", "neurons")
    for name in filter(settings.get, _OF_NEURONS):
        first.require_white_box(f"--{name}", "neurons")
    if profiled:
        first.require_white_box("--profile", "neurons")
    if settings.get("quantise"):
        first.require_white_box("--quantise", "weights")


def check_search(method: str, search: Strategy, models: Sequence[Model]) -> None:
    """Refuses a search that coverage guides or that follows a gradient, as a plug-in's may."""
    if getattr(search, "guided", False):
        models[0].require_white_box(f"{method} without --noguided", "neurons")
    for model in models if isinstance(search, Search) and not search.constraint.blind else ():
        model.require_white_box(method, "gradients")
