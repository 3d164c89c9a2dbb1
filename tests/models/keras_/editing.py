import contextlib
import json

import h5py

from tests.models.keras_.architectures import randomised


def saved(model, path):
    randomised(model).save(path)
    return path


@contextlib.contextmanager
def edited(path):
    """An `.h5` file and its architecture, which is written back."""
    with h5py.File(path, "r+") as file:
        yield file, (config := json.loads(file.attrs["model_config"]))
        file.attrs["model_config"] = json.dumps(config)
