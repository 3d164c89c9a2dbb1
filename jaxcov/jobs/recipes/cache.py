"""Follows a recipe once, and finds its result in the user's cache from then on."""

import contextlib
import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxcov.core.caches import make_cache_folder
from jaxcov.core.errors import InputError, choose
from jaxcov.core.files import PathLike, as_path, contents, reading, sha256, writing
from jaxcov.core.terminal import Terminal
from jaxcov.data.loading import load_data
from jaxcov.graph.saving import SUFFIX, check_destination, save_model
from jaxcov.graph.zoo.recurrent import RECURRENT
from jaxcov.importers.loading import load_model
from jaxcov.jobs.recipes.scoring import Score, score_held_out
from jaxcov.training.fitting import TrainOptions
from jaxcov.training.recipes.catalogue import RECIPES, Recipe
from jaxcov.training.recipes.derived import CLIPS, DATA
from jaxcov.training.training import train

_SCORE, _HASHES = "score.json", "hashes.json"


class Trained(NamedTuple):
    """The files and the held-out score of a recipe's model."""

    model: Path
    data: PathLike  # as `--data` takes it, with a train and a test split
    score: Score
    clips: Path | None  # of a speech recogniser: its training clips, in a folder for each word


def _hash_recipe(name: str, recipe: Recipe, seed: int, data: PathLike) -> str:
    settings = {**recipe.settings, **({"derive": recipe.derive.keywords} if recipe.derive else {})}
    stated = [name, recipe.model, settings, recipe.revision, seed, contents(data)]
    return hashlib.sha256(json.dumps(stated, sort_keys=True).encode()).hexdigest()[:16]


def _follow(name: str, recipe: Recipe, seed: int, data: PathLike, folder: Path, verbose: bool) -> None:
    if recipe.derive:
        recipe.derive(as_path(data), folder, np.random.default_rng(seed))
        data = folder / DATA
    else:  # so that a missing split shows before the training
        load_data(data, split="test", task=RECURRENT[recipe.model].task)
    model = train(recipe.model, data, seed=seed, verbose=verbose, **recipe.settings)
    (folder / _SCORE).write_text(json.dumps(score_held_out(model, data)._asdict()))
    save_model(model, folder / f"{name}{SUFFIX}")
    (folder / _HASHES).write_text(json.dumps(contents(folder)))


def _read_score(folder: Path) -> Score:
    return Score(**json.loads((folder / _SCORE).read_text()))


def _is_intact(name: str, recipe: Recipe, folder: Path) -> bool:
    try:
        with reading(folder, "a recipe's result"):
            if (folder / _HASHES).exists():
                hashes = json.loads((folder / _HASHES).read_text())
                return all(sha256(folder / file) == digest for file, digest in hashes)
            # Version 0.1.0 stored no hashes.
            _read_score(folder)
            load_model(folder / f"{name}{SUFFIX}")
            return not recipe.derive or (folder / DATA).exists()
    except InputError:
        return False


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a hidden neighbour, which becomes `folder` once it is complete."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial", dir=folder.parent) as scratch:
            (partial := Path(scratch) / folder.name).mkdir()
            yield partial
            if not folder.exists():  # another process may have been quicker
                partial.rename(folder)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}") from error


def train_recipe(
    recipe: str,
    data: PathLike,
    *,
    out: PathLike | None = None,
    seed: int | None = None,
    verbose: bool = False,
) -> Trained:
    """Trains one of the papers' recurrent models by its recipe, unless the cache holds the result.

    Args:
        recipe: Its name, such as "mnist_lstm" or "sst2".
        data: The public data set that it learns from, as `--data` takes it.
        out: A new `.safetensors` file that gets a copy of the model.
        seed: Decides the initial weights and the order of the rows.
        verbose: Whether to print what the command prints.

    Returns:
        The paths `model`, `data` and `clips`, and the `score` on the test split.

    Example:
        >>> jaxcov.train_recipe("mnist_gru", "digits").model.name
        'mnist_gru.safetensors'
    """
    name, terminal, seed = str(recipe).lower(), Terminal(not verbose), TrainOptions.among({"seed": seed}).seed
    chosen = choose("--recipe", name, RECIPES)
    if out is not None:
        check_destination(as_path(out))
    try:
        folder = make_cache_folder("recipes") / f"{name}-{_hash_recipe(name, chosen, seed, data)}"
    except OSError as error:
        raise InputError(f"cannot write {error.filename}: {error.strerror}") from error
    if folder.exists() and not _is_intact(name, chosen, folder):
        terminal.say(f"The cached result in {folder} is damaged, so it is made again.")
        shutil.rmtree(folder)
    if not folder.exists():
        with filling(folder) as partial:
            _follow(name, chosen, seed, data, partial, verbose)
    model, clips, score = folder / f"{name}{SUFFIX}", folder / CLIPS, _read_score(folder)
    if out is not None:
        with writing(as_path(out)) as partial:
            shutil.copyfile(model, partial)
        model = as_path(out)
    trained = Trained(
        model, folder / DATA if chosen.derive else data, score, clips if clips.exists() else None
    )
    terminal.say(f"{name}: {score}\nModel: {model}")
    if chosen.derive:
        terminal.say(f"Data: {trained.data}")
    if trained.clips:
        terminal.say(f"Clips: {clips}")
    return trained
