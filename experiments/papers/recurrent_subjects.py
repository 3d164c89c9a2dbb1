"""The recurrent subjects, as a sweep's keywords."""

import gzip
import itertools
from typing import Any

import jaxcov
from experiments.assets import ASSETS, MNIST, STELLAR_LSTM, TESTRNN_LSTM
from experiments.papers.driver import Context
from jaxcov.store.folder import write_text

STELLAR, TESTRNN = "DeepStellar's LSTM", "testRNN's LSTM"

_PUBLISHED = {STELLAR: STELLAR_LSTM, TESTRNN: TESTRNN_LSTM}
_SOURCES = {
    "mnist_gru": MNIST,
    "sst2": ASSETS / "data/sst2",
    "ptb": ASSETS / "data/ptb",
    "spelling": ASSETS / "data/ptb",
    "lipophilicity": ASSETS / "data/Lipophilicity.csv",
    "speech": ASSETS / "data/speech/fsdd.npz",
}


def _tiny_language_model(context: Context) -> dict[str, Any]:
    folder = context.out / "subjects"
    model, data = folder / "ptb.safetensors", folder / "ptb"
    if not model.exists():
        for split, lines in {"train": 200, "test": 30}.items():
            with gzip.open(_SOURCES["ptb"] / f"ptb.{split}.txt.gz", "rt", encoding="utf-8") as file:
                write_text(data / f"ptb.{split}.txt", "".join(itertools.islice(file, lines)))
        sizes: dict[str, Any] = {"units": 8, "embedding": 8, "vocabulary_size": 200}
        jaxcov.train("language_model", data, out=model, learning_rate=0.03, **sizes)
    return {"model": model, "data": data}


def subject(context: Context, name: str) -> dict[str, Any]:
    """A recipe's is trained unless the cache has it, which takes minutes. So at smoke `ptb` is a toy."""
    if name in _PUBLISHED:
        return {"model": _PUBLISHED[name], "data": MNIST}
    if (name, context.scale) == ("ptb", "smoke"):
        return _tiny_language_model(context)
    trained = jaxcov.train_recipe(name, _SOURCES[name], verbose=True)
    return {"model": trained.model, "data": trained.data}
