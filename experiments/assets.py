"""Where the public data, third-party models and reference values lie. None of them is in this repository."""

import os
from pathlib import Path
from typing import Any

ASSETS = Path(os.environ.get("JAXCOV_ASSETS", Path(__file__).resolve().parents[2] / "shared")).absolute()

LENETS = [
    f"{name}@{ASSETS}/models/deepxplore/mnist/Model{i}.h5"
    for i, name in enumerate(("lenet1", "lenet4", "lenet5"), 1)
]
PDF_MODELS = [f"pdf{i}@{ASSETS}/models/deepxplore/pdf/Model{i}.h5" for i in (1, 2, 3)]
CIFAR, IMAGENET = ASSETS / "data/cifar10.npz", ASSETS / "data/imagenet"
LENET1, LENET5, RESNET20 = (
    ASSETS / f"models/deephunter/{name}.h5" for name in ("lenet1", "lenet5", "resnet")
)
CIFAR_SCALING: dict[str, Any] = {
    "divide": 1,
    "mean": (125.307, 122.95, 113.865),
    "std": (62.9932, 62.0887, 66.7048),
}
MNIST, PDF, DRIVING = (ASSETS / "data" / name for name in ("mnist.npz", "pdf.npz", "driving/frames.npz"))
IMAGENET_SCALING: dict[str, Any] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
STELLAR_LSTM, TESTRNN_LSTM = ASSETS / "models/deepstellar/model.h5", ASSETS / "models/testrnn/mnist_lstm.h5"
