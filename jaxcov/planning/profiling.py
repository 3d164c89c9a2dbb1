"""Loads or makes the profile that `--profile` names, and fits the criteria to it."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxcov.backends.execution import Execution
from jaxcov.binding.bind import bind
from jaxcov.binding.bound_model import BoundModel
from jaxcov.binding.domains import shared_domain
from jaxcov.binding.layers import BY_LAYERS
from jaxcov.binding.pairing import load_paired
from jaxcov.core.domain import IMAGE, SERIES, TABLE, Domain
from jaxcov.core.errors import InputError
from jaxcov.core.files import as_path
from jaxcov.core.options import TEXT, Options, option
from jaxcov.core.plugins import CRITERION
from jaxcov.coverage.criterion import Criterion, check_form
from jaxcov.coverage.passes import choose_execution
from jaxcov.coverage.profile import Profile, gather_profile, is_profile, read_profile
from jaxcov.coverage.recurrent.abstraction import Abstraction
from jaxcov.coverage.recurrent.positions import RecurrentCriterion
from jaxcov.coverage.registry import blaming, parse_criterion
from jaxcov.coverage.statistics import TrainingSet
from jaxcov.data.dataset import DataOptions, Dataset, find_column_order
from jaxcov.data.domains.inference import DomainOptions
from jaxcov.data.labels import class_labels
from jaxcov.graph.blocks.neurons import parse_part
from jaxcov.graph.model import Model
from jaxcov.planning.inputs import Inputs
from jaxcov.plugins.naming import name_parts

_TRAINING = "train"
_KINDS = {kind: kind for kind in (IMAGE, SERIES, TABLE)}
_SPARE_VALUES = 2**26  # that a saved profile keeps unasked, for surprise adequacy
_NAMED_FEATURES = 10_000  # whose names a profile keeps


@dataclass(frozen=True)
class ProfileOptions(Options):
    profile_split: str | None = option(TEXT, None, "The split of --profile. By default train.")
    profile_rows: str | None = option(
        DataOptions.kind("rows"), None, "Rows of --profile to use, as START:STOP."
    )


def bind_criteria(names: Any, subject: BoundModel) -> dict[str, Criterion]:
    """Parses criteria and binds them to a model. The keys are their names as typed."""
    names = name_parts(CRITERION, names)
    criteria = {name: parse_criterion(name) for name in ([names] if isinstance(names, str) else names)}
    for name, criterion in criteria.items():
        with blaming(name):
            if (
                not subject.layers
                and not criterion.by_neuron
                and not isinstance(criterion, RecurrentCriterion)
            ):
                raise InputError(
                    "the model has no layer of several neurons; name those to count with --layers"
                )
            criteria[name] = criterion.bound(subject)
    return criteria


def fit_criteria(criteria: Mapping[str, Criterion], profile: Profile | None) -> dict[str, Criterion]:
    result = dict(criteria)
    for name, criterion in criteria.items():
        with blaming(name):
            result[name] = criterion.fit(profile) if profile else criterion
            if not type(criterion).__module__.startswith("jaxcov."):
                check_form(result[name])
    return result


def _describe_origin(model: Model, subject: BoundModel, domain: Domain, data: Dataset) -> dict[str, Any]:
    scaling = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in vars(model.preprocessing).items()
    }
    return {
        "model": model.name,
        "checksum": model.fingerprint(),
        "shape": list(model.graph.source_shape),
        "features": list(data.features) if data.features and len(data.features) <= _NAMED_FEATURES else None,
        "preprocessing": scaling | {"divide": subject.divide},
        "eight_bit": domain.eight_bit or domain.grey_levels,
        "padding": domain.padding,
        "sample_rate": data.sample_rate,
        "span": domain.span / subject.divide if domain.kind == IMAGE else None,
    }


def _check_alike(then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if then["checksum"] != now["checksum"]:
        raise InputError(
            f"the profile was made for another model, {then['model']}, or for other weights; "
            "make a new one from this model's training data"
        )
    if then.get("sample_rate") != now["sample_rate"]:
        raise InputError(
            f"the profile was made with --sample_rate={then.get('sample_rate')}, not {now['sample_rate']}"
        )
    for name, value in then["preprocessing"].items():
        # Grey levels and their copies in [0, 1] rightly differ in `divide`.
        if value != now["preprocessing"][name] and (
            name != "divide" or then["eight_bit"] == now["eight_bit"]
        ):
            raise InputError(f"the profile was made with {name}={value}, not {now['preprocessing'][name]}")
    if then["span"] and now["span"] and not 1 / 64 < then["span"] / now["span"] < 64:
        raise InputError(
            f"after --divide, the profile's values span {then['span']:g} and the data's {now['span']:g}; "
            "store both in the same units"
        )


def _check_feature_names(then: Sequence[str] | None, data: Dataset) -> None:
    """Refuses data whose columns are not a saved profile's in their order, since those cannot be moved."""
    if not then or not data.features or len(then) != len(data.features):
        return
    try:
        order = find_column_order(then, data.features, data.options.renamed_columns)
    except InputError as error:
        raise InputError(f"the profile was made with other columns than the data has: {error}") from None
    if order:
        place = next(place for place, found in enumerate(order) if found != place)
        raise InputError(
            f"the profile was made with {then[place]!r} where the data has {data.features[place]!r}; "
            "put the columns in one order"
        )


