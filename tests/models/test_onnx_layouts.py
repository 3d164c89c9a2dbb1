"""Random chains of rearrangements and arithmetic, which may put the batch anywhere, against ONNX Runtime."""

import os

import numpy as np
import pytest

import jaxcov
from tests.models.onnx_graphs import assert_close, normal, runtime, write
from tests.tiers import in_tiers

SEEDS = 400 if os.environ.get("JAXCOV_SLOW") == "1" else 12


def regrouped(rng, shape):
    """With two axes merged, one split, or one of size 1 added."""
    i = int(rng.integers(len(shape)))
    factor = int(rng.choice([n for n in (1, 2, 3) if shape[i] % n == 0]))
    merged = (*shape[:i], int(np.prod(shape[i : i + 2])), *shape[i + 2 :])
    return (
        merged
        if len(shape) > 4 or rng.integers(2)
        else (*shape[:i], factor, shape[i] // factor, *shape[i + 1 :])
    )


def random_step(rng, shape):
    """Nodes from `a` to `b`, a constant `k` for them, and the new shape."""
    axis, order = int(rng.integers(len(shape))), rng.permutation(len(shape)).tolist()
    n, new = shape[axis], regrouped(rng, shape)
    partial = normal(*(size if rng.integers(2) else 1 for size in shape))

    def sized(size):
        return (*shape[:axis], size, *shape[axis + 1 :])

    options = [
        *[(f"{{b}} = Transpose<perm={order}>({{a}})", 0, tuple(shape[i] for i in order))] * 3,
        *[("{b} = Reshape({a}, {k})", np.int64(new), new)] * 3,
        ("{b} = Sub({k}, {a})", partial, shape),
        ("{b} = Add({a}, {k})", partial, shape),
        (f"{{b}} = Softmax<axis={axis}>({{a}})", 0, shape),
        (f"{{b}}m = ReduceMean<axes=[{axis}]>({{a}})  {{b}} = Sub({{a}}, {{b}}m)", 0, shape),
        (f"{{b}} = ReduceMax<axes=[{axis}]>({{a}})", 0, sized(1)),
        (f"{{b}}t = Tanh({{a}})  {{b}} = Concat<axis={axis}>({{a}}, {{b}}t)", 0, sized(2 * n)),
        (f"{{b}} = Gather<axis={axis}>({{a}}, {{k}})", rng.integers(-n, n, 2), sized(2)),
        ("{b} = MatMul({a}, {k})", normal(shape[-1], 3) / 2, (*shape[:-1], 3)),
        ("{b} = Tile({a}, {k})", np.int64([1 + (i == axis) for i in range(len(shape))]), sized(2 * n)),
    ]
    return options[rng.integers(len(options))]


def random_file(folder, rng, batch):
    shape, nodes, constants = (batch, 2, 3, 6), [], {}
    for i in range(8):
        text, constants[f"k{i}"], shape = random_step(rng, shape)
        nodes.append(text.format(a=f"t{i}", b=f"t{i + 1}", k=f"k{i}"))
    return write(folder, f"(float[{batch},2,3,6] t0) => (t8) {{ {'  '.join(nodes)} }}", **constants)


@pytest.mark.parametrize("seed", in_tiers(range(SEEDS), quick=4))
def test_a_batch_of_one_is_always_right(tmp_path, seed):
    path, x = random_file(tmp_path, np.random.default_rng(seed), 1), normal(2, 2, 3, 6)
    assert_close(jaxcov.load_model(path)(x).reshape(2, -1), [runtime(path, row[None]).ravel() for row in x])


@pytest.mark.parametrize("seed", in_tiers(range(SEEDS), quick=4))
def test_a_larger_batch_is_right_unless_refused(tmp_path, seed):
    rng, model = np.random.default_rng(seed), None
    while model is None or model.is_black_box:
        try:
            model = jaxcov.load_model(path := random_file(tmp_path, rng, 5))
            assert not model.is_black_box or "inputs of a batch" in model.black_box.reason
        except jaxcov.InputError as error:
            assert "inputs of a batch" in str(error)
    got, expected = np.reshape(model(x := normal(5, 2, 3, 6)), (5, -1)), runtime(path, x)
    # Wherever the batch ended up, the runtime's output is (outer, batch, inner).
    outers = [n for n in range(1, got.shape[1] + 1) if got.shape[1] % n == 0]
    assert (
        min(abs(got.reshape(5, n, -1).swapaxes(0, 1).ravel() - expected.ravel()).max() for n in outers) < 1e-4
    )
