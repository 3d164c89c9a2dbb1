"""`jaxcov detect` from start to finish: the attack, the fit, the report and the folder."""

import time
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from jaxcov.core.buffers import take_rows
from jaxcov.core.domain import TEXT as TOKENS
from jaxcov.core.errors import InputError, explaining_memory, naming
from jaxcov.core.files import PathLike, as_path
from jaxcov.core.keywords import DetectKeywords
from jaxcov.core.options import Options, refuse_unknown
from jaxcov.core.terminal import Terminal
from jaxcov.data.dataset import Dataset
from jaxcov.data.loading import Data
from jaxcov.graph.preprocessing import split_preprocessing
from jaxcov.importers.loading import Spec
from jaxcov.jobs.coverage_job import INPUT_GROUPS
from jaxcov.jobs.detection import evidence
from jaxcov.jobs.detection.fitting import Detection, DetectOptions, choose_speaker, fit
from jaxcov.jobs.generate import generate
from jaxcov.jobs.tracing import name_grid_criterion
from jaxcov.methods import attacks
from jaxcov.methods.registry import METHODS
from jaxcov.planning.inputs import Inputs, load_inputs
from jaxcov.planning.profiling import Training, bind_criteria, open_profile
from jaxcov.plugins.naming import accepts_plugins
from jaxcov.reporting import messages
from jaxcov.search.confirmation import NOT_FINITE
from jaxcov.store import folder, provenance

DETECTOR, ATTACK = "detector.npz", "attack"

USELESS = 0.6  # an AUROC
GROUPS: tuple[type[Options], ...] = (DetectOptions, attacks.AttackSettings, *INPUT_GROUPS)


def _gather_adversarial(
    inputs: Inputs, given: Any, options: DetectOptions, settings: dict[str, Any], path: Path | None
) -> tuple[Any, Int[np.ndarray, " rows"] | None]:
    """Returns the adversarial inputs and, where it is known, the row of each one's seed."""
    if isinstance(given, str | Path) and (as_path(given) / folder.SUMMARY).exists():
        run = as_path(given)
        given = folder.load_run(run / ATTACK if (run / ATTACK).is_dir() else run)
    if given is None:
        attack = str(options.attack)
        own = {
            name: settings[name]
            for name in (*attacks.AttackSettings.names(), "min_accuracy")
            if name in settings
        }
        refuse_unknown(own, METHODS[attack].settings, *INPUT_GROUPS)
        own |= {
            name: value
            for name, value in inputs.settings.items()
            if name in ("task", "domain", "bounds", "padding", "vary")
        }
        given = generate(
            attack, inputs.models, inputs.data, out=path and path / ATTACK, seed=options.seed, **own
        )
    if not isinstance(given, folder.Run):
        return given, None
    if [model["checksum"] for model in given.summary["models"]] != [inputs.models[0].checksum()]:
        raise InputError(
            f"the run {given.path or 'given'} did not attack this model alone; give one that did"
        )
    if not given.summary["findings"]:
        raise InputError("the attack found nothing to learn from; give more --rows, or a larger --linf")
    data, found = inputs.data, given.findings
    x, seeds = (found[name][found["kind"] != NOT_FINITE] for name in ("x", "seed_row"))
    if not data.layout:
        return Dataset(x, vocabulary=data.vocabulary, sample_rate=data.sample_rate), seeds
    varied = [each.name for each in data.layout]
    if (given.summary["data"]["sha256"], list(given.summary["settings"]["vary"])) != (data.sha256(), varied):
        raise InputError(
            "a finding's other inputs come from its seed, so give the same --data, --rows and --vary as the "
            "attack had"
        )
    return data.split(x) | take_rows(data.fixed, seeds - data.first_row), seeds


def _report(terminal: Terminal, result: Detection) -> None:
    terminal.say(f"\n{result.benign:,} benign and {result.adversarial:,} adversarial inputs, in two halves\n")
    rows = ([c.measure, c.k, c.m, f"{c.fitting:.4f}", f"{c.held_out:.4f}"] for c in result.candidates)
    terminal.table(["measure", "k", "m", "AUROC, fitting half", "held-out half"], rows)
    chosen = result.detector
    terminal.say(
        f"\nChosen on the fitting half: {chosen.measure}, k={chosen.abstraction.k}, m={chosen.abstraction.m}"
    )
    terminal.say(f"Held out: AUROC {result.auroc:.4f}, balanced accuracy {result.accuracy:.1%}")
    if result.auroc < USELESS:
        terminal.say("That is little or no better than chance, so do not rely on this detector")