def _check_column_order(training: Dataset, data: Dataset) -> None:
    """Refuses two orders. Had the model or the rules named one, both sets would have been put in it."""
    if training.sparse or not (training.features and data.features):
        return
    if order := find_column_order(data.features, training.features, training.options.renamed_columns):
        place = next(place for place, found in enumerate(order) if found != place)
        raise InputError(
            f"it has the column {training.features[place]!r} where the data has {data.features[place]!r}, "
            "and the model does not say which it takes; put the columns of both in the model's order"
        )


def _check_padding(then: float | None, inputs: Inputs) -> None:
    """Refuses a profile with another padding than the data's, unless no step of the data is either."""
    domain = inputs.inferred.domain
    for padding in {then, domain.padding} if then != domain.padding else ():
        if not all(
            domain.replace(padding=padding).real(domain.arrange(x)).all() for _, x in inputs.data.chunks()
        ):
            was, now = ("none" if each is None else f"{each:g}" for each in (then, domain.padding))
            raise InputError(f"the profile's padding is {was} and the data's is {now}; give --padding={was}")


class Training(NamedTuple):
    """The data to make a profile from."""

    data: Dataset
    asked: DataOptions | None = None  # the options that the caller set for it, as against inferred ones


Source = Profile | Training | None


def has_training(data: Dataset, settings: Mapping[str, Any]) -> bool:
    """Tells whether the data's own source stands in for `--profile`."""
    narrowed = ProfileOptions.among(settings).given()
    return bool(data.source and (narrowed or data.options.split not in (None, _TRAINING)))


def read_saved(profile: Any) -> Profile | None:
    """Returns the profile, unless it is training data or there is none."""
    if isinstance(profile, str | os.PathLike) and is_profile(path := as_path(profile)):
        return read_profile(path)
    profile = profile.profile if isinstance(profile, Abstraction) else profile
    return profile if isinstance(profile, Profile) else None


