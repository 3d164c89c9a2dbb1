import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from jaxcov import InputError, load_data

X, Y = [[0.5, 2], [1, -3], [0, 4]], [1, 0, 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.tensor(X, requires_grad=True),
        lambda: torch.tensor(X, dtype=torch.bfloat16),
        lambda: list(torch.tensor(X, requires_grad=True)),
        lambda: jnp.array(X, jnp.bfloat16),
        lambda: pd.DataFrame(X),
        lambda: pd.DataFrame(X, columns=["a", "b"]).convert_dtypes(),
        lambda: pd.Series(map(np.array, X)),
        lambda: np.array(X, object),
        lambda: scipy.sparse.csr_array(X),
        lambda: X,
    ],
)
def test_what_callers_hold(make):
    assert load_data(make()).x.tolist() == X
    for data in (load_data((make(), torch.tensor(Y))), load_data(make(), pd.Series(["b", "a", "b"]))):
        assert (data.x.dtype.kind, data.x.tolist(), data.y.tolist()) == ("f", X, Y)


def test_two_rows_are_no_pair():
    assert load_data(((1, 2), (3, 4))).x.tolist() == [[1, 2], [3, 4]]
    assert load_data([np.eye(3), np.eye(3)]).x.shape == (2, 3, 3)


def test_a_frame_is_read_as_a_table():
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(id=[7, 8, 9], kind=pd.Categorical(["u", "t", "u"]))
    data = load_data(frame)
    assert (data.x.tolist(), data.y.tolist(), data.features, data.classes) == (X, Y, ("a", "b"), ("t", "u"))
    # A run saves the result, and would hand any settings to the reader of that file.
    assert load_data(frame, label_column="kind").options.given() == {}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([[1, 2], [3], [4, 5]], r"row 1 of the inputs has shape \(1,\), but others \(2,\)"),
        ([[[1], [2]], [[3], [4, 5]], [[6], [7]]], "row 1 of the inputs is ragged"),
        ([[1, 2], [3, None], [5, 6]], "must be numbers, but row 1"),
        ([[1, 2], [3, 4], [5, "six"]], "must be numbers, but row 2"),
        ([], "one or more rows"),
        ({1, 2}, "cannot read data from a set"),
        ((np.eye(2), np.eye(2)), r"may be \(x, y\) or two inputs"),
        ((X, [0, 1]), "3 inputs but labels of shape"),
        ([[1, 2], [3, -1e39]], r"row 1 .* -1e\+39, which is beyond float32's range, in position 1"),
        (np.float16([[1], [np.inf]]), "row 1 .* an infinity"),
        (np.ma.masked_less(X, 0), "row 1 .* NaN"),
        (pd.DataFrame({"a": [1, None], "y": [0, 1]}), "row 1 .* NaN .* column 'a'"),
        (pd.DataFrame({"a": [1, 2, "?!"], "y": [0, 1, 0]}), "row 2"),
        (pd.DataFrame({"a": pd.to_datetime(["2020-01-01"]), "b": [1], "y": [0]}), "must be numbers"),
    ],
)
def test_bad_objects(value, message):
    with pytest.raises(InputError, match=message):
        load_data(value)
