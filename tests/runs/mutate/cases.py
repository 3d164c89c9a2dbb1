"""Models and data for `mutate`, and the errors of a mutant that is run plainly."""

import numpy as np

import jaxcov
from tests.toys import dense_model

# It votes for the larger of two values, through a hidden layer that repeats them.
ECHO = dense_model((np.eye(2), [0, 0], "relu"), (np.eye(2), [0, 0], "softmax"))
X, Y = np.float32([[3, 1], [2, 1], [1, 2], [1, 3], [1, 4], [5, 1]]), np.array([0, 0, 1, 1, 1, 1])


def plain_errors(run, name, x, y, right):
    logits = jaxcov.load_mutant(run, name).logits(x)
    return np.bincount(y[(logits.argmax(axis=1) != y) & right], minlength=logits.shape[1])


def blobs(rows, seed):
    rng = np.random.default_rng(seed)
    y = np.arange(rows) % 3
    return np.float32(2.5 * np.eye(3, 4)[y] + rng.normal(size=(rows, 4))), y
