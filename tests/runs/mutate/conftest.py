import pytest

import jaxcov


@pytest.fixture(scope="session")
def reduced(digit_models, tmp_path_factory):
    out = tmp_path_factory.mktemp("mutate") / "run"
    return jaxcov.mutate(digit_models[1], "digits", mutants=25, reduce="probe", probe_rows=64, out=out)
