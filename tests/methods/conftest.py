import pytest

from tests.methods.judging import make_cases


@pytest.fixture(scope="session")
def cases(tmp_path_factory, digit_models, digits):
    return make_cases(tmp_path_factory.mktemp("cases"), digit_models, digits)
