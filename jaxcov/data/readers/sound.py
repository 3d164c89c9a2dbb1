"""Sound files, and arrays of sound brought to one rate and length."""

import dataclasses
import io
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Shaped

from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike, as_path, reading, writing
from jaxcov.data.dataset import Dataset
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.settings import DataOptions
from jaxcov.data.tokens.padding import choose_length, place

FULL_SCALE = 2**15
SETTINGS = ("sample_rate", "length", "truncate")

Sound = Shaped[np.ndarray, " _samples"]

_OVERSHOOT = 2  # of float sound, which a filter or a codec may push past 1
# libsndfile reads these up to sph. The others are listed so that they are not passed over in silence.
_SUFFIX = re.compile(
    r"\.(wave?|flac|mp3|og[ga]|opus|aif[fc]?|au|caf|w64|rf64|sph|m4a|aac|wma|amr|weba|ac3|ape|wv|mp2|3gp)$",
    re.IGNORECASE,
)
# libsndfile reads a file that ends early without an error, and says so in its log alone.
_SIZES = re.compile(r"(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)")
_STREAMED = 0x7FFF0000  # a program that writes to a pipe gives at least this as the size


def is_sound(name: str) -> bool:
    return bool(_SUFFIX.search(name))


def holds_sound(path: str) -> bool:
    """Returns whether a file is a sound, going by its first bytes."""
    with Path(path).open("rb") as file:
        return bool(re.match(rb"RIFF....WAVE|fLaC|OggS|ID3[\2-\4]|FORM....AIF", file.read(12), re.DOTALL))


def _check_complete(promised: int, held: int, unit: str, options: DataOptions) -> None:
    if held < promised and not options.allow_truncated:
        raise InputError(
            f"it is cut short: its header promises {promised:,} {unit}, but it holds {held:,}; "
            "replace it, or give --allow_truncated to read what is left"
        )


def _sixteen_bit(samples: Sound) -> Sound:
    return np.clip(np.round(samples), -FULL_SCALE, FULL_SCALE - 1).astype(np.int16)


def wav_bytes(samples: Shaped[np.ndarray, "..."], rate: int) -> bytes:
    """Encodes one row without its padding as WAV: 16-bit if it is of whole numbers, and else as floats."""
    import soundfile  # slow to import

    sound = np.trim_zeros(np.ravel(samples), "b")
    dtype, subtype = (np.float32, "FLOAT") if sound.dtype.kind == "f" else (np.int16, "PCM_16")
    soundfile.write(file := io.BytesIO(), sound.astype(dtype), rate, subtype, format="WAV")
    return file.getvalue()


def write_wav(path: PathLike, samples: Shaped[np.ndarray, "..."], rate: int) -> None:
    with writing(as_path(path)) as partial:
        partial.write_bytes(wav_bytes(samples, rate))


def _resample(sound: Sound, rate: int, target: int) -> Sound:
    if rate == target or not len(sound):
        return sound
    from scipy.signal import resample_poly  # slow to import

    return resample_poly(sound.astype(float), target, rate)


def _read_into_array(
    read: Callable[[int], Sound],
    spans: Sequence[tuple[int, int]],
    dtype: np.dtype,
    name: Callable[[int], str],
    options: DataOptions,
    wanted: InputSpec,
) -> Dataset:
    """Reads sounds one by one, straight into one array. `spans` holds each one's samples and rate."""
    rate = wanted.rate(options) or spans[0][1]
    sizes = [math.ceil(samples * rate / own) for samples, own in spans]
    length = choose_length(sizes, wanted.length(options.length), options, "samples", name, dtype.itemsize)
    x, cutting = np.zeros((len(spans), length), dtype), DataOptions(truncate=options.truncate)
    for row, (_, own) in enumerate(spans):
        sound = _resample(read(row), own, rate)
        place(sound if dtype.kind == "f" else _sixteen_bit(sound), x[row], cutting)
    return Dataset(x, sample_rate=rate, options=options.only(*SETTINGS))


