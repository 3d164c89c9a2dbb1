"""NumPy's `.npz` and `.npy` files."""

import contextlib
import dataclasses
import math
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.files import as_path, reading
from jaxcov.core.inputs import quote_names
from jaxcov.data.dataset import Dataset, Labels
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.mapped import SMALL_BYTES, check_unpacked_size, unpack
from jaxcov.data.readers.keys import named_labels, split_of, unnamed_labels
from jaxcov.data.settings import DataOptions, usual_split
from jaxcov.data.several import arrange_inputs
from jaxcov.data.tables.form import TableForm
from jaxcov.data.tokens.corpus import Texts
from jaxcov.data.tokens.vocabularies import as_array, from_array

_HEADERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}
_SOUND_KEYS = ("waveforms", "waveform", "audio")
_CLASS_KEYS = ("class_names", "target_names", "label_names")
_FIRST_ROW = "jaxcov_first_row"  # marks the rows that a run saved, and holds the caller's number of the first
_FEATURES = "jaxcov_features"
_FORM = "jaxcov_form"
_TEXTS = "jaxcov_texts"
_LABELS = "jaxcov_labels"  # in place of y, where that is the name of an input
_VOCABULARIES = ("vocabulary", "output_vocabulary")


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    """Opens an .npz archive. `np.load` would take a damaged one for a pickle, and say so."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        for member in archive.zip.infolist() if archive.zip else ():
            if member.compress_type != zipfile.ZIP_STORED:
                check_unpacked_size(member.file_size)
        yield archive


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Reads an .npy stream's shape, whether it is in Fortran's order, and its type."""
    shape, fortran, dtype = _HEADERS[np.lib.format.read_magic(file)](file)
    if dtype.hasobject:
        raise InputError(
            "Object arrays cannot be loaded, since they are pickles; save rows of one length and type"
        )
    return shape, fortran, dtype


def _member(path: Path, archive: Any, name: str) -> np.ndarray:
    """Reads one array. A large one is mapped where it lies or, if compressed, once it is unpacked."""
    member = archive.zip.getinfo(f"{name}.npy")
    with archive.zip.open(member) as file:
        shape, fortran, dtype = _header(file)
        if math.prod(shape) * dtype.itemsize != member.file_size - file.tell():
            raise ValueError(f"{name} has not the size of its shape, {shape}")
        if member.file_size <= SMALL_BYTES:
            return archive[name]
        if member.compress_type == zipfile.ZIP_STORED:
            # A member's data follows a header of 30 bytes, which ends in the lengths of two more fields.
            fields = np.fromfile(path, "<u2", 2, offset=member.header_offset + 26)
            start = member.header_offset + 30 + int(fields.sum()) + file.tell()
            values: np.ndarray = np.memmap(path, dtype, "r", start, math.prod(shape))
        else:
            values = unpack(file, dtype)
    return values.reshape(shape, order="F" if fortran else "C")


def _has_rows(archive: Any, name: str, rows: int) -> bool:
    """Returns whether an array has one value or vector for each row, going by its header alone."""
    with contextlib.suppress(KeyError), archive.zip.open(f"{name}.npy") as file:
        shape = _HEADERS[np.lib.format.read_magic(file)](file)[0]
        return shape[:1] == (rows,) and len(shape) < 3
    return False


def _names(archive: Mapping[str, np.ndarray], *keys: str) -> tuple[str, ...] | None:
    """Returns the first of these arrays that lists names."""
    for key in keys:
        with contextlib.suppress(KeyError, ValueError):  # absent or pickled, and the data can do without them
            if (names := archive[key]).dtype.kind in "US" and names.ndim == 1:
                return tuple(np.char.decode(names).tolist() if names.dtype.kind == "S" else names.tolist())
    return None


def _choose_split(keys: list[str], options: DataOptions, preferred: str) -> str | None:
    stem = options.x_key or "x"
    splits = [key.removeprefix(f"{stem.lower()}_") for key in keys if key.startswith(f"{stem.lower()}_")]
    if options.split is not None and options.split.lower() not in splits:
        raise InputError(f"it has no array {stem}_{options.split} for --split; it holds {', '.join(keys)}")
    if options.split is not None or stem.lower() in keys:
        return options.split
    if preferred in splits or len(splits) == 1:
        return preferred if preferred in splits else splits[0]
    advice = "choose one with --split" if splits else "name the inputs with --x_key"
    raise InputError(f"it has no array {stem} or {stem}_{preferred}; it holds {', '.join(keys)}; {advice}")


def _with_own_keys(keys: Collection[str], options: DataOptions) -> DataOptions:
    """Drops an --x_key or --y_key that the archive lacks, since it may be meant for another data set."""
    stems = {*keys, *(split_of(key, options.split)[0] for key in keys)}
    foreign = [
        name for name, key in options.only("x_key", "y_key").given().items() if key.lower() not in stems
    ]
    return dataclasses.replace(options, **dict.fromkeys(foreign))


