"""The host's side of a fuzzer. It uploads the seeds once, and takes the findings once a round."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, Shaped

from jaxcov.backends import fuzzing
from jaxcov.backends.compiling import on_device
from jaxcov.backends.execution import Execution
from jaxcov.binding.batch_size import default_batch_size
from jaxcov.core.buffers import join_rows, make_zeros, pad_rows, take_rows
from jaxcov.core.errors import InputError
from jaxcov.coverage.tracker import SuiteCoverage
from jaxcov.data.dataset import Dataset
from jaxcov.graph.cost import estimate_work
from jaxcov.search.confirmation import tabulate_answers
from jaxcov.search.driver import Driver, Findings, Round, Snapshot, Take
from jaxcov.search.fuzz.batch import FuzzParts
from jaxcov.search.fuzz.corpus import Entries
from jaxcov.search.fuzz.engine import (
    CHECKING,
    FUZZING,
    ROUND_BATCHES,
    SEEDING,
    FuzzEngine,
    FuzzState,
    Log,
    RoundCounts,
)
from jaxcov.search.fuzz.lineage import Lineage
from jaxcov.search.subwords.texts import RawTexts

_LARGE_BATCH, _LARGE_ROUND = 512, 2**15
_MOST_EVALUATIONS = 2**30  # that one round is allowed, so that 32 bits count them


def _fill_slots(parts: FuzzParts, data: Dataset, capacity: int) -> Entries:
    """Returns the slots of a corpus, with each seed in that of its row."""
    given = parts.oracle.given(data, parts.subjects[0].graph.outputs)

    def encode(start: int, x: np.ndarray) -> Entries:
        rows = np.arange(start, start + len(x), dtype=np.int32)
        return Entries(parts.mutator.encode(parts.domain, x), take_rows(given, rows), rows)

    first, limit = encode(0, data.take(slice(1))), fuzzing.limit_corpus_bytes()
    if capacity * sum(leaf.nbytes for leaf in jax.tree.leaves(first)) > limit:
        raise InputError(
            f"the corpus would take more than {limit / 2**30:.3g} GiB; "
            "give fewer --rows, or a smaller --corpus_size"
        )
    slots = make_zeros(first, capacity)
    for first_row, x in data.chunks():
        start = first_row - data.first_row
        for leaf, rows in zip(*map(jax.tree.leaves, (slots, encode(start, x))), strict=True):
            leaf[start : start + len(x)] = rows
    return slots


def _choose_round_length(done: int, batch_size: int) -> int:
    """Returns the evaluations of the next round: few at first, for the plot's sake, and then many, for speed.

    Large batches are meant for a fast device, beside which the host's few milliseconds for a round count.
    """
    least = max(4, _LARGE_ROUND // batch_size if batch_size >= _LARGE_BATCH else 0)
    return min(max(done // 4, least * batch_size), ROUND_BATCHES * batch_size)


class FuzzDriver(Driver):
    """Keeps the coverage in `tracker`. `check_seeds` serves until `run` queues the seeds."""

    counts = RoundCounts._fields

    def __init__(
        self, parts: FuzzParts, tracker: SuiteCoverage, data: Dataset, seed: int, execution: Execution
    ) -> None:
        self.parts, self.tracker, self.data, self._raw = parts, tracker, data, RawTexts.of(data)
        layout = parts.scheduler.layout(execution.batch_size)
        slots = _fill_slots(parts, data, len(data) + max(parts.capacity, 2 * layout.batch_size))
        work = estimate_work(*(subject.graph for subject in parts.subjects))
        piece_size = fuzzing.choose_piece_size(layout.batch_size, work)
        model_rows = fuzzing.choose_model_rows(
            piece_size, default_batch_size(parts.subjects, gradients=False)
        )
        lowered = [subject.lowered(model_rows, gradients=False) for subject in parts.subjects]
        engine = FuzzEngine(
            parts.replace(subjects=lowered),
            tracker.criteria,
            data.take_fixed(slice(None)),
            layout,
            execution.shards,
            piece_size,
            model_rows,
            at_once=fuzzing.mutates_at_once() or parts.mutator.side_by_side,
        )
        self.engine = on_device(engine)
        key = np.random.SeedSequence(seed).generate_state(1)[0]
        state = self.engine.init(key, slots, len(data), jax.device_get(tracker.states))
        self.loop = execution.make_loop(self.engine, state)
        self.loop.compile()
        self._done = 0  # evaluations in the rounds so far
        self._lineage, self._suite = Lineage(parts.mutator.names), [make_zeros(slots, 0)]

    @property
    def state(self) -> FuzzState:
        return self.loop.shared

    def progress(self, evaluations: int | None) -> tuple[str, int | None]:
        return "mutants", evaluations

    def _start_feed(self, phase: np.int32, rows: Int[np.ndarray, " n"]) -> None:
        padded, zero = pad_rows(rows.astype(np.int32), len(self.data)), np.int32(0)
        feed = self.state.feed._replace(rows=padded, size=np.int32(len(rows)), dealt=zero, absorbed=zero)
        self.loop.shared = self.state._replace(phase=phase, feed=feed)

    def _finish_feed(self, stop: Callable[[], bool] = lambda: False) -> bool:
        """Runs the seeds of the feed, and tells whether it got through all of them."""
        while True:
            if self.loop.run():
                if np.equal(*jax.device_get((self.state.feed.absorbed, self.state.feed.size))):
                    return True
                self.loop.shared = self.engine.reserve(self.state)
            if stop():
                return False

    def check_seeds(
        self, rows: Int[np.ndarray, " n"]
    ) -> tuple[Shaped[np.ndarray, "n models ..."], list[np.ndarray]]:
        with self.loop:
            self._start_feed(CHECKING, rows)
            self._finish_feed()
        feed = jax.device_get(self.state.feed)
        return feed.answers[rows], [feed.finite_neurons[rows]]

    def _take_round(self, evaluations: float) -> Round:
        """Empties the log, and lets the engine start the next round of a run with that many `evaluations`."""
        state, parts = self.state, self.parts
        counts = RoundCounts(*jax.device_get(state.log.counts).tolist())
        (mutants, answers, finite), findings = state.log.findings.drain()
        queued, lineage = state.log.lineage.drain()
        suite = state.log.suite
        if suite is not None:
            tests, suite = suite.drain()
            self._suite.append(tests)
        self._lineage.add_seeds(counts.seeds - counts.already_failing)
        self._lineage.add(*queued)
        self._done += counts.evaluations

        budget = min(evaluations - self._done, _MOST_EVALUATIONS)
        due = min(_choose_round_length(self._done, self.engine.layout.batch_size), budget)
        log = Log(np.array(RoundCounts(), np.int32), findings, lineage, suite)
        state = state._replace(log=log, budget=np.int32(budget), due=np.int32(due))
        self.loop.shared = self.engine.reserve(state)
        self.tracker.states = self.state.coverage

        genomes, expected, root = mutants.entries
        seeds = self.data.take(root)
        columns: Findings = parts.mutator.columns(parts.domain, genomes, seeds)
        columns |= parts.mutator.distances(parts.domain, seeds, columns["x"]) | {
            "seed_row": self.data.first_row + root.astype(int),
            **tabulate_answers(parts.oracle, expected, answers, finite),
            "parent": mutants.parent,
            "mutation": self._lineage.names[mutants.mutation],
        }
        tally = Counter(counts._asdict())
        if self._raw:  # tokens that no text gives are no finding
            written, real = self._raw.confirm(root, columns["x"], {})
            columns, lost = take_rows(columns | written, real), int((~real).sum())
            tally.update(findings=-lost, unconfirmed=lost)
        return Round(columns, tally, self._lineage.report(columns["parent"]))

    def run(
        self, evaluations: float = math.inf, stop: Callable[[int], bool] = lambda _: False
    ) -> Iterator[Round]:
        """Fuzzes until no evaluation or no parent is left, or `stop(evaluations done)` says so.

        The first round is that of the seeds alone.
        """
        with self.loop as loop:
            if (phase := jax.device_get(self.state.phase)) == CHECKING:
                self._start_feed(SEEDING, np.arange(len(self.data)))
            if phase != FUZZING:
                complete = self._finish_feed(lambda: stop(0))
                corpus = self.state.corpus._replace(seeds=jax.device_get(self.state.corpus.queued).copy())
                loop.shared = self.state._replace(phase=FUZZING, corpus=corpus)
                yield self._take_round(evaluations)
                if not complete:
                    return
            while self._done < evaluations and not self.exhausted:
                if stop(self._done + self._count_unreported()):
                    if self._count_unreported():
                        yield self._take_round(evaluations)
                    return
                if loop.run():
                    self.exhausted = bool(self.engine.is_exhausted(jax.device_get(self.state.barren)))
                    if self._count_unreported():
                        yield self._take_round(evaluations)

    def _count_unreported(self) -> int:
        return int(RoundCounts(*jax.device_get(self.state.log.counts)).evaluations)

    def snapshot(self) -> Snapshot:
        return {"fuzzer": [(self.loop.snapshot(), self._done, self._lineage.rows, join_rows(self._suite))]}

    def restore(self, take: Take) -> None:
        ((state, done, self._lineage.rows, suite),) = take("fuzzer", self.snapshot()["fuzzer"][0])
        self.loop.restore(state)
        self._done, self._suite, self.tracker.states = int(done), [suite], self.state.coverage

    def describe(self, *, ended: bool) -> dict[str, Any]:
        """Counts the seeds that have had mutants judged, and those that have not."""
        if not ended:
            return {}
        mutated, seeds = jax.device_get((self.state.mutated, self.state.corpus.seeds))
        changed = int(mutated[:seeds].sum())
        return {"changed": changed, "never_mutated": int(seeds) - changed}

    def corpus(self) -> dict[str, np.ndarray]:
        """Returns the queue or, if every test counts, those that met a new condition, each input once."""
        parts = self.parts
        held = (
            join_rows(self._suite) if parts.every_test else jax.device_get(self.state.corpus).list_entries()
        )
        genomes, expected, root = held
        rows = np.ascontiguousarray(parts.mutator.identity(genomes))
        first = np.sort(np.unique(rows.view(f"V{rows.itemsize * rows.shape[1]}"), return_index=True)[1])
        like, pieces = self.data.take(slice(0)), np.array_split(first, 1 + rows.size // 2**22)
        x = [parts.mutator.columns(parts.domain, take_rows(genomes, piece), like)["x"] for piece in pieces]
        return {
            "x": np.concatenate(x),
            "y": parts.oracle.columns(expected)["expected"][first],
            "seed_row": self.data.first_row + root[first].astype(int),
        }
