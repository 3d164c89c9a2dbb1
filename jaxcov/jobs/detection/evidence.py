"""The detector's one feature: an input's mean similarity to references that have the same answer."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, Shaped

from jaxcov.coverage.reading import Tap
from jaxcov.coverage.recurrent.abstraction import Abstraction, Cells
from jaxcov.coverage.recurrent.projection import take_real_steps
from jaxcov.coverage.recurrent.similarity import jaccard, make_item_sets
from jaxcov.data.dataset import Dataset
from jaxcov.graph.trace import Trace
from jaxcov.jobs.detection.speakers import Speaker
from jaxcov.jobs.tracing import make_projection, read_rows, split_traces
from jaxcov.planning.inputs import Inputs, load_inputs
from jaxcov.planning.quality import spelt
from jaxcov.tasks.decoding import Decoder

_SPOKEN_AT_ONCE = 2**25  # samples


class _Answer(Tap):
    decoder: Decoder | None = struct.field(pytree_node=False)

    @property
    def name(self) -> str:
        return "answer"

    def __call__(self, trace: Trace) -> Int[Array, "b ..."]:
        return self.decoder.decode(trace) if self.decoder else trace.logits.argmax(axis=1)


class Evidence(NamedTuple):
    """The projected states and the answer of each input, which are all that a detector sees."""

    z: Float[np.ndarray, "states k"]  # of all inputs, one after the other
    lengths: Int[np.ndarray, " rows"]
    answers: Shaped[np.ndarray, " rows"]  # class numbers or transcripts

    @classmethod
    def joined(cls, parts: Iterable["Evidence"]) -> "Evidence":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def only(self, rows: Shaped[np.ndarray, " rows"]) -> "Evidence":
        return Evidence(self.z[rows.repeat(self.lengths)], self.lengths[rows], self.answers[rows])

    def traces(self, abstraction: Abstraction) -> list[Cells]:
        return split_traces(abstraction, self.z, self.lengths)[: len(self.lengths)]


def bind_to_data(inputs: Inputs, data: Any) -> Inputs:
    """Returns the same model with other data, whose labels are not needed."""
    settings = {
        name: value
        for name, value in inputs.settings.items()
        if name in ("task", "domain", "padding", "vary")
    }
    return load_inputs(inputs.models, data, None, settings)


def read_evidence(inputs: Inputs, abstraction: Abstraction) -> Iterator[Evidence]:
    """Yields the evidence of the rows in order, some at a time."""
    (subject,) = inputs.subjects
    states, answer = make_projection(abstraction, subject), _Answer(subject.decoder)
    for activations in read_rows(inputs, [states, answer]):
        rows, answers = activations[states.name], activations[answer.name]
        decoded = [" ".join(spelt(inputs, row).split()) for row in answers] if subject.decoder else answers
        yield Evidence(take_real_steps(rows), rows.length, np.array(decoded))


def pick_class_references(inputs: Inputs, abstraction: Abstraction, labels: Any, count: int) -> Evidence:
    """Returns the first `count` training inputs of each class that the model gets right."""
    held, parts, done = np.zeros(inputs.subjects[0].classes, int), [], 0
    for batch in read_evidence(inputs, abstraction):
        start, done, taken = done, done + len(batch.answers), np.zeros(len(batch.answers), bool)
        for row, answer in enumerate(batch.answers):
            taken[row] = held[answer] < count and (labels is None or labels[start + row] == answer)
            held[answer] += taken[row]
        parts.append(batch.only(taken))
        if (held == count).all():
            break
    return Evidence.joined(parts)


def make_spoken_references(
    inputs: Inputs, abstraction: Abstraction, speaker: Speaker, seen: Evidence, count: int
) -> Evidence:
    """Returns readings of each transcript in `seen`, less those that are too long for the model."""
    fixed = None if inputs.models[0].builder else inputs.data.shape[0]
    parts, waiting = [seen.only(np.zeros(len(seen.answers), bool))], list[tuple[str, np.ndarray]]()

    def flush() -> None:
        # Whole seconds, so that few lengths are compiled.
        longest, rate = max(len(sound) for _, sound in waiting), int(speaker.rate)
        x = np.stack(
            [np.pad(sound, (0, (fixed or -(-longest // rate) * rate) - len(sound))) for _, sound in waiting]
        )
        heard = Evidence.joined(
            read_evidence(bind_to_data(inputs, Dataset(x, sample_rate=rate)), abstraction)
        )
        parts.append(heard._replace(answers=np.array([text for text, _ in waiting])))
        waiting.clear()

    for text in sorted(set(seen.answers.tolist()), key=lambda text: (len(text), text)):
        waiting += [(text, sound) for sound in speaker.say(text, count) if len(sound) <= (fixed or np.inf)]
        if sum(len(sound) for _, sound in waiting) > _SPOKEN_AT_ONCE:
            flush()
    if waiting:
        flush()
    return Evidence.joined(parts)


def measure_resemblance(
    seen: Evidence, references: Evidence, abstraction: Abstraction, measures: Sequence[str], multiset: bool
) -> Iterator[Float[np.ndarray, " rows"]]:
    """Yields, for each measure, every input's mean similarity to its references, or 0 if it has none."""
    every, count = Evidence.joined([seen, references]), len(seen.answers)
    traces, (_, groups) = every.traces(abstraction), np.unique(every.answers, return_inverse=True)
    members = np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])
    for measure in measures:
        sets, means = make_item_sets(traces, measure, multiset), np.zeros(count)
        for rows in members:
            ours, theirs = rows[rows < count], rows[rows >= count]
            if len(ours) and len(theirs):
                means[ours] = jaccard(sets[ours], sets[theirs]).mean(axis=1)
        yield means