def follow_profile(given: Any, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Reads `given` if it is a saved profile, whose own kind of neurons is then the default of --neurons."""
    if (saved := read_saved(given)) and saved.ranges and not any(map(parse_part, saved.ranges)):
        settings = settings | {"neurons": settings.get("neurons") or BY_LAYERS}
    return saved or given, settings


def open_profile(
    given: Any,
    inputs: Inputs,
    criteria: Mapping[str, Criterion],
    settings: Mapping[str, Any],
    *,
    wanted: bool = False,
    reorder: bool = False,
) -> Source:
    """Returns the profile or the training data, if a criterion needs one or it is `wanted`.

    With `reorder` its columns are put in the data's order, as they were for a run of 0.1.0.
    """
    options, needing_profile = (
        ProfileOptions.among(settings),
        [name for name, c in criteria.items() if c.needs_profile],
    )
    given = read_saved(given) or given
    if isinstance(given, Profile):
        if options.given():
            raise InputError(f"--{next(iter(options.given()))} does not apply to a saved profile")
        return given
    if not needing_profile and not wanted:
        return None
    data, split = inputs.data, options.profile_split
    if given is None:
        if not has_training(data, settings):
            what = f"--criterion={needing_profile[0]}" if needing_profile else "--save_profile"
            raise InputError(f"{what} needs --profile: the model's training data, or a saved profile")
        given, split = data.source, split or (data.options.split and _TRAINING)
    read_options = DataOptions.among(settings).given() | {"split": split, "rows": options.profile_rows}
    try:
        _, rows = load_paired(
            inputs.models, given, None, {}, {**settings, **read_options}, training=True, lenient=True
        )
        if data.features and rows.features and (rows.sparse or rows.shape == (len(data.features),)):
            if not reorder:
                _check_column_order(rows, data)
            rows = rows.with_features(data.features)
    except InputError as error:
        raise InputError(f"--profile: {error}") from None
    if split and rows.options.split != split:
        raise InputError(f"--profile_split={split} does not apply to {rows.source or 'an array'}")
    applied = rows.options.given()
    asked = (
        applied
        if isinstance(given, Dataset)
        else {name: applied[name] for name in applied if read_options.get(name) is not None}
    )
    return Training(rows, DataOptions(**asked))


def make_profile(
    source: Source,
    inputs: Inputs,
    index: int,
    criteria: Sequence[Criterion],
    execution: Execution | None = None,
    *,
    spare: bool = False,
) -> Profile | None:
    """Returns the profile of one of the models. If `spare`, it also serves surprise adequacy."""
    if source is None:
        return None
    model, subject = inputs.models[index], inputs.subjects[index]
    origin = _describe_origin(model, subject, inputs.inferred.domain, inputs.data)
    if isinstance(source, Profile):
        if source.origin["checksum"] != origin["checksum"] and (shape := source.origin.get("shape")):
            # An importer may fold a size into the weights, as with an embedding of positions.
            with contextlib.suppress(InputError):
                origin["checksum"] = model.sized(tuple(shape)).fingerprint()
        _check_alike(source.origin, origin)
        _check_feature_names(source.origin.get("features"), inputs.data)
        _check_padding(source.origin.get("padding"), inputs)
        return source
    data, sized = source.data, model.sized(source.data.shape)
    try:
        # The training rows are of the data's kind, but need not lie within its --bounds.
        kind = inputs.inferred.domain.kind
        legal = DomainOptions.among(inputs.settings | {"bounds": None, "data_kind": _KINDS.get(kind)})
        domain = shared_domain(data, sized.graph, model.preprocessing, legal).domain
        counted = {name: getattr(subject, name) for name in ("layers", "cells", "blocks_read")}
        own = bind(sized, domain, subject.task).replace(**counted)
    except InputError as error:
        raise InputError(f"--profile: {error}") from None
    _check_alike(made := _describe_origin(model, own, domain, data), origin)
    _check_padding(domain.padding, inputs)
    kept, widths = [layer for c in criteria for layer in c.profiled_layers], dict(subject.widths)
    if spare and widths and len(data) * widths[subject.last_hidden] <= _SPARE_VALUES:
        kept.append(subject.last_hidden)
    wanted = [each for criterion in criteria if (each := criterion.statistic)]
    labels = (
        class_labels(data, own.classes)
        if wanted and own.meaning.single_class and data.y is not None
        else None
    )
    training = TrainingSet(own, domain, data, labels, execution or choose_execution(own, len(data)))
    return gather_profile(training, kept, wanted, made)
