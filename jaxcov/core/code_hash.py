"""Hashes a user's code as it is loaded, with the functions and values that it refers to.

A file's text would not do: it may have been edited since it was imported, and a notebook has none.
"""

import argparse
import collections
import dataclasses
import dis
import functools
import hashlib
import inspect
import numbers
import operator
import re
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import jax
import numpy as np

from jaxcov.core.inputs import as_numpy, is_instance

_INSTALLED = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_PLAIN = (type(None), type(...), numbers.Number, str, bytes, range, slice, PurePath, re.Pattern, np.dtype)
_ARRAYS = (np.ndarray, np.generic, jax.Array)
# What a wrapper holds its function or arguments under.
_WRAPPED = ("__wrapped__", "__func__", "func", "args", "keywords", "fget")
_GETTERS = (operator.itemgetter, operator.attrgetter)
_JITTED: Any = type(jax.jit(abs))
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
# The special methods that dataclasses and named tuples generate, apart from `__init__`.
_GENERATED = re.compile(
    "__(repr|eq|hash|[lg][te]|(set|del)attr|[gs]etstate|replace|new|getnewargs|annotate.*)__"
)


def is_installed(module: str) -> bool:
    """Tells whether a module belongs to Python, to jaxcov or to an installed library."""
    package = module.partition(".")[0]
    if package == "jaxcov" or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    return package != "__main__" and bool(file) and any(map(Path(str(file)).is_relative_to, _INSTALLED))


def _list_names(code: types.CodeType) -> Iterator[tuple[str, bool]]:
    """Yields each name that the code reads, and whether it is a global. The others are attributes."""
    for step in dis.get_instructions(code):
        if step.opcode in dis.hasname:
            yield step.argval, step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _list_names(constant)


def _read_closure(function: types.FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]


