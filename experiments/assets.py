"""Where the public data, third-party models and reference values lie. None of them is in this repository."""

import os
from pathlib import Path

ASSETS = Path(os.environ.get("JAXCOV_ASSETS", Path(__file__).resolve().parents[2] / "shared")).absolute()

LENETS = [
    f"{name}@{ASSETS}/models/deepxplore/mnist/Model{i}.h5"
    for i, name in enumerate(("lenet1", "lenet4", "lenet5"), 1)
]
PDF_MODELS = [f"pdf{i}@{ASSETS}/models/deepxplore/pdf/Model{i}.h5" for i in (1, 2, 3)]
MNIST, PDF, DRIVING = (ASSETS / "data" / name for name in ("mnist.npz", "pdf.npz", "driving/frames.npz"))
