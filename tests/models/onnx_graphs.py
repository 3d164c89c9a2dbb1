"""Small ONNX graphs, written in the tests and run by ONNX Runtime."""

import jax
import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

import jaxcov
from jaxcov.backends.cpu.rules import lower, pack
from jaxcov.graph.module import GraphModule

onnxruntime.set_default_logger_severity(4)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def write(folder, text, opset=17, extra="", **weights):
    """A file from ONNX's text form of a graph. A weight that is given as a shape is drawn at random."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "custom": 1]>'
    model = onnx.parser.parse_model(f"{header} net {text} {extra}")
    for seed, (name, value) in enumerate(weights.items()):
        array = normal(*value, seed=seed) / 2 if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(model, path := folder / "net.onnx")
    return path


def runtime(path, x, **others):
    """The first output."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    (name,) = (each.name for each in session.get_inputs() if each.name not in others)
    return session.run(None, {name: x, **others})[0]


def one_by_one(path, x):
    return np.concatenate([runtime(path, row[None]) for row in x])


def assert_close(got, expected):
    assert np.shape(got) == np.shape(expected)
    np.testing.assert_allclose(got, expected, atol=1e-4, rtol=0)


def as_graph_input(model, x):
    x = np.asarray(x, np.float32)
    return np.moveaxis(x, 1, -1) if model.graph.channels_first else x


def trace_of(model, x, read):
    """`read` of the trace of the plain graph."""
    run = jax.jit(lambda params, x: read(GraphModule(model.graph).apply({"params": params}, x)))
    return run(model.params, as_graph_input(model, x))


def layer_values(model, x):
    return trace_of(model, x, lambda trace: {name: value.array for name, value in trace.layers.items()})


def lowered_with_gradient(model, x, weights):
    """The lowered graph's flat output, and the gradient of its sum under `weights` in the source's layout."""
    graph = lower(model.graph, "cpu", 16)

    def total(x, params):
        y = GraphModule(graph).apply({"params": params}, x).output
        return (y * weights.reshape(y.shape)).sum(), y

    slope, y = jax.jit(jax.grad(total, has_aux=True))(as_graph_input(model, x), pack(graph, model.params))
    return y, np.moveaxis(slope, -1, 1) if graph.channels_first else slope


def assert_survives_saving(model, folder):
    jaxcov.save_model(model, folder / "saved.safetensors")
    saved = jaxcov.load_model(folder / "saved.safetensors")
    assert saved.graph == model.graph
    jax.tree.map(np.testing.assert_array_equal, saved.params, model.params)


def tensor_info(name, array):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
