"""Reads loaders, PyTorch and Hugging Face data sets, and other iterables, once and to their end."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import is_instance
from jaxcov.data.dataset import Dataset
from jaxcov.data.mapped import gather_bytes
from jaxcov.data.readers.images import decode_image
from jaxcov.data.readers.objects import Collected, Images, to_array

# An iterable that states no length is taken to be endless beyond either of these.
MAX_ITEMS, MAX_BYTES = 1_000_000, 2**32

_TORCH = "torch.utils.data"
_HUB_BATCH = 1000


class _Feed(NamedTuple):
    items: Iterable[Any]
    are_rows: bool | None  # or else batches; None if the first item must tell
    has_end: bool


class _Span(NamedTuple):
    """The place of a batch's array among the bytes that have been read."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


def _is_hub_set(value: Any) -> bool:
    return any(is_instance(value, "datasets", name) for name in ("Dataset", "IterableDataset"))


def _is_group(item: Any) -> bool:
    """Tells whether an item has parts, such as inputs and labels. PyTorch puts those in a list."""
    if isinstance(item, list):
        return any(hasattr(part, "shape") or isinstance(part, Mapping) for part in item)
    return isinstance(item, tuple)


def _is_list_of_items(value: list[Any]) -> bool:
    """Tells a list of dictionaries, images or pairs (x, y) from a list whose entries are plain rows."""
    if value and isinstance(value[0], Image.Image):
        return True
    if not value or isinstance(value[0], Mapping):
        return bool(value) and isinstance(value[-1], Mapping)
    if not (_is_group(value[0]) and len(value[0]) == 2):
        return False
    x, y = value[0]
    is_array = bool(getattr(x, "shape", ())) and x.shape != getattr(y, "shape", ())
    return is_array or isinstance(x, Mapping | Image.Image)


def _is_stream(value: Any) -> bool:
    if isinstance(value, list):
        return _is_list_of_items(value)
    if _is_hub_set(value) or is_instance(value, _TORCH, "Dataset"):
        return True
    is_plain = isinstance(value, Sequence | Mapping | Set | Dataset) or hasattr(value, "shape")
    is_indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return not (is_plain or hasattr(value, "__array__")) and (is_indexed or isinstance(value, Iterable))


def _states_length(value: Any) -> bool:
    try:
        return len(value) >= 0
    except TypeError:
        return False


def _open_loader(loader: Any) -> _Feed:
    """Reads a loader without its shuffling and `drop_last`, so that row n is the data set's item n."""
    torch = sys.modules["torch"]
    data, batches = torch.utils.data, loader.batch_sampler
    sampler, size = (batches.sampler, batches.batch_size) if batches is not None else (loader.sampler, None)
    is_iterable = isinstance(loader.dataset, data.IterableDataset)
    if type(sampler) in (data.SubsetRandomSampler, data.DistributedSampler):
        sampler = sorted(map(int, getattr(sampler, "indices", sampler)))
    elif is_iterable or (
        type(sampler) is data.RandomSampler
        and not sampler.replacement
        and len(sampler) == len(loader.dataset)
    ):
        sampler = None
    # The default would turn rows that are Python lists into a list of columns.
    by_rows = bool(size) and loader.collate_fn is data.default_collate
    ordered = data.DataLoader(
        loader.dataset,
        size,
        sampler=sampler,
        collate_fn=list if by_rows else loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),  # so that no number is drawn from the caller's
    )
    items = (row for batch in ordered for row in batch) if by_rows else ordered
    return _Feed(items, by_rows if size else None, not is_iterable and _states_length(ordered))


def _is_plain_loader(value: Any) -> bool:
    """Tells whether a value is a PyTorch loader that forms and yields its batches in the usual way."""
    if not is_instance(value, _TORCH, "DataLoader"):
        return False
    data = sys.modules[_TORCH]
    is_usual = value.batch_sampler is None or type(value.batch_sampler) is data.BatchSampler
    return is_usual and type(value).__iter__ is data.DataLoader.__iter__


def _open(value: Any) -> _Feed:
    if _is_plain_loader(value):
        return _open_loader(value)
    if _is_hub_set(value):
        has_end = _states_length(value)
        return _Feed(value.iter(_HUB_BATCH), False, True) if has_end else _Feed(value, True, False)
    if is_instance(value, _TORCH, "IterableDataset"):
        return _Feed(value, None, False)
    is_torch = is_instance(value, _TORCH, "Dataset")
    if is_torch and not _states_length(value):
        raise InputError(f"the data set {type(value).__name__} has no __len__, so its end is not known")
    if hasattr(value, "__getitem__") and _states_length(value):  # Keras's loaders iterate without end
        is_batched = is_instance(value, "keras.utils", "PyDataset")
        are_rows = False if is_batched else True if is_torch else None
        return _Feed((value[index] for index in range(len(value))), are_rows, True)
    return _Feed(value, None, False)


def _split_item(item: Any) -> dict[Any, Any]:
    """Returns the parts of a row or a batch: a dictionary's under their names, and others by position."""
    if isinstance(item, Mapping) or hasattr(item, "columns"):
        return {name: item[name] for name in item}
    if not _is_group(item) or not item:
        return {0: item}
    first, *rest = item
    if isinstance(first, Mapping):
        return {**first, **dict(enumerate(rest, 1))}
    has_several = isinstance(first, tuple) and all(getattr(part, "shape", ()) for part in first)
    return dict(enumerate([*first, *rest] if has_several else item))


