"""The onnx package's own cases, for every operation that is accepted.

A case's first input becomes one input of a model, and its other inputs become weights. Three cases of each
operation are computed, or all with JAXCOV_SLOW=1; every case is translated, and only those that
onnx_refused.toml lists may be refused.
"""

import collections
import os
import runpy
import tomllib
import warnings
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case import node as node_cases

from jaxcov import InputError
from jaxcov.graph.module import GraphModule
from jaxcov.importers.onnx.file import as_program
from jaxcov.importers.onnx.interface import Interface
from jaxcov.importers.onnx.registry import CONVERTERS
from tests.models.onnx_graphs import tensor_info

SLOW = os.environ.get("JAXCOV_SLOW") == "1"
REFUSED = tomllib.loads(Path(__file__).with_name("onnx_refused.toml").read_text())
RECURRENT = ("RNN", "GRU", "LSTM")
# Their cases give constants, or reverse parts of sequences. test_onnx.py has them.
ELSEWHERE = {"Shape", "Size", "ReverseSequence"}


@pytest.fixture(scope="module")
def cases():
    """Importing a module of cases makes them. All modules take far longer than these."""
    wanted = {name.lower() for name in CONVERTERS} | {"batchnorm", "instancenorm"}
    found = collections.defaultdict(list)

    def record(node, inputs, outputs, name, **settings):
        if node.op_type in CONVERTERS and not node.domain:
            arrays = [
                [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in each]
                for each in (inputs, outputs)
            ]
            stated = (each.version for each in settings.get("opset_imports", ()))
            opset = max(next(stated, onnx.defs.onnx_opset_version()), 7)
            if all(isinstance(x, np.ndarray | np.generic) for each in arrays for x in each):
                inputs, outputs = ([np.array(x) for x in each] for each in arrays)
                found[node.op_type].append(
                    (name, onnx.NodeProto.FromString(node.SerializeToString()), opset, inputs, outputs)
                )

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(node_cases, "expect", record)
        for file in sorted(Path(node_cases.__file__).parent.glob("*.py")):
            if file.stem.replace("_", "") in wanted:
                runpy.run_module(f"{node_cases.__name__}.{file.stem}")
    return found


def wrapped(node, opset, inputs, output, expected):
    """The case as a model with a batch axis, with its input and its output."""
    names = list(filter(None, node.input))
    weights = dict(zip(names[1:], inputs[1:], strict=True))
    if node.op_type in RECURRENT:  # their second axis is the batch
        first = any(each.name == "layout" and each.i for each in node.attribute)
        x, y = inputs[0].swapaxes(0, 1 - first), expected if first else np.moveaxis(expected, -2, 0)
        nodes = [helper.make_node("Transpose", ["_x"], names[:1], perm=[1 - first, int(first), 2]), node]
    else:
        x, y = inputs[0].reshape(1, -1), expected[None]
        weights |= {"_in": np.array(inputs[0].shape, np.int64), "_out": np.array(y.shape)}
        before, after = (
            helper.make_node("Reshape", *ends)
            for ends in ((["_x", "_in"], names[:1]), ([output, "_out"], ["_y"]))
        )
        nodes, output = [before, node, after], "_y"
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "case", [tensor_info("_x", x)], [tensor_info(output, y)], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), x, y


@pytest.mark.parametrize("op_type", sorted(CONVERTERS.keys() - ELSEWHERE))
def test_a_case_is_right_or_known_to_be_refused(cases, op_type):
    accepted, refused = [], collections.defaultdict(list)
    for name, node, opset, inputs, outputs in cases[op_type]:
        for output, expected in zip(filter(None, node.output), outputs, strict=True):
            if inputs[0].size and expected.size:
                model, x, y = wrapped(node, opset, inputs, output, expected)
                try:
                    graph, params = Interface(as_program(model)).build(x.shape[1:])
                except InputError:
                    refused[name].append(output)
                else:
                    assert graph.nodes[-1].shape == y.shape[1:], name
                    accepted.append((name, graph, params, x.astype(np.float32), y))
    assert {name: " ".join(outputs) for name, outputs in refused.items()} == REFUSED.get(op_type, {})
    assert accepted
    chosen = accepted if SLOW else accepted[:: -(-len(accepted) // 3)]
    names, graphs, params, inputs, expected = zip(*chosen, strict=True)

    def run(params, inputs):
        return [
            GraphModule(g).apply({"params": w}, x).output
            for g, w, x in zip(graphs, params, inputs, strict=True)
        ]

    for name, got, y in zip(names, jax.jit(run)(params, inputs), expected, strict=True):
        np.testing.assert_allclose(
            got.reshape(y.shape), y.astype(np.float32), rtol=1e-6, atol=1e-4, err_msg=name
        )
