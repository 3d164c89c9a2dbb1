"""Fits the tasks that read a text's own tokens to a job's vocabulary."""

from collections.abc import Sequence

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.domain import TEXT, Domain
from jaxcov.core.errors import InputError
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.data.dataset import Dataset
from jaxcov.data.tokens.subwords import SubwordVocabulary
from jaxcov.tasks.continuation import Continuation
from jaxcov.tasks.sequences import NextToken
from jaxcov.tasks.tagging import TokenClasses


def fit_text(subjects: Sequence[BoundModel], domain: Domain, data: Dataset) -> list[BoundModel]:
    """Returns the models with the task that follows their words, or the ends of their texts."""
    task, shape = subjects[0].meaning, subjects[0].graph.nodes[-1].shape
    if isinstance(task, TokenClasses):
        if domain.kind != TEXT or domain.usable is None:
            raise InputError(f"--task={task.name} needs a model with an embedding of tokens")
        task = task.fit(data, len(domain.usable), domain.padding)
    elif type(task) is NextToken and isinstance(data.vocabulary, SubwordVocabulary):
        task = Continuation(shape, NO_TOKEN if domain.padding is None else int(domain.padding))
    else:
        return list(subjects)
    return [subject.replace(fitted_task=task, decoder=None) for subject in subjects]