def _is_row(parts: Mapping[Any, Any]) -> bool:
    """Tells a row from a batch, whose every part has an axis of rows."""
    ranks = [len(p.shape) if hasattr(p, "shape") else 2 * isinstance(p, list | tuple) for p in parts.values()]
    return 0 in ranks or (ranks == [1] and to_array(next(iter(parts.values()))).dtype.kind in "buif")


def _as_numbers(rows: Any) -> np.ndarray | None:
    if isinstance(rows, list | tuple) and rows and isinstance(rows[0], str | Mapping):
        return None
    try:
        array = to_array(rows)
    except ValueError:  # rows of different lengths
        return None
    return array if array.dtype.kind in "buif" else None


class _Collector:
    """Gathers the parts of batches into columns. The numbers pass through a file if they are many."""

    def __init__(self, feed: _Feed) -> None:
        self._feed = feed
        self._pieces: dict[Any, list[Any]] = {}  # by column: each a `_Span`, or a list of other values
        self._images: set[Any] = set()
        self._offset = self._characters = 0

    def _batches(self) -> Iterator[dict[Any, Any]]:
        are_rows = self._feed.are_rows
        for number, item in enumerate(self._feed.items):
            if not self._feed.has_end and (
                number >= MAX_ITEMS or self._offset + self._characters > MAX_BYTES
            ):
                raise InputError(
                    f"the data has not ended after {MAX_ITEMS:,} items or {MAX_BYTES >> 30} GiB, "
                    "so it may be endless; cut it with itertools.islice, or save it as an .npy file"
                )
            parts = _split_item(item)
            if self._pieces and parts.keys() != self._pieces.keys():
                raise InputError(
                    f"item {number} of the data has the parts {list(parts)}, but others {list(self._pieces)}"
                )
            are_rows = _is_row(parts) if are_rows is None else are_rows
            batch = {key: [part] for key, part in parts.items()} if are_rows else parts
            sizes = {key: len(part) if _states_length(part) else None for key, part in batch.items()}
            if len(set(sizes.values())) != 1 or None in sizes.values():
                raise InputError(
                    f"the parts of batch {number} of the data must have one number of rows, got {sizes}"
                )
            if any(sizes.values()):
                yield batch

    def _store(self, key: Any, rows: Any) -> Iterator[bytes]:
        if isinstance(rows, list | tuple) and isinstance(rows[0], Image.Image):
            self._images.add(key)
            for image in rows:
                yield from self._store(key, decode_image(image)[None])
        elif (array := _as_numbers(rows)) is not None:
            self._pieces.setdefault(key, []).append(_Span(self._offset, array.shape, array.dtype))
            self._offset += array.nbytes
            yield array.tobytes()
        elif isinstance(rows, list | tuple) and len(rows) > 1:
            for row in rows:
                yield from self._store(key, [row])
        else:
            self._pieces.setdefault(key, []).append(values := list(rows))
            self._characters += sum(len(value) for value in values if isinstance(value, str))

    def _join(self, key: Any, stored: np.ndarray, dtype: Any) -> Any:
        pieces = [
            np.frombuffer(stored, p.dtype, math.prod(p.shape), p.offset).reshape(p.shape)
            if isinstance(p, _Span)
            else p
            for p in self._pieces[key]
        ]
        shapes = {piece.shape[1:] if isinstance(piece, np.ndarray) else None for piece in pieces}
        if key in self._images or len(shapes) > 1 or None in shapes:
            rows = [row for piece in pieces for row in piece]
            return Images(rows) if key in self._images else rows
        dtype = dtype or np.result_type(*{piece.dtype for piece in pieces})
        joined = gather_bytes((piece.astype(dtype, copy=False) for piece in pieces), dtype)
        return joined.reshape(sum(map(len, pieces)), *pieces[0].shape[1:])

    def read(self, dtypes: Mapping[str, Any]) -> dict[Any, Any]:
        """Returns each column as one array or, if its rows are ragged or no numbers, as a list."""
        parts = (part for batch in self._batches() for pair in batch.items() for part in self._store(*pair))
        stored = gather_bytes(parts, np.uint8)
        if not self._pieces:
            raise InputError("the data has no rows; if it is a generator, it may have been read already")
        return {key: self._join(key, stored, dtypes.get(key)) for key in self._pieces}


def _stated_type(feature: Any) -> str | None:
    """Returns the type of a Hugging Face column's numbers, which it loses when it makes Python lists."""
    while hasattr(feature, "feature"):
        feature = feature.feature
    return dtype if (dtype := getattr(feature, "dtype", None)) in ("uint8", "int16", "float32") else None


def collect(data: Any) -> Any:
    """Reads a loader, a data set or an iterable to its end. Any other data is returned as it is.

    A job that opens its data twice calls this first, since a generator can be read only once.
    """
    if type(data) is tuple and len(data) == 2:
        return collect(data[0]), data[1]
    if is_instance(data, "datasets", "DatasetDict") or is_instance(data, "datasets", "IterableDatasetDict"):
        raise InputError(f"the data holds several splits; give one of them, such as data[{max(data)!r}]")
    if not _is_stream(data):
        return data
    source = data
    while is_instance(source, _TORCH, "DataLoader") or is_instance(source, _TORCH, "Subset"):
        source = source.dataset
    features = (source.features or {}) if _is_hub_set(source) else {}
    is_plain = source is data and is_instance(data, "datasets", "Dataset") and data.format["type"] is None
    dtypes = {name: _stated_type(feature) for name, feature in features.items()} if is_plain else {}
    columns = Collected(_Collector(_open(data)).read(dtypes))
    inner = {name: getattr(each, "feature", each) for name, each in features.items()}  # of a list of tags
    columns.classes = {name: tuple(each.names) for name, each in inner.items() if hasattr(each, "names")}
    return columns
