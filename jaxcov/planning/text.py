"""Fits the tasks that read a text's own tokens to a job's vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.domain import TEXT, Domain
from jaxcov.core.errors import InputError
from jaxcov.core.options import Options, one_of, option
from jaxcov.core.task_names import EMBEDDING, NO_TOKEN
from jaxcov.data.dataset import Dataset
from jaxcov.data.tokens.subwords import SubwordVocabulary
from jaxcov.tasks.continuation import Continuation
from jaxcov.tasks.embedding import FIRST_TOKEN, MEAN, PooledEmbeddings
from jaxcov.tasks.sequences import NextToken
from jaxcov.tasks.tagging import TokenClasses


@dataclass(frozen=True)
class PoolingOptions(Options):
    pooling: str | None = option(
        one_of(MEAN, FIRST_TOKEN),
        None,
        f"Makes an embedding of an encoder's states: their {MEAN} over a text's tokens, or the first's "
        f"({FIRST_TOKEN}).",
    )

    def imply_task(self, asked: str | None) -> str | None:
        if self.pooling and asked not in (None, EMBEDDING):
            raise InputError(f"--pooling does not apply to --task={asked}")
        return self.pooling and EMBEDDING


def fit_text(
    subjects: Sequence[BoundModel], domain: Domain, data: Dataset, pooling: str | None
) -> list[BoundModel]:
    """Returns the models with the task that follows their words, or the ends of their texts."""
    task, shape = subjects[0].meaning, subjects[0].graph.nodes[-1].shape
    padding = NO_TOKEN if domain.padding is None else int(domain.padding)
    if pooling:
        for own in (subject.graph.nodes[-1].shape for subject in subjects):
            if domain.kind != TEXT or own[:-1] != data.shape or own != shape:
                raise InputError(
                    f"--pooling needs a vector for each token of a text, but a model gives shape {own}"
                )
        task = PooledEmbeddings(shape, pooling, padding)
    elif isinstance(task, TokenClasses):
        if domain.kind != TEXT or domain.usable is None:
            raise InputError(f"--task={task.name} needs a model with an embedding of tokens")
        task = task.fit(data, len(domain.usable), domain.padding)
    elif type(task) is NextToken and isinstance(data.vocabulary, SubwordVocabulary):
        task = Continuation(shape, padding)
    else:
        return list(subjects)
    return [subject.replace(task=task.name, fitted_task=task, decoder=None) for subject in subjects]
