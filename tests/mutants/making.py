"""Mutants without a job around them."""

import itertools

import numpy as np

import jaxcov
from jaxcov.backends.execution import ExecutionOptions
from jaxcov.binding.bind import bind
from jaxcov.binding.domains import shared_domain
from jaxcov.data.dataset import Dataset
from jaxcov.data.domains.inference import DomainOptions
from jaxcov.mutation.operators.catalogue import MutantFactory
from jaxcov.mutation.operators.change import MutationTarget, OperatorOptions
from jaxcov.mutation.running import MutantRunner, choose_batch_size


def target_of(model, x=None, labels=None, only=None, **settings):
    """`only` names the layers that may change."""
    x = np.random.default_rng(0).random((4, *model.graph.input_shape), np.float32) if x is None else x
    domain = shared_domain(Dataset(x), model.graph, model.preprocessing, DomainOptions()).domain
    subject = bind(model, domain, model.task or "classes")
    return MutationTarget(
        subject, domain, OperatorOptions(**settings), lambda name: name in (only or [name]), labels
    )


def changes(target, operator, count=1000):
    """All of them, where there are no more than `count`."""
    return [change for _, change, _ in itertools.islice(MutantFactory(target).distinct(operator), count)]


def runner_of(target, rows, **settings):
    execution = ExecutionOptions(**settings).resolve(choose_batch_size(target.subject, rows))
    return MutantRunner(target.subject, target.domain, execution)


def mutated(model, change):
    return jaxcov.Model(change.graph or model.graph, change.onto(model.params))


def answers(model, operator, x, **settings):
    """The logits of each mutant for one input, by what it changes."""
    made = changes(target_of(model, **settings), operator)
    return {change.what: mutated(model, change).logits([x])[0].tolist() for change in made}