def _is_of(key: str, name: str) -> bool:
    """Tells whether a key is that name, alone or before a split."""
    return name.lower() in (key, key.rpartition("_")[0])


def _with_usual_key(keys: Collection[str], options: DataOptions, names: Sequence[str]) -> DataOptions:
    """Names the inputs of an archive without x: by the model's name for them, or by a usual one for sound."""
    stems = {key.partition("_")[0] for key in keys}
    if options.x_key or "x" in stems:
        return options
    named = [name for name in names if any(_is_of(key, name) for key in keys)]
    return dataclasses.replace(
        options, x_key=next(iter([key for key in _SOUND_KEYS if key in stems] + named), None)
    )


def _read_metadata(archive: Mapping[str, np.ndarray], spelt: Mapping[str, str]) -> dict[str, Any]:
    """Returns what an archive says of its tokens or its sound."""
    stated: dict[str, Any] = {}
    for name in filter(spelt.__contains__, _VOCABULARIES):
        if (tokens := archive[spelt[name]]).dtype.kind == "U":
            stated[name] = from_array(tokens)
    if _FORM in spelt:
        stated["form"] = TableForm.from_json(archive[_FORM].item())
    if _TEXTS in spelt:
        stated["raw_texts"] = archive[_TEXTS].astype(object)
    if key := spelt.get("sample_rate") or spelt.get("sampling_rate"):
        rates = np.unique(archive[key])
        if len(rates) != 1 or rates.dtype.kind not in "uif" or not 1 <= rates[0] <= 2**20 or rates[0] % 1:
            raise InputError(f"its {key} must be one whole number from 1 to {2**20:,}, got {rates[:4]}")
        stated["sample_rate"] = int(rates[0])
    return stated


def as_arrays(data: Dataset, rows: Any = slice(None)) -> dict[str, np.ndarray]:
    """Returns the arrays that `read_npz` reads as these rows of the data."""
    inputs = data.named_arrays(rows) if data.layout else {"x": data.take(rows)}
    arrays: dict[str, Any] = {
        **inputs,
        _LABELS if "y" in map(str.lower, inputs) else "y": None if data.y is None else data.y[rows],
        "class_names": data.classes,
        _FEATURES: data.features,
        "sample_rate": data.sample_rate,
        _FORM: data.form and data.form.to_json(),
        _TEXTS: None if data.raw_texts is None else data.raw_texts[rows].astype(str),
    }
    arrays |= {name: as_array(known) for name in _VOCABULARIES if (known := getattr(data, name))}
    return {name: np.asarray(array) for name, array in arrays.items() if array is not None}


def snapshot(data: Dataset) -> dict[str, np.ndarray]:
    """Returns the arrays of an archive that holds just these rows, under the numbers that they have now."""
    return as_arrays(data) | {_FIRST_ROW: np.array(data.first_row)}


def label_snapshot(data: Dataset) -> dict[str, np.ndarray]:
    """Returns the arrays of an archive for `--label_file` that holds the labels of just these rows."""
    arrays = {"y": data.y, "class_names": data.classes, _FIRST_ROW: data.first_row}
    return {name: np.asarray(array) for name, array in arrays.items() if array is not None}


def is_snapshot(path: Path) -> bool:
    if path.suffix.lower() != ".npz" or not path.is_file():
        return False
    with reading(path, "an .npz archive"), open_npz(path) as archive:
        return _FIRST_ROW in archive


def read_npz_labels(path: Path) -> Labels:
    with reading(path, "an .npz archive"), open_npz(path) as archive:
        if not (key := named_labels({key: key.lower() for key in archive})):
            raise InputError(f"it has no array y or labels; it holds {', '.join(archive)}")
        first_row = int(archive[_FIRST_ROW]) if _FIRST_ROW in archive else None
        return Labels(archive[key], _names(archive, *_CLASS_KEYS), first_row)


def _given_key(spelt: Mapping[str, str], y_key: str, split: str | None) -> str:
    """Returns the array that --y_key names, whose split may also stand first, as in test_labels."""
    keys = [key for key in spelt if split and split_of(key, split) == (y_key.lower(), split.lower())]
    if (key := next(iter(keys), y_key.lower())) not in spelt:
        raise InputError(f"it has no array {y_key} for --y_key; it holds {', '.join(spelt.values())}")
    return key


def _find_labels(
    archive: Any, taken: Sequence[str], rows: int, split: str | None, wanted: InputSpec, training: bool
) -> str | None:
    """Returns the key of the labels that go with the inputs `taken`, for an archive that has no `y`."""
    chosen, split = split, split or split_of(taken[0].lower())[1]
    parts = {key: split_of(key.lower(), split) for key in archive if key not in (*taken, _TEXTS)}
    own = {key: stem for key, (stem, part) in parts.items() if part == (split and split.lower())}
    shared = {key: stem for key, (stem, part) in parts.items() if part is None}
    stems = {key: stem for key, stem in (own | shared).items() if _has_rows(archive, key, rows)}
    if found := named_labels({key: own[key] for key in stems if key in own}) or named_labels(stems):
        return found
    # Labels of another length are an error, which is reported later. But `classes` often lists their names.
    if found := named_labels({key: stem for key, stem in own.items() if not _names(archive, key)}):
        return None if found.lower() == "classes" else found
    if not wanted.seeks_labels or "seed_row" in archive:  # a run's findings, whose columns are no labels
        return None
    arrays = {}
    for key in stems:
        with contextlib.suppress(ValueError):  # pickled
            arrays[key] = archive[key]
    return unnamed_labels(stems, arrays, chosen, wanted, training)


