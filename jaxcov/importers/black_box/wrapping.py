"""Makes a model of anything that can be called on a batch."""

from collections.abc import Callable, Iterable
from typing import Any

from jaxcov.core.errors import InputError
from jaxcov.core.task import task_named
from jaxcov.graph.graph import Graph, GraphBuilder
from jaxcov.graph.host_call import BlackBox, HostCall
from jaxcov.graph.model import Model
from jaxcov.graph.model_builder import ModelBuilder, OpenShape
from jaxcov.graph.ops import Shape
from jaxcov.graph.preprocessing import Preprocessing
from jaxcov.importers.black_box.answers import name_classes
from jaxcov.importers.black_box.estimators import describe_estimator, is_estimator

NODE = "black_box"

_MOST_CHANNELS = 4


def make_graph(call: HostCall, shape: Shape, head: str = "linear") -> Graph:
    """Returns the graph of a black box that takes rows of this shape."""
    channels_first = len(shape) == 3 and shape[0] <= _MOST_CHANNELS < shape[2]
    net = GraphBuilder((*shape[1:], shape[0]) if channels_first else shape)
    net.add(NODE, call, activation=head)
    return net.graph(channels_first=channels_first)


def make_model(box: BlackBox, input_shape: OpenShape | None = None, **known: Any) -> Model:
    """Returns a model that `binding.black_boxes` has yet to fit to a job's data."""
    call = HostCall(box, (len(known.get("classes") or "1"),))
    builder = ModelBuilder(input_shape, lambda shape: (make_graph(call, shape), {}))
    scaling = Preprocessing(None if box.is_scaled else 1.0)
    model = Model(
        make_graph(call, tuple(n or 1 for n in input_shape or (1,))), {}, scaling, box.name, **known
    )
    return model.changed(builder=builder if builder.is_open else None)


def explain_black_box(model: Model) -> str | None:
    """Returns why a model is a black box, and how it is run, or None if it is none."""
    if not (call := model.graph.host_call):
        return None
    alone = "; it gets one row at a time, as its answers depend on the rest of a batch"
    return call.box.reason + (alone if call.row_by_row else "")


def black_box(
    predict: Callable[[Any], Any] | Any,
    *,
    classes: Iterable[Any] | None = None,
    task: str | None = None,
    name: str | None = None,
) -> Model:
    """Makes a model of a function or a scikit-learn estimator, for the searches that need no gradient.

    The function gets batches in the data's own form: an array of its type and units, or a frame with its
    columns. It is called from one thread at a time.

    Args:
        predict: A function from a batch to scores, probabilities, labels or quantities, or a fitted
            estimator or pipeline.
        classes: The labels that its scores stand for, in order. By default those of the estimator, or else
            as for any model.
        task: What its output means, as for `--task`, where the output and the labels leave that open.
        name: By default that of the function or of the estimator's class.

    Returns:
        A model that `audit`, `generate` and `replay` take. Calling it calls the function.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(40, 2))
        >>> box = jaxcov.black_box(lambda rows: np.where(rows[:, 0] > 0, "right", "left"), name="side")
        >>> box.is_black_box, box(x[:2]).tolist()
        (True, ['right', 'right'])
    """
    known: dict[str, Any] = {}
    if is_estimator(predict):
        box, known = describe_estimator(predict, name or type(predict).__name__)
    elif callable(function := predict if callable(predict) else getattr(predict, "predict", None)):
        own = getattr(predict, "__name__", None) or getattr(predict, "name", None) or type(predict).__name__
        box = BlackBox(function, name or str(own).strip("<>"), "it is a Python function")
    else:
        raise InputError(f"a black box is a function or has a method predict, got a {type(predict).__name__}")
    if classes is not None:
        known["classes"] = name_classes(classes)
    if task:
        known["task"] = task_named(task)
    return make_model(box, **known)
