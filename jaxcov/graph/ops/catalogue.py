"""The operations that a saved model may name: all in this package. Their names and fields are its format."""

import importlib
import pkgutil

from jaxcov.graph import ops

_MODULES = [
    importlib.import_module(f"{ops.__name__}.{module.name}") for module in pkgutil.iter_modules(ops.__path__)
]
OPS: dict[str, type[ops.Op]] = {
    name: op
    for module in _MODULES
    for name, op in vars(module).items()
    if isinstance(op, type) and issubclass(op, ops.Op)
}
