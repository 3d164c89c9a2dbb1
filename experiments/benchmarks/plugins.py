"""Times a plug-in of each role beside its built-in twin, in turns and in one process."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import jaxcov
from experiments.benchmarks.workloads import Files, load_test

_ROUNDS = flags.DEFINE_integer("rounds", 9, "Timed calls of each side.", lower_bound=1)


@jaxcov.as_criterion
def above(values: Any) -> Any:
    return values > 0.5


@jaxcov.as_mutation(repeatable=True)
def lighten(key: Any, x: Any) -> Any:
    return x + jax.random.randint(key, (), -20, 20)


@jaxcov.as_oracle
def relabels(seed_output: Any, output: Any) -> Any:
    return output.argmax() != seed_output.argmax()


@jaxcov.as_scheduler
def evenly(picks: Any, age: Any) -> Any:
    return jnp.ones_like(picks)


@jaxcov.as_constraint
def flat(gradient: Any) -> Any:
    return jnp.full_like(gradient, gradient.mean())


@jaxcov.as_operator
def shake(rng: np.random.RandomState, kernel: np.ndarray) -> np.ndarray:
    count = max(round(kernel.size / 100), 1)
    kernel.flat[rng.randint(kernel.size, size=count)] += rng.normal(0, 0.2, count)
    return kernel


@jaxcov.as_task(like="classes")
def outscored(logits: Any, label: Any) -> Any:
    is_own = jnp.arange(len(logits)) == label
    return jnp.where(is_own, -jnp.inf, logits).max() - jnp.where(is_own, logits, 0).sum()


@jaxcov.as_method
def unguided() -> dict[str, Any]:
    return {"scheduler": "uniform", "guided": False}


def _list_pairs(files: Files) -> Iterator[tuple[str, Callable[[Any], int], Any, Any]]:
    """Yields each role with a job, which returns its evaluations, and the job's two parts."""
    model, trio = jaxcov.load_model(files.lenet5), list(map(jaxcov.load_model, files.trio))
    x, y = load_test(files.mnist, 40_000)

    def search(role: str, models: Any = model, **usual: Any) -> Callable[[Any], int]:
        settings: Any = {"method": "deephunter", "evaluations": 40_000, "criterion": "nc"} | usual
        return lambda part: jaxcov.generate(
            models=models, data=x[:1000], labels=y[:1000], **settings | {role: part}
        ).summary["evaluations"]

    def mutate(part: Any) -> int:
        return jaxcov.mutate(model, x[:1000], y[:1000], operators=part, mutants=250).summary["evaluations"]

    yield "criterion", lambda part: len(x) * len(jaxcov.measure(model, x, part)), "nc_raw:t=0.5", above
    yield "mutation", search("mutations"), "brightness", lighten
    yield "oracle", search("oracle"), "label", relabels
    yield "scheduler", search("scheduler"), "uniform", evenly
    yield (
        "constraint",
        search("constraint", trio, method="deepxplore", step=100, linf=64, steps=10),
        "light",
        flat,
    )
    yield "operator", mutate, "gf", shake
    yield "task", search("task", method="bim", linf=4, step=0.2, steps=20), "classes", outscored
    yield "method", search("method"), "random", unguided


def main(_: list[str]) -> None:
    print(
        "| Role | Built-in twin | Its evaluations a second | The plug-in's | Ratio |\n|---|---|---|---|---|"
    )
    for role, job, twin, plugin in _list_pairs(Files()):
        rates = np.zeros((_ROUNDS.value + 1, 2))
        for turn, side in np.ndindex(rates.shape):
            started = time.perf_counter()
            rates[turn, side] = job((twin, plugin)[side]) / (time.perf_counter() - started)
        theirs, ours = np.median(rates[1:], axis=0)
        print(f"| {role} | `{twin}` | {theirs:,.0f} | {ours:,.0f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    app.run(main)
