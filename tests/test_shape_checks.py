"""Under pytest, a call that breaks a shape annotation of the package fails."""

import jax
import numpy as np
import pytest
from jaxtyping import TypeCheckError

from jaxcov.search.gradient import edits

TOKENS = np.int32([[1, 2, 3], [4, 5, 6]])


def test_the_right_shapes_pass():
    assert jax.jit(edits.edit_distance)(TOKENS, TOKENS[:, :2]).tolist() == [1, 1]


@pytest.mark.parametrize("wrong", [TOKENS[0], TOKENS[:1], np.float32(TOKENS)], ids=["rank", "size", "dtype"])
@pytest.mark.parametrize("function", [edits.edit_distance, jax.jit(edits.edit_distance)], ids=["call", "jit"])
def test_a_wrong_argument_is_caught(function, wrong):
    with pytest.raises(TypeCheckError, match="parameter 'b'"):
        function(TOKENS, wrong)


def test_a_wrong_result_is_caught(monkeypatch):
    monkeypatch.setattr(edits.lax, "scan", lambda *_: (TOKENS, None))  # three distances for two rows
    with pytest.raises(TypeCheckError, match="return value"):
        edits.edit_distance(TOKENS, TOKENS)
