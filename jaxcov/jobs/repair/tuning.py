"""Rounds of searching and training, beside a control that takes the same steps on clean rows."""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from jaxcov.core.errors import InputError
from jaxcov.core.options import NAME, POSITIVE, SEED, number, one_of, option, whole
from jaxcov.core.terminal import Terminal, format_count
from jaxcov.data.dataset import Dataset, Rows, evenly_spaced
from jaxcov.graph.module import Params
from jaxcov.graph.ops.base import FULL_PRECISION, PRECISIONS
from jaxcov.graph.tying import WeightTying
from jaxcov.jobs.repair.rows import take_subset
from jaxcov.jobs.repair.searching import Searcher
from jaxcov.planning.accuracy import SkillOptions
from jaxcov.planning.inputs import Inputs
from jaxcov.search.confirmation import NOT_FINITE
from jaxcov.training.fitting import Trainer, TrainOptions, take_totals
from jaxcov.training.training import targets

_KEPT_ROUNDS = 3  # whose findings are learnt from
_MOST_VALUES = 2**26  # in a round's seeds, by default

_RATES, _TRIAL_STEPS = (5e-4, 5e-5, 5e-6, 5e-7, 5e-8), 6


@dataclass(frozen=True)
class RepairOptions(SkillOptions):
    method: str = option(NAME, "auto", "The search, as generate takes it.")
    rounds: int = option(
        whole(1), 10, "How often to search training seeds, and then learn from the findings."
    )
    round_seeds: int | None = option(
        whole(1), None, "Training seeds searched in a round. By default 4,000, or fewer of large inputs."
    )
    round_evaluations: int | None = option(
        whole(1), None, "The budget of a round's search. By default 15 for each seed."
    )
    epochs: int = option(whole(1), 2, "A round trains on this many findings for each seed that it searched.")
    batch_size: int = option(whole(2), 64, "Rows in one step.")
    finding_share: float = option(
        number("a number between 0 and 1", lambda x: 0 < x < 1), 0.5, "Of a batch. The rest are clean rows."
    )
    learning_rate: float | None = option(
        POSITIVE,
        None,
        "Adam's, at the start. It falls to 0 along a cosine. "
        "By default 0.0005, or less if that ruins the model.",
    )
    precision: str = option(
        one_of(*PRECISIONS), FULL_PRECISION, f"Of the products in training: one of {', '.join(PRECISIONS)}."
    )
    test_seeds: int = option(whole(1), 2000, "The most held-out rows to search from. All count for accuracy.")
    evaluations: int | None = option(
        whole(1), None, "The budget of each of the three held-out searches. By default 100 for each seed."
    )
    seed: int = option(SEED, 0, "Decides every random choice.")


class RoundFindings(NamedTuple):
    x: Rows
    row: Int[np.ndarray, " findings"]  # of the seed in the training data


class Tuned(NamedTuple):
    repaired: Params
    control: Params
    findings: int
    steps: int


