"""The fuzz engine: keeps a fixed number of batches under way, and takes their results in the order sent.

So a batch's parents come from the corpus as it stood `round_size` mutants earlier, however many threads
there are. With a round of one parent's mutants it is the papers' loop.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, Shaped

from jaxcov.backends import mesh
from jaxcov.backends.compiling import backend, compile_all, kernel, on_device
from jaxcov.binding.bound_model import default_batch_size
from jaxcov.core.buffers import join_rows, make_zeros, pad_rows, take_rows
from jaxcov.core.errors import InputError
from jaxcov.coverage import keyset
from jaxcov.coverage.tracker import CoverageTracker
from jaxcov.data.dataset import Dataset
from jaxcov.search.confirmation import answered
from jaxcov.search.driver import Driver, Findings, Round, Snapshot, Take
from jaxcov.search.fuzz import step
from jaxcov.search.fuzz.assessing import Assessor, choose_piece_size
from jaxcov.search.fuzz.corpus import Corpus, Entries
from jaxcov.search.fuzz.lineage import Lineage
from jaxcov.search.fuzz.step import Assessment, Fuzz, FuzzState, Mutants, Picks

COUNTS = ("seeds", "evaluations", "findings", "not_finite", "already_failing", "duplicates", "queued")

MAX_BYTES = 2**32  # of the corpus
_MOST_BATCHES = 64  # under way
_BARREN = 64  # batches in a row without a valid mutant, after which nothing is left to try
_HELD_BYTES = 2**25  # of findings, before they are reported


def _lanes(fuzz: Fuzz) -> int:
    """A batch costs three calls, so where inputs are cheap it pays to overfill the cache a little."""
    lanes = default_batch_size(fuzz.subjects[:1], gradients=False)
    cheap = backend() == "cpu" and lanes >= 48 and not fuzz.subjects[0].graph.recurrent
    return min(2 * lanes, 384) if cheap else lanes


def default_round_size(fuzz: Fuzz) -> int:
    """Four batches. No device has a say in it."""
    return 4 * fuzz.scheduler.layout(_lanes(fuzz)).lanes


class FuzzEngine(Driver):
    """Compiles a fuzzer when it is made. It keeps the coverage in `meter`."""

    counts = COUNTS

    def __init__(self, fuzz: Fuzz, meter: CoverageTracker, data: Dataset, seed: int, round_size: int) -> None:
        lanes = min(_lanes(fuzz), max(round_size // 4, 1))
        layout = fuzz.scheduler.layout(lanes)
        self.parts, self.meter, self.data, self.lanes = fuzz, meter, data, layout.lanes
        self.batches = min(max(round_size // layout.lanes, 1), _MOST_BATCHES)
        self.lineage = Lineage(fuzz.mutator.names)
        self._given = fuzz.oracle.given(data, fuzz.subjects[0].graph.outputs)
        self._nothing, capacity = self._seeds(np.arange(0)), len(data) + max(fuzz.capacity, 2 * layout.lanes)
        self._row_bytes = sum(part[0].nbytes for part in jax.tree.leaves(self._nothing))
        if capacity * sum(part[0].nbytes for part in jax.tree.leaves(self._nothing.entries)) > MAX_BYTES:
            raise InputError(
                f"the corpus would take more than {MAX_BYTES >> 30} GiB; "
                "give fewer --rows, or a smaller --corpus_size"
            )
        self._piece = choose_piece_size(fuzz, self.lanes)
        subjects = [subject.lowered(self._piece, gradients=False) for subject in fuzz.subjects]
        at_once = backend() != "cpu" or fuzz.mutator.side_by_side
        self.fuzz = on_device(fuzz.replace(subjects=subjects, layout=layout, side_by_side=at_once))
        self._light = self.fuzz.replace(subjects=())  # each argument adds to the cost of a call
        corpus = Corpus.empty(self._nothing.entries, capacity)
        key = np.random.SeedSequence(seed).generate_state(1)[0]
        schedule = fuzz.scheduler.init(
            capacity, [getattr(c, "size", 0) for c in meter.criteria if c.targeted]
        )
        self._suite = [take_rows(self._nothing.entries, slice(0))]
        self.state = on_device(FuzzState(corpus, schedule, meter.states, keyset.empty(), key))
        self._assess = Assessor(self.fuzz, meter.criteria, self._nothing, self._piece)
        self._mutate = mesh.Batched(step.mutate, self._light)
        self._blank = self._assess.blank
        blank = self._nothing, self._blank, np.int32(0), np.False_
        advance = kernel(step.advance, donate=(2,)).lower(self._light, meter.criteria, self.state, *blank)
        self._no_picks: Picks = make_zeros(advance.out_info[2])
        self._mutate.lower(self._no_picks)
        compile_all(self._mutate.compile, self._assess.compile, advance.compile)
        self.exhausted, self._done, self._barren = False, 0, 0
        self._flying: list[Picks] = []
        self._none = self._failures(self._nothing, self._blank, slice(0))
        self._held, self._counts = [self._none], Counter[str]()  # since the last round

    def _seeds(self, rows: Int[np.ndarray, " b"]) -> Mutants:
        genomes = self.parts.mutator.encode(self.parts.domain, self.data.take(rows))
        zeros = np.zeros(len(rows), np.int32)
        seeds = Mutants(
            Entries(genomes, take_rows(self._given, rows), rows.astype(np.int32)),
            zeros - 1,
            zeros,
            zeros == 0,
        )
        return pad_rows(seeds, self.lanes)

    def _bred(self, picks: Sequence[Picks]) -> list[tuple[Mutants, Assessment]]:
        return self._assess(self._mutate((own,) for own in picks))

    def _over(self, rows: Int[np.ndarray, " n"]) -> Iterator[tuple[Mutants, Assessment]]:
        parts = np.split(rows, range(self._piece, len(rows), self._piece))
        return mesh.spread(lambda some: self._assess(list(map(self._seeds, some))), parts)

    def progress(self, evaluations: int | None) -> tuple[str, int | None]:
        """What `run` counts as done, and how many there will be."""
        return "mutants", evaluations

    def counted(self, rows: Int[np.ndarray, " n"]) -> list[np.ndarray]:
        """Flags the rows whose neurons are finite, for each model whose coverage is measured."""
        return [np.concatenate([np.asarray(found.counts)[seeds.valid] for seeds, found in self._over(rows)])]

    def answers(self, rows: Int[np.ndarray, " n"]) -> Shaped[np.ndarray, "n models ..."]:
        return np.concatenate([np.asarray(found.answers)[seeds.valid] for seeds, found in self._over(rows)])

    def _advance(
        self, mutants: Mutants, found: Assessment, budget: float, picking: bool
    ) -> tuple[Any, Picks]:
        criteria, state = self.meter.criteria, self.state
        coverage = [c.reserve(own, self.lanes) for c, own in zip(criteria, state.coverage, strict=True)]
        state = state._replace(coverage=coverage, failures=keyset.reserve(state.failures, self.lanes))
        self.state, report, picks = kernel(step.advance, donate=(2,))(
            self._light, criteria, state, mutants, found, np.int32(min(budget, self.lanes)), np.bool_(picking)
        )
        self.meter.states, report = self.state.coverage, jax.tree.map(np.asarray, report)
        self.lineage.add(np.asarray(mutants.parent)[report.kept], np.asarray(mutants.mutation)[report.kept])
        if self.parts.every_test and report.novel.any():
            self._suite.append(jax.tree.map(lambda part: np.asarray(part)[report.novel], mutants.entries))
        return report, picks

    def _failures(self, mutants: Mutants, found: Assessment, rows: Any) -> Any:
        return jax.tree.map(lambda part: np.asarray(part)[rows], (mutants, found.answers, found.finite))

    def _round(self) -> Round:
        (mutants, answers, finite), counts, fuzz = join_rows(self._held), self._counts, self.parts
        self._held, self._counts = [self._none], Counter()
        genomes, expected, root = mutants.entries
        seeds = self.data.take(root)
        columns: Findings = fuzz.mutator.columns(fuzz.domain, genomes, seeds)
        columns |= fuzz.domain.distances(seeds, columns["x"]) | {
            "seed_row": self.data.first_row + root.astype(int),
            **answered(fuzz.oracle, expected, answers, finite),
            "parent": mutants.parent,
            "mutation": self.lineage.names[mutants.mutation],
        }
        counts.update(not_finite=int((~finite).sum()))
        return Round(columns, counts, self.lineage.report(mutants.parent))

    def snapshot(self) -> Snapshot:
        """Valid while `run` asks whether to stop. A batch under way is kept as its parents."""
        return {
            "state": [
                (
                    self.state,
                    self.lineage.rows,
                    self._done,
                    self._barren,
                    [self._counts[name] for name in COUNTS],
                )
            ],
            "flying": self._flying,
            "held": self._held,
            "suite": [join_rows(self._suite)],
        }

    def restore(self, take: Take) -> None:
        ((state, rows, done, barren, counts),) = take("state", self.snapshot()["state"][0])
        self.state, self._done, self._barren = on_device(state), int(done), int(barren)
        self.meter.states = self.state.coverage
        self._counts = Counter(dict(zip(COUNTS, map(int, counts), strict=True)))
        self.lineage.rows = rows
        self._flying, self._held = take("flying", self._no_picks), take("held", self._none)
        self._suite = take("suite", self._suite[0])

    def _add_seeds(self, stop: Callable[[], bool]) -> bool:
        """Adds the seeds that the corpus still lacks, and tells whether it got through all of them."""
        counts, rows, stopped = self._counts, len(self.data), False
        for seeds, found in self._over(np.arange(counts["seeds"], rows)):
            self._advance(seeds, found, 0, picking=False)
            counts["seeds"] += int(np.count_nonzero(seeds.valid))
            if stopped := counts["seeds"] < rows and stop():
                break
        corpus, queued = self.state.corpus, int(self.state.corpus.queued)
        self.state = self.state._replace(corpus=corpus._replace(seeds=jax.device_put(np.int32(queued))))
        counts["already_failing"] = counts["seeds"] - queued
        return not stopped

    def _due(self) -> bool:
        """Whether a round ends: often at first, for the sake of the plot, and then seldom, for the speed."""
        enough = min(max(self._done // 4, 4 * self.lanes), 512 * self.lanes)
        return (
            self._counts["evaluations"] >= enough or self._counts["findings"] * self._row_bytes > _HELD_BYTES
        )

    def run(
        self, evaluations: float = math.inf, stop: Callable[[int], bool] = lambda _: False
    ) -> Iterator[Round]:
        """Fuzzes until no evaluation or no parent is left, or `stop(evaluations done)` says so.

        The first round is that of the seeds alone.
        """
        if not self._flying:
            complete = self._add_seeds(lambda: stop(0))
            yield self._round()
            if not complete:
                return
            self._flying = [
                self._advance(self._nothing, self._blank, 0, picking=True)[1] for _ in range(self.batches)
            ]
        with mesh.queue(self._bred, self._assess.halt) as flying:
            for picks in self._flying:
                flying.send(picks)
            self._flying = flying.items
            while self._done < evaluations and self._barren < _BARREN + self.batches and not stop(self._done):
                if flying.wait(lambda: stop(self._done)):
                    break
                mutants, found = cast(Any, flying.take())
                report, picks = self._advance(mutants, found, evaluations - self._done, picking=True)
                flying.send(picks)
                counted, kept, failed, new = (int(np.count_nonzero(flags)) for flags in report[:4])
                self._done, self._barren = self._done + counted, (self._barren + 1) * (counted == 0)
                self._counts.update(evaluations=counted, queued=kept, findings=new, duplicates=failed - new)
                if new:
                    self._held.append(self._failures(mutants, found, np.flatnonzero(report.new_failure)))
                if self._due():
                    yield self._round()
        self.exhausted = self._barren >= _BARREN
        if self._counts["evaluations"]:
            yield self._round()

    def describe(self, *, ended: bool) -> dict[str, Any]:
        """Counts the seeds that have had mutants judged, and those that have not."""
        if not ended:
            return {}
        corpus = self.state.corpus
        picks = np.array(corpus.picks[: int(corpus.seeds)])
        for unjudged in self._flying:
            ids = np.asarray(unjudged.ids)[np.asarray(unjudged.quotas) > 0]
            np.subtract.at(picks, ids[ids < len(picks)], 1)
        return {"changed": int((picks > 0).sum()), "never_mutated": int((picks <= 0).sum())}

    def corpus(self) -> dict[str, np.ndarray]:
        """A suite, each input once: the queue or, if every test counts, those that met a new condition."""
        corpus, fuzz = self.state.corpus, self.parts
        if fuzz.every_test:
            genomes, expected, root = join_rows(self._suite)
        else:
            genomes, expected, root = jax.device_get(corpus.get(corpus.at(jnp.arange(corpus.size))))
        rows = np.ascontiguousarray(fuzz.mutator.identity(genomes))
        first = np.sort(np.unique(rows.view(f"V{rows.itemsize * rows.shape[1]}"), return_index=True)[1])
        like, parts = self.data.take(slice(0)), np.array_split(first, 1 + rows.size // 2**22)
        x = [fuzz.mutator.columns(fuzz.domain, take_rows(genomes, part), like)["x"] for part in parts]
        return {
            "x": np.concatenate(x),
            "y": fuzz.oracle.columns(expected)["expected"][first],
            "seed_row": self.data.first_row + root[first].astype(int),
        }