def _find_inputs(
    spelt: Mapping[str, str], options: DataOptions, training: bool, names: Sequence[str]
) -> tuple[str | None, dict[str, str]]:
    """Returns the split, and by name the array of each of a model's several inputs."""
    if options.x_key:
        raise InputError(f"--x_key names one array, but the model takes {quote_names(names)} by their names")
    held = [name for name in names if any(_is_of(key, name) for key in spelt)]
    split = (
        _choose_split(list(spelt), DataOptions(options.split, x_key=held[0]), usual_split(training))
        if held
        else None
    )
    keys = {name: f"{name}_{split}" if split else name for name in names}
    if missing := [key for key in keys.values() if key.lower() not in spelt]:
        raise InputError(
            f"it has no array {', '.join(missing)}, though the model takes {quote_names(names)}; "
            f"it holds {', '.join(spelt.values())}"
        )
    return split, {name: spelt[key.lower()] for name, key in keys.items()}


def read_npz(path: Path, options: DataOptions, training: bool, wanted: InputSpec) -> Dataset | Texts:
    with reading(path, "an .npz archive"), open_npz(path) as archive:
        spelt = {key.lower(): key for key in archive}  # X_train is as common as x_train
        if len(spelt) < len(archive):
            raise InputError(f"its arrays' names differ in letter case alone: {', '.join(archive)}")
        options = options if wanted.seeks_labels else _with_own_keys(spelt, options)
        if is_named := len(wanted.inputs) > 1:
            split, keys = _find_inputs(spelt, options, training, wanted.inputs)
        else:
            options = _with_usual_key(spelt, options, wanted.inputs)
            split = _choose_split(list(spelt), options, usual_split(training))
            keys = {"x": spelt[f"{options.x_key or 'x'}{f'_{split}' if split else ''}".lower()]}
        arrays = {name: _member(path, archive, key) for name, key in keys.items()}
        x, y_key = (
            next(iter(arrays.values())),
            f"{options.y_key or 'y'}{f'_{split}' if split else ''}".lower(),
        )
        y_key = _LABELS if is_named and spelt.get(y_key) in keys.values() else y_key
        if options.y_key and y_key not in spelt:
            y_key = _given_key(spelt, options.y_key, split)
        is_open = y_key not in spelt and x.ndim and not (options.ignore_labels or options.label_file)
        if is_open and (found := _find_labels(archive, [*keys.values()], len(x), split, wanted, training)):
            y_key = found.lower()
            stem, part = split_of(y_key, split)
            if part or not split:  # what is recorded must serve the other splits too, as that of a profile
                options = dataclasses.replace(options, y_key=stem if split else y_key)
        y = _member(path, archive, spelt[y_key]) if y_key in spelt and not options.ignore_labels else None
        used = DataOptions(split=split, x_key=options.x_key, y_key=options.y_key)
        classes = _names(archive, *_CLASS_KEYS, *({"classes"} - {y_key}))
        if x.dtype.kind == "U" and x.ndim == 1 and len(x) and not is_named:
            return Texts([text.strip() for text in x.tolist()], y, used, classes=classes)
        first_row = int(archive.get(_FIRST_ROW, 0))
        fields: dict[str, Any] = {"x": x} | _read_metadata(archive, spelt)
        if is_named:  # a vocabulary or a rate may be that of another input than the varied one
            fields["vocabulary"] = fields.get("vocabulary") if wanted.tokens else None
            fields["sample_rate"] = fields.get("sample_rate") if _FIRST_ROW in archive else None
            fields |= arrange_inputs(arrays, wanted.varied)
        features = _names(archive, _FEATURES)
        return Dataset(y=y, features=features, first_row=first_row, options=used, classes=classes, **fields)


def map_npy(path: Path) -> np.ndarray:
    with reading(path, "an .npy array"), path.open("rb") as file:
        _header(file)
        return np.lib.format.open_memmap(path, mode="r")


def read_npy(path: Path) -> Dataset:
    x = map_npy(path)
    with reading(path, "an .npy array"):
        return Dataset(x)


def read_vector(spec: str) -> np.ndarray:
    """Reads the array that FILE.npz:KEY names."""
    file, _, key = spec.rpartition(":")
    path = as_path(file)
    with reading(path, "an .npz archive"), open_npz(path) as archive:
        if key not in archive:
            raise InputError(f"it has no array {key!r}; it holds {', '.join(archive)}")
        return archive[key]
