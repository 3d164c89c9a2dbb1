"""The field's own files, from Keras 2.0.8 to 2.3.0, against accuracies measured without this library."""

import numpy as np
import pytest

import jaxcov

pytestmark = pytest.mark.integration

PUBLISHED = {
    "lenet1@deepxplore/mnist/Model1.h5": ("mnist", 9788),
    "lenet4@deepxplore/mnist/Model2.h5": ("mnist", 9852),
    "lenet5@deepxplore/mnist/Model3.h5": ("mnist", 9881),
    "pdf1@deepxplore/pdf/Model1.h5": ("pdf", 1891),
    "pdf2@deepxplore/pdf/Model2.h5": ("pdf", 1899),
    "pdf3@deepxplore/pdf/Model3.h5": ("pdf", 1879),
    "deephunter/lenet1.h5": ("mnist", 9755),
    "deephunter/lenet4.h5": ("mnist", 9887),
    "deephunter/lenet5.h5": ("mnist", 9897),
    "deephunter/resnet.h5": ("cifar10", 915),
    "deepstellar/model.h5": ("mnist", 9825),
    "testrnn/mnist_lstm.h5": ("mnist", 9871),
}
SCALING = {
    "mnist": (0, 255),
    "pdf": (0, 1),
    "cifar10": ((125.307, 122.95, 113.865), (62.9932, 62.0887, 66.7048)),
}


@pytest.mark.parametrize("spec", PUBLISHED)
def test_published_models_have_their_accuracy(spec, assets):
    (data, right), (architecture, at, file) = PUBLISHED[spec], spec.rpartition("@")
    model, (mean, std) = jaxcov.load_model(f"{architecture}{at}{assets / 'models' / file}"), SCALING[data]
    with np.load(assets / "data" / f"{data}.npz") as arrays:
        x, y = (arrays["x_test"] - np.float32(mean)) / np.float32(std), arrays["y_test"]
    predicted = np.concatenate([model(batch).argmax(axis=1) for batch in np.split(x, len(x) // 250)])
    assert (predicted == y).sum() == right
