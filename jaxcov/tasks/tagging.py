"""An output with a class for each token, such as a named entity's or a part of speech."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.errors import InputError
from jaxcov.core.task_names import NO_TOKEN, TOKEN_CLASSES
from jaxcov.data.dataset import Dataset
from jaxcov.data.tokens.tags import flag_word_starts, list_roles, spell_words
from jaxcov.graph.trace import Trace
from jaxcov.tasks.arrays import ArrayTask, ExpectedAnswer, JudgedAnswer
from jaxcov.tasks.decoding import compact

Tags = Int[Any, "b words"]  # filled up with NO_TOKEN

UNJUDGED = -2  # in the place of a word that has no label, or that the model gets wrong in the seed

_OUTSIDE = "O"
_PREFIX = re.compile("^[BI]-")
_FAR = 1e4  # a margin that no logit reaches
_MOST_NAMED = 3  # words of a finding


@dataclass(frozen=True)
class TokenClasses(ArrayTask):
    """An input fails if more than --max_gap of the words that were right in its seed get another tag.

    A word's tag is that of its first token, so answers stay in step when a typo splits a word. I-X counts as
    B-X where it opens an entity. Both are as in transformers' pipeline with `aggregation_strategy="first"`.
    """

    name = TOKEN_CLASSES
    needs = "a score for each class at each token"
    measure = "f1"
    gap = "a count of changed tags"
    by_word = True
    least_score = 0.3

    roles: bytes = field(default=b"", repr=False)  # what `list_roles` gives
    names: tuple[str, ...] = ()  # of the classes

    def suits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == 2 and shape[1] > 1

    def fit(self, data: Dataset, tokens: int, padding: float | None) -> Self:
        """Returns the task for the data's vocabulary and names of classes."""
        steps, classes = self.shape
        if (steps,) != data.shape:
            raise InputError(
                f"--task={self.name} needs {self.needs}, but the model gives shape {self.shape} for rows of "
                f"{data.shape[0]:,} tokens"
            )
        if len(names := data.classes or tuple(map(str, range(classes)))) != classes:
            raise InputError(f"the model has {classes} classes, but {len(names)} are named")
        return replace(self, roles=list_roles(data.vocabulary, tokens, padding).tobytes(), names=names)

    def _flag_starts(self, tokens: Int[Any, "b length"]) -> Bool[Any, "b length"]:
        roles = tokens.__array_namespace__().asarray(np.frombuffer(self.roles, np.uint8))
        return flag_word_starts(roles[tokens])

    def _open(self, tags: Int[Any, "b words *classes"], before: Int[Any, "b words *_one"]) -> Int[Any, "..."]:
        """Turns I-X into B-X unless the tag `before` it is of X too, or is unknown."""
        kinds, xp = [_PREFIX.sub("", name) for name in self.names], tags.__array_namespace__()
        openers = {name: number for number, name in enumerate(self.names) if name.startswith("B-")}
        kind = xp.asarray([kinds.index(each) for each in kinds])
        opener = xp.asarray([openers.get(f"B-{each}", number) for number, each in enumerate(kinds)])
        opens = (before == NO_TOKEN) | ((before != UNJUDGED) & (kind[before] != kind[tags]))
        return xp.where(opens & (tags >= 0), opener[tags], tags).astype(np.int32)

    def normalise(self, tags: Tags) -> Tags:
        """Returns tags that are equal wherever the entities are."""
        return self._open(tags, _shift(tags))

    def targets(self, data: Dataset, outputs: int | None) -> Int[np.ndarray, "rows words"]:
        if data.y is None or data.y.shape != data.x.shape:
            raise InputError(f"--task={self.name} needs a tag for each word, which the data does not have")
        if (wrong := data.y >= self.shape[1]).any():
            raise InputError(
                f"{data.describe_row(int(wrong.any(axis=1).argmax()))} has the tag {data.y[wrong][0]}, but "
                f"the model's classes run from 0 to {self.shape[1] - 1}"
            )
        if not self.roles:  # so they can only be checked
            return data.y
        starts = self._flag_starts(data.take(slice(None)))
        tags = np.where(starts, np.where(data.y < 0, UNJUDGED, data.y), NO_TOKEN).astype(np.int32)
        return np.take_along_axis(tags, np.argsort(~starts, axis=1, kind="stable"), axis=1)

    def _score_words(self, trace: Trace) -> tuple[Float[Array, "b words classes"], Tags]:
        """Returns the logits of each word's first token, and the best class."""
        starts = self._flag_starts(trace.tokens)
        places = compact(jnp.tile(jnp.arange(starts.shape[1]), (len(starts), 1)), starts, NO_TOKEN)
        scores = jnp.take_along_axis(self.unflatten(trace.logits), places[..., None], axis=1)
        return scores, jnp.where(places == NO_TOKEN, NO_TOKEN, scores.argmax(axis=2)).astype(jnp.int32)

    def answers(self, trace: Trace) -> Tags:
        return self._score_words(trace)[1]

    def hold_to(self, answers: Any, given: ExpectedAnswer, labelled: bool) -> ExpectedAnswer:
        tags = self.normalise(answers)
        is_held = (tags == self.normalise(given.answer)) | (tags == NO_TOKEN) if labelled else True
        return given._replace(answer=jnp.where(is_held, tags, UNJUDGED))

    def flag_lost(self, answers: Tags, expected: Tags) -> Bool[Any, "b words"]:
        return (expected >= 0) & (self.normalise(answers) != self.normalise(expected))

    def error(self, answers: Tags, expected: ExpectedAnswer) -> Float[Any, " b"]:
        return self.flag_lost(answers, expected.answer).sum(axis=1).astype(np.float32)

    def usual_gap(self, calibration: Any) -> float:
        return 0.0

    def _measure_lead(self, trace: Trace, expected: ExpectedAnswer, max_gap: Any) -> Float[Array, " b"]:
        """Returns the lead of a wrong class in the word that would be one too many to lose."""
        (scores, tags), held = self._score_words(trace), self.normalise(expected.answer)
        classes = jnp.broadcast_to(jnp.arange(scores.shape[2])[None, None], scores.shape)
        is_right = self._open(classes, _shift(tags)[..., None]) == held[..., None]
        wrong, right = (jnp.where(flags, scores, -_FAR).max(axis=2) for flags in (~is_right, is_right))
        # With another number of words, no tag can be matched to its word.
        is_aligned = ((tags == NO_TOKEN) == (held == NO_TOKEN)).all(axis=1, keepdims=True)
        leads = -jnp.sort(jnp.where((held >= 0) & is_aligned, right - wrong, _FAR), axis=1)
        allowed = jnp.floor(jnp.minimum(max_gap, leads.shape[1])).astype(jnp.int32)
        return jnp.pad(leads, ((0, 0), (0, 1)), constant_values=-_FAR)[:, allowed]

    def attack_loss(self, trace: Trace, expected: Any) -> Float[Array, " b"]:
        return self._measure_lead(trace, expected, 0)

    def margins(self, trace: Trace, expected: Any, max_gap: Any) -> Float[Array, "b 1"]:
        return self._measure_lead(trace, expected, max_gap)[:, None]

    def fails(self, trace: Trace, expected: ExpectedAnswer, max_gap: Any, tie: Any) -> Bool[Array, " b"]:
        size = jnp.maximum(jnp.abs(self._score_words(trace)[0]).max(axis=(1, 2)), 1)
        return self._measure_lead(trace, expected, max_gap) > tie * size

    def _list_entities(self, tags: Sequence[int]) -> set[tuple[int, int, str]]:
        """Returns the first word, the last and the kind of each. A tag without B- or I- is one alone."""
        entities: list[tuple[int, int, str]] = []
        for word, name in enumerate(self.names[tag] for tag in tags):
            kind = _PREFIX.sub("", name)
            if name.startswith("I-") and entities and entities[-1][1:] == (word - 1, kind):
                entities[-1] = (entities[-1][0], word, kind)
            elif name != _OUTSIDE:
                entities.append((word, word, kind))
        return set(entities)

    def score(self, answers: Int[np.ndarray, "rows words"], targets: np.ndarray, calibration: Any) -> float:
        """Returns CoNLL's F1 over whole entities. For tags such as parts of speech that is the accuracy."""
        shared = total = 0
        for said, right in zip(answers, targets, strict=True):
            found, wanted = (self._list_entities(tags[right >= 0].tolist()) for tags in (said, right))
            shared, total = shared + len(found & wanted), total + len(found) + len(wanted)
        return 2 * shared / total if total else 1.0

    def list_words(self, data: Dataset, tokens: Int[np.ndarray, " length"]) -> list[str]:
        return spell_words(data.vocabulary, np.frombuffer(self.roles, np.uint8), tokens)

    def list_lost(self, judged: JudgedAnswer) -> list[tuple[int, str, str]]:
        """Returns the number of each word that has lost its tag, with that tag and the new one."""
        held, got = judged.expected.answer[None], judged.got[None]
        old, new = (self.normalise(tags)[0] for tags in (held, got))
        lost = np.flatnonzero(self.flag_lost(got, held)[0] & (new >= 0)).tolist()
        return [(word, self.names[old[word]], self.names[new[word]]) for word in lost]

    def describe_finding(self, judged: JudgedAnswer) -> tuple[str, str]:
        if not (lost := self.list_lost(judged)):
            return "the seed's tags", "the same"
        words = dict(enumerate(self.list_words(judged.data, judged.data.take(np.array([judged.row]))[0])))
        more = f" and {len(lost) - _MOST_NAMED} more" if lost[_MOST_NAMED:] else ""
        old, new = (
            ", ".join(f"{each[side]} for {words.get(each[0], '')!r}" for each in lost[:_MOST_NAMED]) + more
            for side in (1, 2)
        )
        return old, new

    def name_fault(self, judged: JudgedAnswer) -> tuple[str, str]:
        return next((each[1:] for each in self.list_lost(judged)), super().name_fault(judged))


def _shift(tags: Tags) -> Tags:
    """Returns the tag of the word before each."""
    return tags.__array_namespace__().pad(tags[:, :-1], ((0, 0), (1, 0)), constant_values=NO_TOKEN)