class CodeHash:
    """Follows the code of `package` and of modules that are not installed. Other code counts by its name."""

    def __init__(self, root: Any, package: str) -> None:
        self.modules: set[str] = set()  # whose code was followed
        self.code: set[types.CodeType] = set()
        self._package, self._hash = package, hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}  # it keeps each object, so that no id is used twice
        self._add(root)
        self.sha256 = self._hash.hexdigest()

    def _follows(self, module: str | None) -> bool:
        name = module or "__main__"
        followed = name.partition(".")[0] == self._package != "jaxcov" or not is_installed(name)
        if followed:
            self.modules.add(name)
        return followed

    def _add(self, value: Any) -> None:
        if isinstance(value, _ARRAYS):
            is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            array = np.asarray(jax.random.key_data(value) if is_key else value)  # type: ignore[arg-type]
            self._add((array.dtype.str, array.shape))
            self._hash.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
        elif isinstance(value, (*_PLAIN, *_GETTERS, bytearray)):
            self._hash.update(f"{value!r};".encode())
        elif id(value) in self._seen and not isinstance(value, tuple | frozenset | types.CodeType):
            self._add(self._seen[id(value)][0])
        else:
            if not isinstance(value, tuple | frozenset | types.CodeType):  # which Python may share or not
                self._seen[id(value)] = len(self._seen), value
            self._hash.update(b"(")
            for part in self._list_parts(value):
                self._add(part)
            self._hash.update(b")")

    def _list_parts(self, value: Any) -> list[Any]:
        kind = type(value)
        own_class = [kind] if self._follows(kind.__module__) else []  # a container may have methods
        if isinstance(value, tuple | list | collections.deque):
            return [*own_class, *value]
        if isinstance(value, set | frozenset):
            return sorted(CodeHash(item, self._package).sha256 for item in value)
        if isinstance(value, Mapping):
            return [*own_class, *value.items()]
        if isinstance(value, types.CodeType):
            self.code.add(value)
            return [value.co_code, value.co_names, value.co_consts, value.co_varnames]
        if isinstance(value, types.FunctionType) and self._follows(value.__globals__.get("__name__")):
            return self._list_function_parts(value)
        if isinstance(value, type):
            return self._list_class_parts(value) if self._follows(value.__module__) else [value.__qualname__]
        if isinstance(value, types.ModuleType):
            return [value.__name__]
        return self._list_object_parts(value)

    def _list_function_parts(self, function: types.FunctionType) -> list[Any]:
        names, scope = tuple(dict.fromkeys(_list_names(function.__code__))), function.__globals__
        read = [scope[name] for name, is_global in names if is_global and name in scope]
        read += _read_closure(function)
        for each in read:  # it grows by what the code reads of the user's other modules
            if isinstance(each, types.ModuleType) and self._follows(each.__name__):
                members = (vars(each)[name] for name, _ in names if name in vars(each))
                read += [member for member in members if all(member is not known for known in read)]
        read += [vars(function)[name] for name, _ in names if name in vars(function)]
        return [function.__code__, function.__defaults__, function.__kwdefaults__, *read]

    def _list_class_parts(self, kind: type) -> list[Any]:
        members = {name: each for name, each in vars(kind).items() if not name.startswith(("__", "_abc_"))}
        for name, each in vars(kind).items():
            is_generated = _GENERATED.fullmatch(name) or (
                name == "__init__" and dataclasses.is_dataclass(kind)
            )
            if name == "__call__" or (isinstance(each, types.FunctionType) and not is_generated):
                members[name] = each
        return [kind.__bases__, *sorted(members.items())]

    def _is_setting(self, value: Any) -> bool:
        """Tells whether a value that a library holds is one that the user may have given it."""
        if isinstance(value, tuple):
            return all(map(self._is_setting, value))
        return isinstance(value, (*_PLAIN, *_ARRAYS, types.FunctionType))

    def _list_library_contents(self, value: Any) -> list[Any]:
        """Returns the numbers of a library's tensor or network, or what its function was made with."""
        if is_instance(value, "torch", "Tensor"):
            return [as_numpy(value)]
        if is_instance(value, "torch.nn", "Module"):
            return list(value.state_dict().items())
        if isinstance(value, types.BuiltinMethodType):
            return [value.__self__]
        if isinstance(value, types.FunctionType):
            is_made = "<locals>" in value.__qualname__ or self._follows(value.__module__)
            return list(filter(self._is_setting, _read_closure(value))) if is_made else []
        return list(filter(self._is_setting, jax.tree.leaves(value)))

    def _list_object_parts(self, value: Any) -> list[Any]:
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, _JITTED):  # its attributes are lost on the way to a worker
            return [value.__getstate__()["fun"]]
        if is_instance(value, "pandas", "DataFrame") or is_instance(value, "pandas", "Series"):
            return [value.to_numpy(), *(axis.to_numpy() for axis in value.axes)]
        if is_instance(value, "keras", "Layer"):  # whose attributes change when it is called
            return [type(value), *value.get_weights()]
        if dataclasses.is_dataclass(value):
            compared = (field.name for field in dataclasses.fields(value) if field.compare)
            return [type(value), *((name, getattr(value, name, None)) for name in compared)]
        state, contents = dict(getattr(value, "__dict__", {})), []
        if self._follows(type(value).__module__) or isinstance(value, _NAMESPACES):
            slots = inspect.getmembers(type(value), inspect.ismemberdescriptor)
            state |= {name: getattr(value, name, None) for name, _ in slots}
        else:  # the rest of a library's object may be caches and locks
            state = {
                name: part
                for name, part in state.items()
                if isinstance(part, (*_PLAIN, *_ARRAYS)) or (name[0] != "_" and self._is_setting(part))
            }
            contents = self._list_library_contents(value)
        is_wrapper = callable(value) or isinstance(value, property | classmethod | functools.cached_property)
        wrapped = [getattr(value, name, None) for name in _WRAPPED] if is_wrapper else []
        public = sorted(item for item in state.items() if not item[0].startswith("__"))
        return [type(value), getattr(value, "__name__", None), *public, *wrapped, *contents]


@functools.cache
def hash_package() -> str:
    """Returns the SHA-256 of jaxcov's own source files."""
    root, found = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        found.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return found.hexdigest()
