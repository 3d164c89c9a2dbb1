"""Mutations of sound, against tones whose loudness and pitch are known."""

import numpy as np
import pytest

from jaxcov.core.errors import InputError
from jaxcov.search.mutators.audio import audio_mutator
from tests.search.mutating import MOST, audio_domain, check_lowering, descend, offspring, text_domain

LENGTH, CYCLES = 1000, 0.11  # of the tone in each sample


def tones(lengths=(800,) * 8, peak=8000, dtype=np.int16, length=LENGTH):
    places = np.arange(length)
    x = peak * np.cos(2 * np.pi * CYCLES * places) * (places < np.array(lengths)[:, None])
    return (x.round() if dtype == np.int16 else x).astype(dtype)


def generations(seeds, count, **settings):
    domain = audio_domain(seeds.shape[1], seeds.dtype.kind == "i")
    mutator = audio_mutator(domain, **settings)
    made = list(descend(mutator, domain, seeds, count))
    for roots, parents, columns, _ in made:
        assert mutator.holds(domain, roots, columns).all() and (columns["x"] != parents).any(axis=1).all()
        assert columns["x"].dtype == seeds.dtype
    return made


@pytest.mark.parametrize(("dtype", "peak"), [(np.int16, 8000), (np.float32, 0.25), (np.float64, 0.25)])
def test_a_mutant_is_the_tone_that_its_columns_name(dtype, peak):
    made = generations(tones(peak=peak, dtype=dtype), 4)
    assert [len(names) for *_, names in made] == [8 * MOST] * 3 + [0]
    for count, (_, _, columns, names) in enumerate(made[:3], 1):
        for x, gain, snr, speed, name in zip(*columns.values(), names, strict=True):
            assert sum([gain != 0, snr < np.inf, speed != 1]) == count
            assert name in (f"gain:{gain:+g}dB", f"noise:{snr:g}dB", f"speed:{speed:g}")
            assert abs(gain) <= 6 and snr >= 20 and 0.9 <= speed <= 1.1
            length = int(799 / speed + 1e-9) + 1
            assert not x[length:].any() and x[length - 3 : length].any()
            tone = peak * 10 ** (gain / 20) * np.cos(2 * np.pi * CYCLES * speed * np.arange(length))
            measured = 10 * np.log10(np.mean(tone**2) / np.mean((x[:length] - tone)[5:-5] ** 2))
            assert measured > 48 if np.isinf(snr) else measured == pytest.approx(snr, abs=0.5)


def test_loud_sound_saturates_and_slow_sound_must_fit():
    seeds, _, columns, _ = generations(tones((LENGTH,) * 8, peak=32000), 1)[0]
    assert columns["speed"].min() == 1 and columns["speed"].max() > 1
    louder = columns["gain_db"] > 1
    x = columns["x"][louder].astype(int)
    assert (x.min(), x.max()) == (-32768, 32767) and (x * seeds[louder] >= 0).all()


def test_silence_has_no_mutants():
    assert not len(generations(tones((0,) * 8), 1)[0][0])


def test_padding_changes_no_sample():
    lengths = 1, 2, 77, 255, 256, 513, 800, 890
    short, long = (generations(tones(lengths, length=length), 3) for length in (LENGTH, 1371))
    for (*_, a, _), (*_, b, _) in zip(short, long, strict=True):
        assert np.array_equal(np.pad(a["x"], ((0, 0), (0, 371))), b["x"])


def test_holds_refuses_other_sounds():
    seeds, _, columns, _ = generations(tones(), 2)[1]
    mutator, x = audio_mutator(domain := audio_domain(LENGTH)), columns["x"]
    noisy = columns["snr_db"] < np.inf
    for change in (
        {"x": x // 2},
        {"x": np.roll(x, 1, axis=1)},
        {"x": np.where(np.arange(LENGTH) == 999, 1, x)},
        {"speed": np.where(columns["speed"] == 1, 1.01, 1)},
        {"snr_db": np.zeros(len(x))},
    ):
        assert not mutator.holds(domain, seeds, columns | change).any()
    quieter = columns | {"snr_db": columns["snr_db"] + 5}
    assert (mutator.holds(domain, seeds, quieter) == ~noisy).all()


def test_settings_quota_and_lowering():
    domain, seeds = audio_domain(LENGTH), tones()
    assert audio_mutator(domain, ["Noise"], snr=12).names == ["noise:12dB"]
    assert audio_mutator(domain, ["speed"], speed=0.01).names == ["speed:0.99", "speed:1.01"]
    mutator = audio_mutator(domain)
    genomes, _, valid = offspring(mutator, parents := mutator.encode(domain, seeds), quota=3)
    assert valid.sum() == 3 * len(seeds) and (mutator.inputs(domain, parents) == domain.view(seeds)).all()
    assert set(mutator.potential(parents)) == {3} and set(mutator.potential(genomes)[valid]) == {2}
    assert mutator.columns(domain, mutator.encode(domain, seeds[:0]), seeds)["x"].shape == (0, LENGTH)
    check_lowering(mutator, domain, seeds)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mutations": ["blur"]}, "unknown audio mutation"),
        ({"snr": np.nan}, "signal-to-noise"),
        ({"gain": 0}, "gain"),
        ({"speed": 1}, "speed"),
        ({"domain": text_domain(3, 3)}, "the data is text"),
        ({"domain": audio_domain(2**24)}, "at most"),
    ],
)
def test_errors(settings, message):
    with pytest.raises(InputError, match=message):
        audio_mutator(**{"domain": audio_domain(9)} | settings)
