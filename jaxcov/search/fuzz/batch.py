"""Mutates a batch of parents and runs the mutants. Neither needs the corpus, so shards do it side by side."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.buffers import select_rows, take_rows
from jaxcov.core.domain import Domain
from jaxcov.core.pytree import PyTreeNode
from jaxcov.coverage.criterion import Criterion
from jaxcov.coverage.keyset import Keys
from jaxcov.coverage.reading import FINITE, Probe
from jaxcov.data.dataset import FixedInputs
from jaxcov.search import hashing
from jaxcov.search.fuzz.corpus import Entries
from jaxcov.search.fuzz.schedulers import BatchLayout, Scheduler
from jaxcov.search.hashing import Key
from jaxcov.search.mutators.base import Mutator, Offspring
from jaxcov.search.oracles import TIE, Oracle, finite

Flags = Bool[Array, " b"]


class FuzzParts(PyTreeNode):
    """The parts that a fuzzing method chooses. Coverage is that of the first subject."""

    subjects: Sequence[BoundModel]
    domain: Domain
    mutator: Mutator
    scheduler: Scheduler
    oracle: Oracle
    guided: bool  # or else every mutant that does not fail is queued
    capacity: int = struct.field(pytree_node=False)  # of the corpus, beside its seeds
    hit_buckets: bool = struct.field(pytree_node=False, default=False)
    variants: tuple[str, ...] = struct.field(pytree_node=False, default=())  # names of subjects that it added
    # testRNN's count: every mutant adds coverage, failing or not, and no seed does. All criteria guide.
    every_test: bool = struct.field(pytree_node=False, default=False)
    # Each seed is a parent once before the scheduler picks any.
    seeds_first: bool = struct.field(pytree_node=False, default=False)


class Parents(NamedTuple):
    ids: Int[Any, " n"]
    entries: Entries
    quotas: Int[Any, " n"]  # the mutants that each is to have
    key: Key


class Mutants(NamedTuple):
    entries: Entries
    parent: Int[Any, " b"]  # −1 for a seed
    mutation: Int[Any, " b"]
    valid: Bool[Any, " b"]


class Assessment(NamedTuple):
    expected: Any
    answers: Shaped[Array, "b models ..."]
    fails: Flags  # beyond rounding
    passes: Flags  # a near tie does neither
    finite_outputs: Flags
    finite_neurons: Flags
    fingerprint: Keys
    observed: list[Any]  # by each criterion


def mutate(
    mutator: Mutator, layout: BatchLayout, parents: Parents, fixed: FixedInputs, at_once: bool
) -> Mutants:
    """Returns a batch of the parents' mutants. `fixed` holds the fixed inputs of all seeds."""
    count, most, batch_size = layout

    def mutate_one(parent: tuple[Key, Entries, Array]) -> Offspring:
        key, entry, quota = parent
        return mutator.with_fixed(take_rows(fixed, entry.root))(key, entry.genomes, quota, most)

    each = hashing.bits(parents.key, (count,)), parents.entries, parents.quotas
    made = jax.vmap(mutate_one)(each) if at_once else lax.map(mutate_one, each)
    genomes, mutation, valid = jax.tree.map(lambda rows: rows.reshape(count * most, *rows.shape[2:]), made)
    expected, root, ids = jax.tree.map(
        lambda rows: rows.repeat(most, axis=0), (*parents.entries[1:], parents.ids)
    )
    mutants = Mutants(Entries(genomes, expected, root), ids, mutation, valid)
    if count * most == batch_size:
        return mutants
    (rows,) = jnp.nonzero(valid, size=batch_size)
    return take_rows(mutants, rows)._replace(valid=jnp.arange(batch_size) < valid.sum())


@jax.jit  # so that finding its shapes and compiling the engine trace the models once
def assess(parts: FuzzParts, criteria: list[Criterion], mutants: Mutants, fixed: FixedInputs) -> Assessment:
    """Runs the models, the oracle and the criteria's `observe`. A seed sets its own expected answer."""
    genomes, given, root = mutants.entries
    x, fixed, oracle = parts.mutator.inputs(parts.domain, genomes), take_rows(fixed, root), parts.oracle
    probe = Probe.of(need for criterion in criteria for need in criterion.needs)
    first, *rivals = parts.subjects
    traces = [first(first.mark_padding(x, mutants.valid), reductions=probe.reductions, fixed=fixed)]
    traces += [own(own.mark_padding(x, mutants.valid), fixed=fixed) for own in rivals]
    activations, zeros = probe(traces[0]), jnp.zeros(len(x), jnp.float32)
    inherited = oracle.move(given, parts.mutator.find_motion(mutants.mutation)) if oracle.moves else given
    expected = select_rows(mutants.parent < 0, oracle.expectation(traces, given), inherited)
    return Assessment(
        expected,
        oracle.answers(traces, expected),
        oracle.fails(traces, zeros + TIE, expected) & parts.mutator.fair(genomes),
        ~oracle.fails(traces, zeros, expected) & activations[FINITE],
        finite(traces),
        activations[FINITE],
        hashing.fingerprints(parts.mutator.identity(genomes)),
        [criterion.observe(activations) for criterion in criteria],
    )