class Tuning:
    """Fine-tunes a model and its control. Of the training data in `inputs` it reads the `usable` rows."""

    def __init__(
        self, inputs: Inputs, usable: Int[np.ndarray, " rows"], tying: WeightTying, options: RepairOptions
    ) -> None:
        (self.subject,), self.data, self.domain = inputs.subjects, inputs.data, inputs.inferred.domain
        self.usable, self.options, self.y = usable, options, targets(self.subject, self.data)
        descent = TrainOptions(
            learning_rate=1, schedule="cosine", batch_size=options.batch_size, precision=options.precision
        )
        self.trainer = Trainer(self.subject, self.domain, self.data, descent, tying=tying, inference=True)
        self.learning_rate = options.learning_rate or self._find_safe_rate()
        self.rng, size = np.random.default_rng(options.seed), options.batch_size
        self.seeds = min(options.round_seeds or min(4000, -(-_MOST_VALUES // self.domain.size)), len(usable))
        self.per_batch = min(max(round(size * options.finding_share), 1), size - 1)
        self.steps = -(-options.epochs * self.seeds // self.per_batch)

    def _find_safe_rate(self) -> float:
        """Returns the first rate at which a few steps on clean rows do not ruin the model.

        Adam moves every weight by about the rate, which is far too much for the tiny weights that meet
        inputs of a large scale.
        """
        rows = self.usable[evenly_spaced(len(self.usable), self.options.batch_size)]
        rows = np.resize(rows, self.options.batch_size)
        x, y, trainer = self.domain.view(self.data.take(rows)), self.y[rows], self.trainer
        slack = 0.5 if self.subject.meaning.discrete else 0.25 * float(y.var())
        for rate in _RATES[:-1]:
            state, losses = trainer.init(self.subject.params, self.options.seed), []
            for _ in range(_TRIAL_STEPS):
                (loss, _), state = take_totals(trainer.learn(state, trainer.make_steps([rate], x, rows, y)))
                losses.append(loss)
            first, *later = losses
            if np.median(later) <= 2 * first + slack:
                return rate
        return _RATES[-1]

    def _search(self, search: Searcher, params: Params, rows: Int[np.ndarray, " seeds"]) -> RoundFindings:
        seeds: Dataset = take_subset(self.data, rows)
        budget = self.options.round_evaluations or 15 * len(rows)
        run = search(params, seeds, budget, int(self.rng.integers(2**32)))
        if not run.summary["findings"]:
            return RoundFindings(seeds.take(slice(0)), rows[:0])
        found = run.findings
        kept = self.rng.permutation(np.flatnonzero(found["kind"] != NOT_FINITE))[: 2 * len(rows)]
        return RoundFindings(found["x"][kept], rows[found["seed_row"][kept] - seeds.first_row])

    def _draw(self, count: int, width: int) -> Int[np.ndarray, "steps width"]:
        """Draws each number below `count` equally often, or nearly so."""
        passes = [self.rng.permutation(count) for _ in range(-(-self.steps * width // count))]
        return np.concatenate(passes)[: self.steps * width].reshape(self.steps, width)

    def run(self, search: Searcher, terminal: Terminal) -> Tuned:
        options, trainer, view = self.options, self.trainer, self.domain.view
        state, control = (trainer.init(self.subject.params, options.seed) for _ in range(2))
        order, kept, total = self.rng.permutation(self.usable), deque[RoundFindings](maxlen=_KEPT_ROUNDS), 0
        repaired = self.subject.params
        for index in range(options.rounds):
            seeds = np.sort(order.take(index * self.seeds + np.arange(self.seeds), mode="wrap"))
            if count := len((new := self._search(search, repaired, seeds)).row):
                kept.append(new)
            if not kept:
                raise InputError(
                    f"the search of {format_count(self.seeds, 'training seed')} found nothing to learn from; "
                    "give a larger --linf or --round_evaluations"
                )
            found, total = RoundFindings(*map(np.concatenate, zip(*kept, strict=True))), total + count
            clean = self.usable[self._draw(len(self.usable), options.batch_size - self.per_batch)]
            picked = self._draw(len(found.row), self.per_batch)
            shares = (index + (np.arange(self.steps) + 0.5) / self.steps) / options.rounds
            rates = [self.learning_rate * trainer.get_rate(share) for share in shares]
            with terminal.progress("steps", self.steps) as show:
                for step in range(0, self.steps, trainer.steps_per_call):
                    now = slice(step, step + trainer.steps_per_call)
                    # The control's batch holds the findings' seeds in their place.
                    rows = np.hstack([found.row[picked[now]], clean[now]]).ravel()
                    x, y = view(self.data.take(rows)), self.y[rows]
                    mixed, is_finding = x.copy(), np.arange(len(x)) % options.batch_size < self.per_batch
                    mixed[is_finding] = view(found.x[picked[now].ravel()])
                    state = trainer.learn(state, trainer.make_steps(rates[now], mixed, rows, y))
                    control = trainer.learn(control, trainer.make_steps(rates[now], x, rows, y))
                    show(step, f"round {index + 1}")
            totals, state = take_totals(state)
            repaired, loss = jax.tree.map(np.array, state.params), totals[0] / self.steps
            if not math.isfinite(loss):
                raise InputError(f"the loss is not finite in round {index + 1}; lower --learning_rate")
            terminal.say(
                f"round {index + 1}: {format_count(count, 'finding')} "
                f"from {format_count(self.seeds, 'seed')}, loss {loss:.4g}"
            )
        return Tuned(repaired, jax.device_get(control.params), total, options.rounds * self.steps)
