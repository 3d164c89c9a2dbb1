"""Loads the models and data of a saved run again, and checks that they are the same."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike, as_path, reading, sha256
from jaxcov.data.loading import Data
from jaxcov.graph.model import Model
from jaxcov.graph.preprocessing import Preprocessing
from jaxcov.importers.live import is_factory
from jaxcov.importers.loading import Spec, ask_for_outputs, list_specs, open_model
from jaxcov.importers.outputs import OutputOptions
from jaxcov.planning.inputs import Inputs
from jaxcov.planning.plan import Plan, make_plan
from jaxcov.plugins.records import is_search, recall_plugins
from jaxcov.store.folder import SUMMARY, Run, load_run
from jaxcov.store.provenance import locate, recorded_settings

T = TypeVar("T", bound=Inputs)
Scalings = Sequence[Mapping[str, Any]]  # preprocessing, for each model or for none


# Settings that name layers or their criteria, which another model need not have.
_OF_ONE_MODEL = ("criterion", "layers", "exclude_layers", "min_coverage")


def _check_hash(what: str, now: str | None, then: str | None) -> None:
    if now != then:
        raise InputError(f"{what} is not what the run used: its SHA-256 is {now}, not {then}")


def _check_same(model: Model, then: dict[str, Any]) -> None:
    if (now := model.source) and now.sha256 and then["sha256"]:
        _check_hash(f"the model {now.spec}", now.sha256, then["sha256"])
        _check_hash(f"the architecture of {now.spec}", now.architecture_sha256, then["architecture_sha256"])
    elif then.get("checksum") != model.checksum():
        raise InputError(f"the weights of {model.name} are not those that the run used")


def _check_class_order(now: Sequence[str] | None, then: Sequence[str] | None) -> None:
    """Refuses a model that numbers the classes otherwise than the run's, since findings hold numbers."""
    for number, name in enumerate(then or ()):
        if now and name in now and tuple(now[number : number + 1]) != (name,):
            raise InputError(
                f"the run has {name!r} as class {number}, but the model has it as class {now.index(name)}, "
                "so the run's findings cannot judge it"
            )


def _open_models(
    run: Run, folder: Path, models: Sequence[Spec] | None, own: Scalings | None
) -> Iterator[Spec]:
    any_model = own is not None
    with reading(folder / SUMMARY, "a run's summary"):
        used = [(locate(m["source"], folder), dict(m["preprocessing"])) for m in run.summary["models"]]
    if models and len(models) != len(used):
        raise InputError(f"the run used {len(used)} models, but --model was given {len(models)} times")
    for index, (spec, preprocessing) in enumerate(used):
        then = run.summary["models"][index]
        if not models and (spec is None or is_factory(spec)):
            # Opening a run must not run code that it names.
            origin = (
                f"{spec}, which is code"
                if spec
                else f"a {'function' if 'black_box' in then else 'module'} in memory"
            )
            raise InputError(f"model {index} of the run was {origin}; to use it again, give each --model")
        model = open_model(models[index] if models else spec, locate(then.get("tokenizer"), folder))
        digest = model.source and model.source.sha256
        if digest and then["sha256"] and not any_model:  # before another model can fail to fit the data
            _check_hash(f"the model {model.source and model.source.spec}", digest, then["sha256"])
        is_other = any_model and not (digest and digest == then["sha256"])
        if not (is_other and model.preprocessing != Preprocessing()):
            model = open_model(model, **preprocessing)
        yield open_model(model, **own[index]) if own else model


def reload_inputs(
    run: Run,
    models: Sequence[Spec] | None,
    data: Data | None,
    domain: PathLike | None,
    load: Callable[..., T],
    own: Scalings | None = None,
    output: str | None = None,
) -> T:
    """Loads a run's inputs by `load(models, data, labels, settings)`, and checks that they are the same.

    With `own`, `models` may be others. Those get the run's preprocessing unless they carry one, and `own`
    has the last word on each. `output` replaces the run's `--output`.
    """
    if (folder := run.path) is None:
        raise InputError("this run was not saved, so it cannot be replayed; give generate an `out` folder")
    with reading(folder / SUMMARY, "a run's summary"):
        source, data_hash, domain_hash = (
            run.summary["data"][key] for key in ("source", "sha256", "domain_sha256")
        )
        recall_plugins(run.summary)
    any_model = own is not None
    left_out = ("profile", *_OF_ONE_MODEL) if any_model else ("profile",)
    recorded = recorded_settings(run.summary, folder, data)
    settings = {name: value for name, value in recorded.items() if name not in left_out}
    with_rules = isinstance(data, str | os.PathLike) and settings.get("domain") == source
    if moved := domain or (data if with_rules else None):
        settings["domain"] = moved
    if rules := settings.get("domain"):
        with reading(path := as_path(rules), "the run's --domain"):
            digest = sha256(path)
        _check_hash(str(path), digest, domain_hash)
    opened = list(_open_models(run, folder, models and list_specs(models), own))
    if output:
        settings["output"] = output
    elif any_model:  # another model may name its outputs otherwise, or have only one
        opened = ask_for_outputs(opened, OutputOptions(settings.pop("output", None)), required=False)
    plan = load(opened, locate(source, folder) if data is None else data, None, settings)
    for model, then in zip(plan.models, run.summary["models"], strict=True) if not any_model else ():
        _check_same(model, then)
    _check_hash(f"the data in {plan.data.source}", plan.data.sha256(), data_hash)
    _check_class_order(plan.data.classes, run.summary["data"].get("classes"))
    return plan


def reopen_search(
    run: Run | PathLike,
    models: Sequence[Spec] | None,
    data: PathLike | None,
    domain: PathLike | None,
    own: Scalings | None = None,
    output: str | None = None,
) -> tuple[Run, Plan]:
    """Returns a search's run and its plan, with the models and data loaded as `reload_inputs` does."""
    run = run if isinstance(run, Run) else load_run(run)
    if not is_search(run.summary):
        advice = "; export one of its mutants with --mutant=NAME" if "mutants" in run.summary else ""
        raise InputError(
            f"{run.path or 'this'} is a run of `jaxcov {run.summary['method']}`, "
            f"which makes no findings{advice}"
        )
    load = functools.partial(make_plan, run.summary["method"])
    return run, reload_inputs(run, models, data, domain, load, own, output)


def has_other_model(run: Run, plan: Plan) -> bool:
    """Tells whether the plan has another model than the run's, or the same one preprocessed otherwise."""
    try:
        for model, subject, then in zip(plan.models, plan.subjects, run.summary["models"], strict=True):
            _check_same(model, then)
            ours, theirs = model.preprocessing, Preprocessing().override(**then["preprocessing"])
            if ours.override(divide=theirs.divide and subject.divide) != theirs:
                return True
    except InputError:
        return True
    return False
