"""A plug-in of each role, as a function and as a class, and a model whose answers can be worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxcov
from jaxcov import parts
from tests.toys import dense_model

_RNG = np.random.default_rng(0)
KERNELS = _RNG.normal(size=(64, 12)) / 2, _RNG.normal(size=(12, 4))
IMAGES = (255 * _RNG.random((30, 8, 8)) ** 4).astype(np.uint8)


def make_model(last=KERNELS[1], head="softmax"):
    return dense_model((KERNELS[0], np.zeros(12), "relu"), (last, np.zeros(4), head), shape=(8, 8, 1))


def hidden(x):
    return np.maximum(x.reshape(len(x), -1) / 255 @ KERNELS[0], 0)


def logits(x, last=KERNELS[1]):
    return hidden(x) @ last


def outputs(x):
    shares = np.exp(logits(x))
    return shares / shares.sum(axis=1, keepdims=True)


@jaxcov.as_criterion
def bright(values, t=0.5):
    """Neurons above t."""
    return values > t


class Winners(jaxcov.Criterion):
    k: int = 1

    def init(self):
        return np.zeros(self.neurons, bool)

    def update(self, state, seen, counts):
        new = (seen >= jax.lax.top_k(seen, self.k)[0][:, -1:]) & counts[:, None] & ~state[None]
        return state | new.any(axis=0), (new & (new.cumsum(axis=0) == 1)).any(axis=1)

    def value(self, state, name=""):
        return jaxcov.Coverage(name, int(state.sum()), self.neurons)


@jaxcov.as_mutation
def roll(key, x):
    return jnp.roll(x, jax.random.randint(key, (), -4, 5), axis=1)


class Speckle(jaxcov.Mutation):
    repeatable = True
    size: float = 20.0

    def __call__(self, key, x):
        return x + self.size * jax.random.uniform(key, x.shape, minval=-1)


@jaxcov.as_oracle
def drifts(seed_output, output):
    return jnp.abs(output - seed_output).max() > 0.2


class Wakes(jaxcov.Oracle):
    """The first neuron has risen by 0.5."""

    def own(self, traces):
        return traces[0].neurons()[:, 0]

    def disagree(self, traces, margin, expected):
        return self.own(traces) - expected > 0.5 + margin


@jaxcov.as_constraint
def top_rows(gradient):
    return gradient.at[2:].set(0)


class Darken(jaxcov.Constraint):
    def direction(self, domain, gradient, bits):
        return jnp.minimum(gradient, 0)

    def allows(self, domain, seed, moved, slack):
        return moved <= 0


@jaxcov.as_scheduler
def rare(picks, age):
    return 1 / (1 + picks)


class Oldest(jaxcov.Scheduler):
    def pick(self, state, corpus, key, wanted):
        return state, corpus.at(jnp.zeros(len(wanted), jnp.int32)), wanted


@jaxcov.as_operator
def prune(rng, kernel):
    """Pruning."""
    return kernel * (rng.rand(*kernel.shape) > 0.1)


class ShiftBias(jaxcov.Operator):
    def mutate(self, rng, layers, turn):
        return {"d1": {"bias": layers["d1"]["bias"] + np.eye(4)[turn % 4]}}


@jaxcov.as_task(like="classes")
def top2(scores, label):
    return jnp.sort(scores.at[label].set(-jnp.inf))[-2] - scores[label]


class Falls(parts.Regression):
    def rivals(self, outputs):
        return outputs

    def margins(self, trace, expected, max_gap):
        return expected - trace.output - 0.5


@jaxcov.as_method(base="deephunter")
def rolling(level=0.3):
    return {"criterion": f"bright:t={level}", "mutations": [roll], "evaluations": 300}


class Steps(jaxcov.Method):
    settings = parts.GradientSettings

    def compose(self, context, given):
        s = given.within({"criterion": "nc", "step": 4, "linf": 16, "steps": 10})
        own = (
            parts.Loss(context.subjects[0].meaning),
            parts.Sign(s.step, s.linf),
            parts.changed_answer(context, 0),
        )
        return parts.GradientSearch(context.subjects, context.domain, *own, s.steps), s
