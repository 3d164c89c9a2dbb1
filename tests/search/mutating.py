"""Drives a mutator as the fuzz engine does, without a model."""

import jax
import numpy as np
from jax import lax

from jaxcov.backends.compiling import kernel, on_device
from jaxcov.core.domain import AUDIO, TEXT, Domain
from jaxcov.search import hashing

MOST = 16


def _domain(kind, length, low, high, integer, **more):
    low, high, zero, one, integer, yes = map(np.array, (float(low), float(high), 0.0, 1.0, integer, True))
    return Domain(low, high, zero, one, one, float(high - low), integer, yes, yes, kind, (length,), **more)


def text_domain(length, tokens, padding=0, special=()):
    usable = ~np.isin(np.arange(tokens), [*special, *[padding] * (padding is not None)])
    return _domain(TEXT, length, 0, tokens - 1, True, padding=padding, usable=usable)


def audio_domain(length, integer=True):
    return _domain(AUDIO, length, *((-32768, 32767) if integer else (-1, 1)), integer, padding=0)


def batch(mutator, parents, key, quota, side_by_side=None):
    keys = hashing.bits(key, (len(parents[0]),))
    made = lax.map(lambda own: mutator(*own, quota, MOST), (keys, parents), batch_size=side_by_side)
    return jax.tree.map(lambda rows: rows.reshape(-1, *rows.shape[2:]), made)


def offspring(mutator, parents, key=0, quota=MOST):
    """`MOST` rows for each parent."""
    return jax.device_get(kernel(batch)(on_device(mutator), parents, np.uint32(key), np.int32(quota)))


def descend(mutator, domain, seeds, generations):
    """Yields each generation's valid mutants: their seeds, parents, columns and names."""
    parents = mutator.encode(domain, seeds)
    for generation in range(generations):
        genomes, mutation, valid = offspring(mutator, parents, generation)
        before = mutator.columns(domain, parents, seeds)["x"].repeat(MOST, axis=0)
        columns = {name: rows[valid] for name, rows in mutator.columns(domain, genomes, seeds).items()}
        yield (
            seeds.repeat(MOST, axis=0)[valid],
            before[valid],
            columns,
            np.array(mutator.names)[mutation[valid]],
        )
        heirs = MOST * np.arange(len(seeds)) + valid.reshape(-1, MOST).argmax(axis=1)
        alive = valid[heirs]
        parents = type(parents)(
            *(np.where(alive, new[heirs].T, old.T).T for new, old in zip(genomes, parents, strict=True))
        )


def check_lowering(mutator, domain, seeds):
    arguments = on_device((mutator, mutator.encode(domain, seeds))), np.uint32(0), np.int32(3)
    lowered = jax.jit(lambda parts, key, quota: batch(*parts, key, quota, len(seeds)))
    for platform in ("cuda", "tpu"):
        lowered.trace(*arguments).lower(lowering_platforms=(platform,))
    with jax.enable_x64(True):
        made = lowered.eval_shape(*arguments)
    assert [part.dtype for part in made.genomes] == [part.dtype for part in arguments[0][1]]
    assert made.mutation.dtype == np.int32