def _save(path: Path, result: Detection, record: dict[str, Any], started: float) -> None:
    result.detector.save(path / DETECTOR)
    folder.write_text(path / folder.FLAGS, provenance.flag_file(record, path))
    counts = {"seeds": record["data"]["rows"], "evaluations": result.benign + result.adversarial}
    figures = {name: getattr(result, name) for name in ("auroc", "accuracy", "benign", "adversarial")}
    figures |= {
        "findings": 0,
        "failing_seeds": 0,
        "candidates": [each._asdict() for each in result.candidates],
    }
    seconds = {"total": time.perf_counter() - started}
    folder.write_summary(path, folder.summary("finished", counts | figures, seconds, [], record))


@naming()
@explaining_memory("rows", "profile_rows")
@accepts_plugins
def detect(
    model: Spec,
    data: Data,
    labels: ArrayLike | None = None,
    *,
    profile: Data | None = None,
    adversarial: Any = None,
    out: PathLike | None = None,
    verbose: bool = False,
    **keywords: Unpack[DetectKeywords],
) -> Detection:
    """Fits DeepStellar's detector of adversarial inputs to a recurrent model.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        data: Benign inputs, as `load_data` takes them.
        labels: Their labels, unless the data holds them.
        profile: The training data, which gives the abstraction and the reference traces.
        adversarial: A `Run`, its folder, or inputs. By default an attack's findings on the data.
        out: A new folder to save the run in.
        verbose: Whether to print what the command prints.
        **keywords: The other flags of `jaxcov detect`.

    Returns:
        The `detector`, with its `auroc` and `accuracy` on the half of the inputs that was held out.

    Example:
        >>> model = jaxcov.train("gru", "digits", units=8, epochs=3, learning_rate=0.02)
        >>> result = jaxcov.detect(model, "digits", linf=8, k=2, m=5, references=5)
        >>> 0 <= result.auroc <= 1
        True
    """
    settings: dict[str, Any] = dict(keywords)
    started, terminal, path = (
        time.perf_counter(),
        Terminal(not verbose),
        None if out is None else as_path(out),
    )
    refuse_unknown(split_preprocessing(settings)[1], *GROUPS)
    given = DetectOptions.among(settings)
    if path:
        folder.check_free(path)
    inputs = load_inputs([model], data, labels, settings, white_box_job="detect")
    if adversarial is None:
        inputs.require_varied()
    if inputs.data.layout and inputs.meaning.has_blank:
        raise InputError("detect reads transcripts out to the model, so their sound must be its only input")
    if not (inputs.meaning.single_class or inputs.meaning.has_blank):
        raise InputError(
            f"detect needs a model that gives classes or transcripts, but its task is {inputs.task}"
        )
    if adversarial is not None and (given.attack or attacks.AttackSettings.among(settings).given()):
        raise InputError("give --adversarial, or --attack and its settings, not both")
    attack = (
        "cw" if inputs.meaning.has_blank else "rnntest" if inputs.inferred.domain.kind == TOKENS else "fgsm"
    )
    usual: Any = {
        "references": 5 if inputs.meaning.has_blank else 50,
        "attack": attack if adversarial is None else None,
    }
    options = DetectOptions(**usual | given.given())
    first = bind_criteria(name_grid_criterion(max(options.k), 1, options.layer), inputs.subjects[0])
    source = open_profile(profile, inputs, first, settings)
    if not isinstance(source, Training):
        raise InputError("--profile must be the training data itself, since the references come from it")
    if inputs.meaning.has_blank:
        # So that it is refused before the attack, if at all.
        choose_speaker(evidence.bind_to_data(inputs, source.data), options.speaker)
    messages.print_inputs(terminal, inputs, source)

    result = fit(inputs, source, options, *_gather_adversarial(inputs, adversarial, options, settings, path))
    _report(terminal, result)
    if path:
        own = options.given() | attacks.AttackSettings.among(settings).given()
        if isinstance(adversarial, str | Path):
            own["adversarial"] = str(as_path(adversarial).absolute())
        _save(path, result, provenance.record("detect", inputs, own, source, None, path), started)
        terminal.say(f"Saved in {path}; score new inputs with --detector={path / DETECTOR}")
    return result
