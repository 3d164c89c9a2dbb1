"""Mutations of a sound: gain, white noise and speed, each at most once in a line of descent.

Whatever their order, a mutant is made from its seed in one go, as gain·(resampled seed + noise), then rounded
and saturated. So nothing is rounded twice, and three numbers say how a finding relates to its seed.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from jaxcov.core.domain import AUDIO, Batch, Domain
from jaxcov.core.errors import InputError, choose
from jaxcov.data.dataset import Rows
from jaxcov.search import hashing
from jaxcov.search.hashing import Key
from jaxcov.search.mutators.base import Mutator, Offspring

AUDIO_MUTATIONS = "gain", "noise", "speed"
MOST_SAMPLES = 2**23  # so that a place in hundredths of a sample fits 32 bits

_COLUMNS = "gain_db", "snr_db", "speed"
_NAMES = "gain:{:+g}dB", "noise:{:g}dB", "speed:{:g}"
_NEUTRAL = 0.0, np.inf, 1.0
_TAPS = np.arange(-3, 5)  # the samples around a place that Lanczos's kernel reads

Sound = Float[Array, " samples"]


class AudioGenomes(NamedTuple):
    sound: Shaped[Any, "*b samples"]
    seed: Shaped[Any, "*b samples"]
    length: Int[Any, "*b"]  # the seed's
    loudness: Float[Any, "*b"]  # the seed's root mean square
    choices: Int[Any, "*b 3"]  # for each mutation, an index into its `levels`; 0 until it is made
    noise: UInt32[Any, "*b"]  # its key


def _weights(fractions: Float[np.ndarray, " n"]) -> Float[np.ndarray, "n taps"]:
    apart = fractions[:, None] - _TAPS
    weights = np.sinc(apart) * np.sinc(apart / _TAPS[-1])
    return weights / weights.sum(axis=1, keepdims=True)


def _resample(sound: Sound, percent: Int[Array, ""]) -> Sound:
    places = jnp.arange(len(sound), dtype=jnp.int32) * percent
    framed, whole, part = jnp.pad(sound, (-_TAPS[0], _TAPS[-1])), places // 100, places % 100
    weights = jnp.asarray(_weights(np.arange(100) / 100).T, jnp.float32)
    terms = (own[part] * framed.at[whole + tap].get(mode="clip") for tap, own in enumerate(weights))
    return sum(terms, jnp.zeros_like(sound))


def _total(values: Sound) -> Float[Array, ""]:
    """Sums by adding neighbours in pairs, so that zeros at the end cannot change even the rounding."""
    while len(values) > 1:
        values = jnp.pad(values, (0, len(values) % 2))
        values = values[::2] + values[1::2]
    return values[0]


def _length(length: Any, percent: Any) -> Any:
    return (length - 1) * 100 // percent + 1


class AudioMutator(Mutator):
    low: float
    high: float
    # For gain and noise in decibels, and for speed as a factor. The first of each changes nothing.
    levels: tuple[tuple[float, ...], ...] = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False)  # of a genome's samples
    integer: bool = struct.field(pytree_node=False)

    @property
    def names(self) -> Sequence[str]:
        return [name.format(n) for name, own in zip(_NAMES, self.levels, strict=True) for n in own[1:]]

    @property
    def _counts(self) -> Int[np.ndarray, " 3"]:
        return np.array([len(own) - 1 for own in self.levels], np.int32)

    def encode(self, domain: Domain, seeds: Rows) -> AudioGenomes:
        x, count = domain.view(seeds), len(seeds)
        lengths = domain.real(x).sum(axis=1, dtype=np.int32)
        energy = np.array([np.square(row[:n], dtype=float).sum() for row, n in zip(x, lengths, strict=True)])
        loudness, x = np.sqrt(energy / np.maximum(lengths, 1)).astype(np.float32), x.astype(self.dtype)
        return AudioGenomes(
            x, x, lengths, loudness, np.zeros((count, 3), np.int32), np.zeros(count, np.uint32)
        )

    def identity(self, genomes: AudioGenomes) -> Shaped[Array, "b samples"]:
        return genomes.sound

    def inputs(self, domain: Domain, genomes: AudioGenomes) -> Batch:
        return genomes.sound.astype(jnp.float32)

    def potential(self, genomes: AudioGenomes) -> Float[Array, " b"]:
        return ((genomes.choices == 0) & (self._counts[None] > 0)).sum(axis=1).astype(jnp.float32)

    def made(self, of: AudioGenomes) -> tuple[Shaped[Array, " samples"], Bool[Array, ""]]:
        """Returns the sound that these choices make of the seed, and whether it fits the row."""
        gains, ratios, speeds = map(np.array, self.levels)
        gain = jnp.asarray(10 ** (gains / 20), jnp.float32)[of.choices[0]]
        deviation = jnp.asarray(10 ** (-ratios / 20), jnp.float32)[of.choices[1]] * of.loudness
        percent = jnp.asarray((100 * speeds).round(), jnp.int32)[of.choices[2]]
        seed, length = of.seed.astype(jnp.float32), _length(of.length, percent)
        real = jnp.arange(len(seed)) < length

        def noisy(sound: Sound) -> Sound:
            noise = jnp.where(real, hashing.normal(of.noise, sound.shape), 0)
            return sound + noise * (deviation * jnp.sqrt(length / _total(noise**2)))

        sound = lax.cond(percent == 100, lambda: seed, lambda: _resample(seed, percent))
        sound = gain * lax.cond(deviation > 0, noisy, lambda sound: sound, sound)
        # A seed that lies out of bounds may stay there.
        sound = jnp.clip(sound, jnp.minimum(self.low, seed.min()), jnp.maximum(self.high, seed.max()))
        sound = jnp.where(real, sound.round() if self.integer else sound, 0)
        return sound.astype(self.dtype), length <= len(seed)

    def __call__(self, key: Key, parent: AudioGenomes, quota: Int[Array, ""], most: int) -> Offspring:
        counts, left = jnp.asarray(self._counts), (parent.choices == 0) & (self._counts > 0)

        def mutant(slot: tuple[Key, Bool[Array, ""]]) -> tuple[Array, ...]:
            keys, wanted = hashing.bits(slot[0], (3,)), slot[1] & left.any()
            kind = jnp.where(left, hashing.bits(keys[0], (3,)) | 1, 0).argmax()
            choice = hashing.below(keys[1], (), jnp.maximum(counts[kind], 1))
            child = parent._replace(
                choices=parent.choices.at[kind].add((choice + 1) * wanted),
                noise=jnp.where(parent.choices[1] > 0, parent.noise, keys[2]),
            )
            sound, fits = lax.cond(wanted, self.made, lambda _: (parent.sound, jnp.bool_(False)), child)
            name = (counts.cumsum() - counts)[kind] + choice
            return sound, child.choices, child.noise, name * wanted, fits & (sound != parent.sound).any()

        slots = hashing.bits(key, (most,)), jnp.arange(most) < quota
        sounds, choices, noise, names, valid = lax.map(mutant, slots)
        seed, length, loudness = (
            jnp.repeat(part[None], most, axis=0) for part in (parent.seed, parent.length, parent.loudness)
        )
        return Offspring(
            AudioGenomes(sounds, seed, length, loudness, choices, noise), names.astype(jnp.int32), valid
        )

    def columns(self, domain: Domain, genomes: AudioGenomes, like: Rows) -> dict[str, np.ndarray]:
        chosen = zip(_COLUMNS, self.levels, np.asarray(genomes.choices).T, strict=True)
        parameters = {name: np.array(levels)[choices] for name, levels, choices in chosen}
        return {"x": domain.restore(np.asarray(genomes.sound), like), **parameters}

    def _follows(self, seed: np.ndarray, x: np.ndarray, gain_db: float, snr_db: float, speed: float) -> bool:
        """Tells whether `x`, once the seed is taken out, is no louder than the noise may be."""
        seed, percent, gain = np.trim_zeros(seed, "b"), round(100 * speed), 10 ** (gain_db / 20)
        length = _length(len(seed), percent)
        if not 0 < length <= len(x) or x[length:].any():
            return False
        whole, part = np.divmod(np.arange(length) * percent, 100)
        around = np.pad(seed, _TAPS[-1])[whole[:, None] + _TAPS + _TAPS[-1]]
        clean = gain * (around * _weights(np.arange(100) / 100)[part]).sum(axis=1)
        low, high = min(float(self.low), seed.min()), max(float(self.high), seed.max())
        rest, rounding = x[:length] - clean.clip(low, high), 0.5 * self.integer + 1e-5 * abs(clean).max()
        if np.isinf(snr_db):
            return bool(abs(rest).max() <= rounding)
        noise = gain * np.sqrt(np.mean(seed**2)) * 10 ** (-snr_db / 20)
        return bool(np.sqrt(np.mean(rest**2)) <= noise * (1 + 1e-4) + rounding)

    def holds(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> Bool[np.ndarray, " b"]:
        rows = zip(*map(domain.arrange, (seeds, columns["x"])), *map(columns.get, _COLUMNS), strict=True)
        return np.array(
            [
                all(n in own for n, own in zip(chosen, self.levels, strict=True))
                and self._follows(seed.astype(float), x.astype(float), *chosen)
                for seed, x, *chosen in rows
            ],
            bool,
        )


def audio_mutator(
    domain: Domain,
    mutations: Sequence[str] | None = None,
    snr: float | Sequence[float] = (20.0, 40.0),
    gain: float = 6.0,
    speed: float = 0.1,
) -> AudioMutator:
    """Returns a mutator of sound, by default with all its mutations.

    `snr` is a ratio in decibels, or the least and the greatest. `gain`, in decibels too, and `speed`, as a
    share, are the most by which those change either way.
    """
    if domain.kind != AUDIO:
        raise InputError(f"these mutations change sound, but the data is {domain.kind}")
    if domain.size > MOST_SAMPLES:
        raise InputError(f"a clip to mutate can have {MOST_SAMPLES:,} samples at most, got {domain.size:,}")
    ratios = np.ravel(snr)
    if not (1 <= len(ratios) <= 2 and (abs(ratios) <= 120).all()):
        raise InputError(f"the signal-to-noise ratio must be one or two numbers within ±120 dB, got {snr}")
    if not 0 < gain <= 60:
        raise InputError(f"the greatest gain must be above 0 and at most 60 dB, got {gain}")
    if not 0.01 <= speed <= 0.5:
        raise InputError(f"the greatest change of speed must be from 0.01 to 0.5, got {speed}")
    named = {
        choose("audio mutation", n, {n: n for n in AUDIO_MUTATIONS}) for n in mutations or AUDIO_MUTATIONS
    }
    percents = int(round(100 * speed, 6))
    ranges = (
        np.linspace(-gain, gain, 25),
        np.linspace(ratios.min(), ratios.max(), 5),
        np.arange(100 - percents, 101 + percents) / 100,
    )
    levels = tuple(
        (neutral, *(n for n in np.unique(own.round(6)).tolist() if n != neutral and name in named))
        for name, neutral, own in zip(AUDIO_MUTATIONS, _NEUTRAL, ranges, strict=True)
    )
    low, high, integer = float(np.min(domain.low)), float(np.max(domain.high)), bool(np.all(domain.integer))
    narrow = integer and (low, high) == (-(2**15), 2**15 - 1)
    return AudioMutator(low, high, levels, "int16" if narrow else "float32", integer)
