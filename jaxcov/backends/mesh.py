"""One batch on each device, of this host and of others.

With several devices a kernel takes one batch for each, stacked along a new first axis that is sharded, and
each device runs the program that a lone one would. Every host runs the same loop on all the results. With
one device nothing is stacked, and host threads run the batches side by side.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcov.backends import batches as lanes
from jaxcov.backends.compiling import kernel, on_device
from jaxcov.core.buffers import take_rows

T = TypeVar("T")
U = TypeVar("U")
Job = Callable[[Sequence[T]], Sequence[U]]  # on `width()` items or fewer

_POLL_SECONDS = 0.1
_AXIS = "devices"
_EACH, _ALL = PartitionSpec(_AXIS), PartitionSpec()


def width() -> int:
    return jax.device_count()


@functools.cache
def _mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), _AXIS)


def _placed(x: Any, spec: PartitionSpec) -> jax.Array:
    """Each host hands over its own devices' part, so nothing crosses between hosts."""
    x = np.asarray(x)
    return jax.make_array_from_callback(x.shape, NamedSharding(_mesh(), spec), lambda index: x[index])


def shared(tree: T) -> T:
    """`on_device`, with a copy on every device."""
    tree = on_device(tree)
    return tree if width() == 1 else jax.tree.map(lambda leaf: _placed(leaf, _ALL), tree)


def dealt(batches: Sequence[T]) -> T:
    """Devices to spare repeat the first."""
    if width() == 1:
        return batches[0]
    every = [*batches, *[batches[0]] * (width() - len(batches))]
    return jax.tree.map(lambda *leaves: _placed(np.stack(leaves), _EACH), *every)


@functools.cache
def _everywhere() -> Any:
    def gathered(leaves: list[jax.Array]) -> jax.Array:
        return lax.all_gather(jax.numpy.concatenate([leaf.ravel().view(np.uint8) for leaf in leaves]), _AXIS)

    return jax.jit(jax.shard_map(gathered, mesh=_mesh(), in_specs=_EACH, out_specs=_ALL, check_vma=False))


def _from_all_hosts(tree: T) -> T:
    """As one row of bytes from each device, since a collective costs milliseconds however little it holds."""
    if not (leaves := jax.tree.leaves(tree)):
        return tree
    ends = np.cumsum([leaf.nbytes // width() for leaf in leaves])
    parts = iter(np.split(np.asarray(_everywhere()(leaves)), ends, axis=1))
    return jax.tree.map(lambda leaf: next(parts).copy().view(leaf.dtype).reshape(leaf.shape), tree)


def collected(tree: T, count: int) -> list[T]:
    """Undoes `dealt`. A lone device keeps its arrays, and is not waited for."""
    if width() == 1:
        return [tree]
    tree = _from_all_hosts(tree) if jax.process_count() > 1 else jax.tree.map(np.asarray, tree)
    return [take_rows(tree, (index, ...)) for index in range(count)]


@functools.cache
def across(function: Callable[..., Any], common: tuple[int, ...], donate: tuple[int, ...] = ()) -> Any:
    """`kernel(function)` for arguments that are `dealt`, but for the `common` ones, which are `shared`."""
    if width() == 1:
        return kernel(function, donate=donate)

    def one(*arguments: Any) -> Any:
        own = (tree if i in common else take_rows(tree, 0) for i, tree in enumerate(arguments))
        return jax.tree.map(lambda leaf: jax.numpy.asarray(leaf)[None], function(*own))

    def every(*arguments: Any) -> Any:
        specs = tuple(_ALL if i in common else _EACH for i in range(len(arguments)))
        return jax.shard_map(one, mesh=_mesh(), in_specs=specs, out_specs=_EACH, check_vma=False)(*arguments)

    return kernel(every, donate=donate)


def described(result: T) -> T:
    """What a kernel from `across` will give, as an argument for lowering another."""
    sharding = None if width() == 1 else NamedSharding(_mesh(), _EACH)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), result)


@functools.cache
def merging(merge: Callable[..., Any]) -> Any:
    """A kernel that gives each device the fold of all devices' states, by `merge(constants, a, b)`."""

    def gathered(constants: Any, state: Any) -> Any:
        every = lax.all_gather(state, _AXIS)
        states = (take_rows(every, index) for index in range(width()))
        return functools.reduce(functools.partial(merge, constants), states)

    return across(gathered, (0,))


class Batched:
    """`function(*constants, *batch)`, for any number of batches of one shape."""

    def __init__(self, function: Callable[..., Any], *constants: Any) -> None:
        self._constants, self._kernel = shared(constants), across(function, tuple(range(len(constants))))

    def lower(self, *blank: Any) -> Any:
        """Returns the shapes and types of one batch's result."""
        self._lowered = self._kernel.lower(*self._constants, *dealt([blank]))
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[width() > 1 :], x.dtype), self._lowered.out_info
        )

    def compile(self) -> None:
        self._kernel = self._lowered.compile()

    def __call__(self, batches: Iterable[Sequence[Any]]) -> list[Any]:
        results = []
        for some in chunked(batches):
            results += collected(self._kernel(*self._constants, *dealt(some)), len(some))
        return results


def chunked(items: Iterable[T]) -> Iterator[list[T]]:
    """One for each device."""
    items = iter(items)
    return iter(lambda: list(itertools.islice(items, width())), [])


def each(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`lanes.spread`, but hosts use no threads, since their collectives must keep one order."""
    return lanes.spread(function, items) if jax.process_count() == 1 else map(function, items)


def spread(job: Job[T, U], items: Iterable[T]) -> Iterator[U]:
    """Each item's result, in order."""
    return itertools.chain.from_iterable(each(job, chunked(items)))


class Queue(Generic[T, U]):
    """Items under way, whose results are taken in the order sent."""

    def __init__(self, job: Job[T, U], submit: Callable[..., Future[Sequence[U]]]) -> None:
        self._job, self._submit = job, submit
        self.items: list[T] = []
        self._results: list[Any] = []  # of the first items: futures on one device, and else values

    def __len__(self) -> int:
        return len(self.items)

    def send(self, item: T) -> None:
        self.items.append(item)
        if width() == 1:
            self._results.append(self._submit(self._job, [item]))

    def wait(self, stop: Callable[[], bool]) -> bool:
        """Waits while a thread has the first item, and returns True if `stop` ends the wait first."""
        while width() == 1 and wait(self._results[:1], _POLL_SECONDS).not_done:
            if stop():
                return True
        return False

    def take(self, *, abandon: bool = False) -> U | None:
        """The first item's result. To `abandon` is to start no more of them; those give None."""
        if width() == 1:
            if abandon:
                for future in self._results:
                    future.cancel()
            future = self._results.pop(0)
            result = None if future.cancelled() else future.result()[0]
        else:
            self._results = self._results or list([None] if abandon else self._job(self.items[: width()]))
            result = self._results.pop(0)
        del self.items[0]
        return result


@contextlib.contextmanager
def queue(job: Job[T, U], halt: threading.Event | None = None) -> Iterator[Queue[T, U]]:
    """Yields a queue for `job`. `halt` is set while the block's end waits for the jobs under way."""
    halt = halt or threading.Event()
    with contextlib.ExitStack() as stack:
        stack.callback(halt.clear)
        threads = stack.enter_context(lanes.pool())
        stack.callback(halt.set)
        yield Queue(job, threads.submit)
