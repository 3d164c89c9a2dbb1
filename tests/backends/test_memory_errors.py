"""A job that runs out of memory says which settings to lower."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcov
from jaxcov.backends.loops import Loop
from jaxcov.core.errors import explaining_memory
from tests.runs.crashing import tiny_case


def fill_the_device(*_):
    jnp.zeros((2**24, 2**24)).block_until_ready()


@pytest.mark.parametrize(
    "job",
    [jaxcov.measure, jaxcov.mutate, jaxcov.prioritize, lambda model, x: jaxcov.audit(model, x, out=None)],
)
def test_jaxs_own_error_becomes_one_that_names_the_keywords(job, monkeypatch):
    monkeypatch.setattr(Loop, "__init__", fill_the_device)
    with pytest.raises(
        MemoryError, match="does not fit in memory; give a smaller batch_size= or shards="
    ) as raised:
        job(*tiny_case(30))
    assert isinstance(raised.value.__cause__, jax.errors.JaxRuntimeError)


def test_the_hosts_memory_counts_too_but_no_other_error():
    with pytest.raises(MemoryError, match="give a smaller rows="), explaining_memory("rows"):
        np.empty(2**50)
    with pytest.raises(RuntimeError, match="broken"), explaining_memory("rows"):
        raise RuntimeError("broken")
