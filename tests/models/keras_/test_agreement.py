"""The importer against Keras itself."""

import pytest

from tests.models.keras_.agreement import assert_agrees
from tests.models.keras_.architectures import SMALL
from tests.models.keras_.recording import record

pytestmark = pytest.mark.filterwarnings("ignore:.*mask")


@pytest.mark.parametrize("name", SMALL)
def test_every_layer_agrees_with_keras(name, tmp_path):
    record(name, tmp_path)
    assert_agrees(tmp_path)