def read_sounds(paths: Sequence[str], options: DataOptions, wanted: InputSpec) -> Dataset:
    """Reads sound files as one channel of 16 bits, whatever they hold."""
    import soundfile  # slow to import

    def span(path: str) -> tuple[int, int]:
        with reading(Path(path), "a sound"):
            try:
                info = soundfile.info(path)
            except soundfile.LibsndfileError:
                raise InputError(
                    "it is damaged, or cannot be read as a sound in WAV, FLAC, MP3, Ogg or AIFF; "
                    "convert it, or name the suffixes to read in --file_types"
                ) from None
            if not info.frames:
                raise InputError("it holds no sound")
            if (sizes := _SIZES.search(info.extra_info)) and int(sizes[1]) < _STREAMED:
                _check_complete(int(sizes[1]), int(sizes[2]), "bytes of sound", options)
            return info.frames, info.samplerate

    def read(row: int) -> Sound:
        with reading(Path(paths[row]), "a sound"):
            sound = soundfile.read(paths[row], always_2d=True)[0].mean(axis=1)
            # The length of an MP3 may be an estimate.
            _check_complete(int(0.98 * spans[row][0]), len(sound), "samples or more", options)
            if not np.isfinite(sound).all():
                raise InputError("it holds a NaN or an infinity")
            if (peak := np.abs(sound).max()) > _OVERSHOOT:
                raise InputError(f"its samples reach {peak:g}, but those of a float file lie within ±1")
            return sound * FULL_SCALE

    spans = list(map(span, paths))
    rates = [rate for _, rate in spans]
    if len(usual := Counter(rates).most_common()) > 1 and not wanted.rate(options):
        raise InputError(
            f"{paths[rates.index(usual[-1][0])]} has {usual[-1][0]} Hz, but others {usual[0][0]} Hz; "
            "give the rate that the model takes as --sample_rate"
        )
    data = _read_into_array(read, spans, np.dtype(np.int16), paths.__getitem__, options, wanted)
    return dataclasses.replace(data, names=tuple(paths))


def _choose_dtype(data: Dataset) -> np.dtype:
    """Chooses the samples' type. Floats within ±1 stay, and whole numbers of any type count as 16-bit."""
    if data.x.dtype == np.int16:
        return data.x.dtype
    data.check_finite()
    found = np.array([(x.min(), x.max(), (x % 1 == 0).all()) for _, x in data.chunks()], float)
    least, most = found[:, 0].min(), found[:, 1].max()
    if data.x.dtype.kind == "f" and max(-least, most) <= _OVERSHOOT:
        return data.x.dtype
    if not found[:, 2].all() or least < -FULL_SCALE or most >= FULL_SCALE or data.x.dtype.kind in "bu":
        raise InputError(
            f"sound must be 16-bit whole numbers or floats within ±1, but it is {data.x.dtype} "
            f"from {least:g} to {most:g}"
        )
    return np.dtype(np.int16)


def as_sound(data: Dataset, options: DataOptions, wanted: InputSpec) -> Dataset:
    """Fits an array of sound to the model's rate and length. One without a rate is taken to have that."""
    own = data.sample_rate or wanted.rate(options) or 0
    dtype, samples = _choose_dtype(data.whole or data), math.prod(data.shape)
    rate, length = wanted.rate(options) or own, wanted.length(options.length)
    data = dataclasses.replace(data, sample_rate=rate).noting(**options.only(*SETTINGS).given())
    if (own, dtype, data.shape) == (rate, data.x.dtype, (length or samples,)):
        return data

    def read(row: int) -> Sound:
        return np.trim_zeros(data.take(slice(row, row + 1)).ravel(), "b")

    spans = [(len(read(row)) if length else samples, own) for row in range(len(data))]
    return data.derived(
        _read_into_array(read, spans, dtype, data.describe_row, options, wanted).x, features=None
    )
