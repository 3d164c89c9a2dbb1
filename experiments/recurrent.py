"""What the recurrent methods find, beside their baselines: python -m experiments.recurrent [--jobs=detect]

The first run trains the subjects, which takes about 20 minutes. Every finding is replayed.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

import jaxcov
from experiments.assets import ASSETS, MNIST, STELLAR_LSTM, TESTRNN_LSTM
from experiments.benchmarks.harness import begin, print_row

_SOURCES = {
    "mnist_lstm": MNIST,
    "mnist_gru": MNIST,
    "sst2": ASSETS / "data/sst2",
    "ptb": ASSETS / "data/ptb",
    "spelling": ASSETS / "data/ptb",
    "lipophilicity": ASSETS / "data/Lipophilicity.csv",
    "speech": ASSETS / "data/speech/fsdd.npz",
}
_PUBLISHED = {"DeepStellar's LSTM": STELLAR_LSTM, "testRNN's LSTM": TESTRNN_LSTM}

_JOBS = flags.DEFINE_list("jobs", ["deepstellar", "testrnn", "rnntest", "detect"], "The jobs to run.")
_SUBJECTS = flags.DEFINE_list("subjects", [], "Only these subjects.")


def _subject(name: str) -> tuple[Any, Any]:
    return (_PUBLISHED[name], MNIST) if name in _PUBLISHED else jaxcov.train_recipe(name, _SOURCES[name])[:2]


def _chosen(*names: str) -> list[str]:
    return [name for name in names if name in (_SUBJECTS.value or names)]


def _run(method: str, name: str, **settings: Any) -> dict[str, Any]:
    settings |= {"window": 10} if name == "ptb" else {}
    with tempfile.TemporaryDirectory() as folder:
        run = jaxcov.generate(method, *_subject(name), out=Path(folder, "run"), **settings)
        if not jaxcov.replay(run).ok:
            raise RuntimeError(f"a finding of {method} on {name} does not replay")
    return run.summary


def _fuzzers(method: str, names: Sequence[str], variants: dict[str, dict[str, Any]], shown: slice) -> None:
    for name in _chosen(*names):
        for label, own in variants.items():
            if label == "gradient" and "mnist" not in name and name not in _PUBLISHED:
                continue
            budget = {"rows": "0:100", "profile_rows": "0:2000", "evaluations": 20_000}
            run = _run(method, name, **budget, **own)
            covered = ", ".join(f"{result['value']:.1%}" for result in run["coverage"][shown])
            found = f"{run['findings']:,} / {run['failing_seeds']} of {run['seeds'] - run['already_failing']}"
            print_row([method, name, label, f"{found} in {run['evaluations']:,}; coverage {covered}"])


def _deepstellar() -> None:
    variants: dict[str, dict[str, Any]] = {
        "guided": {},
        **{b: {"baseline": b} for b in ("random", "seeds", "deeptest")},
    }
    _fuzzers(
        "deepstellar",
        ["DeepStellar's LSTM", "mnist_lstm", "mnist_gru", "sst2", "speech"],
        variants,
        slice(-2, None),
    )


def _testrnn() -> None:
    variants = {name: {"generation": name} for name in ("targeted", "random", "gradient")}
    _fuzzers(
        "testrnn",
        ["testRNN's LSTM", "mnist_lstm", "mnist_gru", "sst2", "lipophilicity"],
        variants,
        slice(None),
    )


def _rnntest() -> None:
    variants: dict[str, dict[str, Any]] = {
        name: {"orientation": name} for name in ("inconsistency", "cost", "boundary")
    }
    variants |= {"unguided": {"guided": False}}
    once = {
        f"{label}, one try": variants[label] | {"retry": False} for label in ("inconsistency", "unguided")
    }
    for name in _chosen("testRNN's LSTM", "sst2", "ptb", "spelling", "speech"):
        for label, own in (variants | (once if name in ("sst2", "ptb", "spelling") else {})).items():
            run = _run("rnntest", name, rows="0:300", **own)
            found = f"{run['findings']} of {run['seeds'] - run['already_failing']} in {run['evaluations']:,}"
            quality = (
                f"{key} {pair['seeds']:.3g} to {pair['tests']:.3g}"
                for key, pair in run.get("quality", {}).items()
            )
            print_row(["rnntest", name, label, "; ".join([found, f"{run['changed']} changed", *quality])])


def _detect() -> None:
    for name in _chosen("DeepStellar's LSTM", "mnist_lstm", "mnist_gru", "speech"):
        for attack in ("cw",) if name == "speech" else ("fgsm", "bim", "deepfool"):
            result = jaxcov.detect(
                *_subject(name), attack=attack, rows="0:200" if name == "speech" else "0:3000"
            )
            grid = result.detector.abstraction
            chosen = f"{result.detector.measure} at ({grid.k}, {grid.m})"
            sizes = f"{result.benign:,} benign, {result.adversarial:,} adversarial"
            print_row(["detect", name, attack, f"AUROC {result.auroc:.4f}; {chosen}; {sizes}"])


def main(argv: Sequence[str]) -> None:
    jobs = {"deepstellar": _deepstellar, "testrnn": _testrnn, "rnntest": _rnntest, "detect": _detect}
    begin(argv, _JOBS.value, jobs, ("method", "subject", "variant", "result"))
    for name in _JOBS.value:
        jobs[name]()


if __name__ == "__main__":
    app.run(main)
