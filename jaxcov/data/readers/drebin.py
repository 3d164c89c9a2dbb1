"""Drebin's sparse features: one file per app, with one `family::item` on each line."""

import itertools
import re
from collections import Counter
from pathlib import Path

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.files import reading
from jaxcov.data.dataset import Dataset
from jaxcov.data.readers.folders import entries
from jaxcov.data.readers.text import read_lines
from jaxcov.data.tables.formats import read_keyed_rows

# Adding a line to an app's manifest leaves its code, and so what it does, as it was.
MANIFEST_FAMILIES = frozenset({"activity", "feature", "intent", "permission", "provider", "service_receiver"})
MALWARE, BENIGN = 0, 1

_APPS, _LABELS = "feature_vectors", "sha256_family.csv"
_STRAY = ("thumbs.db", "desktop.ini", _LABELS)


def may_be_added(feature: str) -> bool:
    family, separator, _ = feature.partition("::")
    return not separator or family.lower() in MANIFEST_FAMILIES


def read_vocabulary(path: Path) -> tuple[str, ...]:
    """Reads feature names, one on each line, in the order of a model's inputs."""
    with reading(path, "a list of features"):
        names = tuple(read_lines(path).values())
        if not names:
            raise InputError("it lists no feature")
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"the feature {twice[0]!r} stands twice")
        return names


def _read_app(path: Path) -> set[str]:
    with reading(path, "a list of family::item features"):
        lines = read_lines(path)
        features = {line.partition("::") for line in lines.values() if "::" in line}
        if lines and not features:
            raise InputError(f"line {min(lines)} is not of the form family::item, nor is any other")
        return {f"{family.strip().lower()}::{item.strip()}" for family, _, item in features}


def _labels(folder: Path, apps: list[Path]) -> np.ndarray | None:
    """Returns each app's label, from Drebin's list of its malware. Every other app is benign."""
    path = next((place / _LABELS for place in (folder, folder.parent) if (place / _LABELS).exists()), None)
    if path is None:
        return None
    with reading(path, "a table of malware"):
        malware = {row["sha256"].lower() for row in read_keyed_rows(path, "sha256").values()}
    return np.array([MALWARE if malware & {app.name.lower(), app.stem.lower()} else BENIGN for app in apps])


def is_drebin(folder: Path) -> bool:
    return folder.name == _APPS or (folder / _APPS).is_dir()


def holds_apps(folder: Path) -> bool:
    """Tells whether a folder of any name holds Drebin's feature lists, by how its first files begin."""
    paths = (Path(entry.path) for entry in entries(folder) if entry.is_file())
    for path in itertools.islice(paths, 100):
        with reading(path, "a list of family::item features"), path.open("rb") as file:
            if re.search(rb"^\W*\w+ *::", file.read(4096), re.MULTILINE):
                return True
    return False


def read_drebin(folder: Path) -> Dataset:
    """Rows are the apps in order of file name; columns are all their features, sorted."""
    import scipy.sparse  # slow to import, and needed by this reader alone

    folder = folder.absolute() / _APPS if (folder / _APPS).is_dir() else folder.absolute()
    apps = [Path(e.path) for e in entries(folder) if e.is_file() and e.name.lower() not in _STRAY]
    seen: dict[str, int] = {}
    rows = [np.array([seen.setdefault(name, len(seen)) for name in _read_app(app)], np.int32) for app in apps]
    if not seen:
        raise InputError(f"{folder} holds no file of family::item features")
    columns, starts = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    x = scipy.sparse.csr_array((np.ones(len(columns), bool), columns, starts), shape=(len(apps), len(seen)))
    return Dataset(x, _labels(folder, apps), tuple(seen)).with_features(sorted(seen))
