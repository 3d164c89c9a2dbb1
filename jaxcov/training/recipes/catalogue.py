"""The recipes. All that is stated here goes into the hash under which a result is cached."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from jaxcov.training.recipes import derived


class Recipe(NamedTuple):
    model: str
    settings: Mapping[str, Any]  # of `train`
    # Given the source, a folder and a random generator, it writes the data to train and score on.
    derive: partial[None] | None = None
    revision: int = 1  # raised when a change of code should have it trained anew


def _cosine(**settings: Any) -> dict[str, Any]:
    return {"schedule": "cosine", **settings}


_MNIST = _cosine(epochs=6, learning_rate=5e-3)

RECIPES = {
    "mnist_lstm": Recipe("lstm", _MNIST),
    "mnist_gru": Recipe("gru", _MNIST),
    "sst2": Recipe(
        "lstm", _cosine(epochs=4, batch_size=32, learning_rate=3e-3, dropout=0.5, vocabulary_size=8000)
    ),
    "ptb": Recipe(
        "language_model",
        _cosine(epochs=3, batch_size=48, learning_rate=6e-3, window=20, sampled_tokens=64)
        | {"units": 200, "depth": 2, "embedding": 200, "dropout": 0.1},
    ),
    "spelling": Recipe(
        "seq2seq",
        _cosine(epochs=1, learning_rate=8e-3, tokens="characters", embedding=32),
        partial(derived.typos, words=1000, longest=32, copies=2),
    ),
    "lipophilicity": Recipe(
        "lstm",
        _cosine(epochs=30, batch_size=32, learning_rate=5e-3, tokens="characters", embedding=32, dropout=0.2),
        partial(derived.molecules, longest=80),
    ),
    "speech": Recipe(
        "ctc",
        _cosine(epochs=12, batch_size=16, learning_rate=4e-3, tokens="words", dropout=0.15),
        partial(derived.digit_strings, train=3000, test=300, seconds=1.8),
    ),
}
