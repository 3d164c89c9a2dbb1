"""A whole job that needs no download: train three small networks, and make them disagree."""

from concurrent.futures import ThreadPoolExecutor

from jaxcov.core.files import PathLike, as_path
from jaxcov.core.terminal import Terminal
from jaxcov.data.loading import load_data
from jaxcov.graph.model import Model
from jaxcov.jobs.generate import generate
from jaxcov.store.folder import Run, check_free
from jaxcov.training.training import train

_ARCHITECTURES = ("lenet1", "lenet4", "lenet5")


def demo(out: PathLike, seed: int = 0, *, verbose: bool = False) -> Run:
    """Trains DeepXplore's three LeNets on scikit-learn's digits and searches from the test rows."""
    check_free(as_path(out))
    Terminal(not verbose).say(f"Training {', '.join(_ARCHITECTURES)} on scikit-learn's 8×8 digits ...")
    digits = load_data("named:digits", split="train")

    def fit(architecture: str) -> Model:
        return train(architecture, digits, epochs=30, learning_rate=3e-3, seed=seed)

    with ThreadPoolExecutor() as pool:
        models = list(pool.map(fit, _ARCHITECTURES))
    return generate(
        "deepxplore",
        models,
        "named:digits",
        split="test",
        constraint="occl",
        seed=seed,
        out=out,
        verbose=verbose,
    )
