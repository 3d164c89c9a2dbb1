"""Tiny recurrent models of each kind with seeded random weights, and inputs for them.

Each takes the zoo's sizes as keywords (units, depth, bidirectional, embedding) and any length of input.
"""

import numpy as np

import jaxcov
from jaxcov.core.task_names import CLASSES, REGRESSION
from jaxcov.data.tokens.vocabulary import CHARACTERS, Vocabulary
from jaxcov.graph.zoo.recurrent import RECURRENT, Design, SizeOptions

_WORDS = "the a film plot cast is was not very good bad dull fine and but"
WORDS = Vocabulary(("<pad>", "<unk>", "<eos>", *_WORDS.split()), padding=0, unknown=1, end=2)
LETTERS = Vocabulary(("<pad>", "<unk>", "<eos>", *" abcdefgh"), CHARACTERS, padding=0, unknown=1, end=2)
DIGITS = Vocabulary(("<blank>", "one", "two", "three"), blank=0)
RATE = 8000


def _model(name, shape, outputs, seed, sizes, design, **known):
    family, rng = RECURRENT[name], np.random.default_rng(seed)
    size = SizeOptions(**{"units": 6, "embedding": 4} | sizes)
    graph = family.architecture(design._replace(size=size)).graph(shape, outputs)

    def draw(name, shape):
        """Large enough for the answer to depend on the input."""
        scale = 1 if name == "embeddings" else 0.1 if "bias" in name else 2 / np.sqrt(shape[0])
        return np.float32(rng.normal(size=shape) * scale)

    params = {
        layer: {name: draw(name, weight.shape) for name, weight in weights.items()}
        for layer, weights in graph.weights.items()
    }
    task = family.task or (REGRESSION if design.regression else CLASSES)
    return jaxcov.Model(graph, params, name=name, task=task, any_length=True, **known)


def quick_params(graph, seed):
    """Stands in for `initial_params`, whose random draws take seconds to compile."""
    rng = np.random.default_rng(seed)

    def draw(name, weight):
        if "bias" in name:
            return weight.init(None, weight.shape, "float32")
        return np.float32(rng.normal(size=weight.shape) / np.sqrt(weight.shape[0]))

    return {layer: {n: draw(n, w) for n, w in weights.items()} for layer, weights in graph.weights.items()}


def _reading(vocabulary, **more):
    return Design(tokens=len(vocabulary), padding=vocabulary.padding, **more)


def row_classifier(name="lstm", shape=(8, 8), classes=10, padding=None, seed=0, **sizes):
    """Over steps of features, such as the rows of the digits. `name` is lstm, gru or rnn."""
    return _model(name, shape, classes, seed, sizes, Design(padding=padding))


def text_classifier(name="lstm", length=8, vocabulary=WORDS, seed=0, **sizes):
    return _model(name, (length,), 2, seed, sizes, _reading(vocabulary), vocabulary=vocabulary)


def text_regressor(name="lstm", length=12, vocabulary=LETTERS, seed=0, **sizes):
    design = _reading(vocabulary, regression=True)
    return _model(name, (length,), 1, seed, sizes, design, vocabulary=vocabulary)


def language_model(length=8, vocabulary=WORDS, seed=0, **sizes):
    known = {"vocabulary": vocabulary, "output_vocabulary": vocabulary}
    return _model("language_model", (length,), len(vocabulary), seed, sizes, _reading(vocabulary), **known)


def spell_checker(length=12, vocabulary=LETTERS, seed=0, **sizes):
    known, design = {"vocabulary": vocabulary, "output_vocabulary": vocabulary}, _reading(vocabulary, extra=2)
    return _model("seq2seq", (length,), len(vocabulary), seed, sizes, design, **known)


def recogniser(samples=2048, vocabulary=DIGITS, seed=0, **sizes):
    """One step for each 256 samples."""
    known = {"output_vocabulary": vocabulary, "sample_rate": RATE}
    return _model("ctc", (samples,), len(vocabulary), seed, sizes, Design(sample_rate=RATE), **known)


def _cut(x, rng, least):
    return x * (np.arange(x.shape[1]) < rng.integers(least, x.shape[1] + 1, (len(x), 1)))


def texts(rows, length=8, vocabulary=WORDS, seed=0):
    """Token numbers, from two to `length` in a row, with padding on the right."""
    rng, usable = np.random.default_rng(seed), sorted(set(range(len(vocabulary))) - vocabulary.special)
    return np.int32(_cut(rng.choice(usable, (rows, length)), rng, 2))


def sounds(rows, samples=2048, seed=0):
    """16-bit tones that change every 512 samples, over faint noise, with zeros after the end."""
    rng = np.random.default_rng(seed)
    hertz, loudness = (
        rng.uniform(*limits, (rows, -(-samples // 512))).repeat(512, axis=1)[:, :samples]
        for limits in ((200, 3500), (0, 8000))
    )
    waves = loudness * np.sin(2 * np.pi * hertz.cumsum(axis=1) / RATE) + rng.normal(0, 30, hertz.shape)
    return np.int16(_cut(waves, rng, samples // 3))
