"""The caches heal, are trusted only if they are private, and never exhaust the memory maps."""

import os
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import platformdirs
import pytest
from jax.experimental.compilation_cache import compilation_cache

import jaxcov
from jaxcov.backends import compiling, kernel_cache
from jaxcov.cli.common import cache_compilations
from jaxcov.core import caches
from jaxcov.jobs.recipes import cache as recipes
from jaxcov.jobs.recipes.scoring import Score
from jaxcov.training.recipes.catalogue import RECIPES, Recipe
from tests.toys import dense_model, threshold_model


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The user's cache folder, which a new process would use."""
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / name)
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    before = kernel_cache.get_cache_settings()
    compilation_cache.reset_cache()
    yield tmp_path / "jaxcov"
    kernel_cache.configure_cache(before)
    compilation_cache.reset_cache()


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_kernel_is_replaced_without_a_word(root, share):
    def run(factor):
        assert jax.jit(lambda x: factor * x)(np.float32(2)) == 2 * factor
        return set((root / "kernels").glob("*lambda*"))

    with warnings.catch_warnings(record=True) as shown:
        cache_compilations()
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        (entry,), entries = run(3), run(5)
        size = entry.stat().st_size
        os.truncate(entry, int(share * size))
        assert run(3) == entries
        assert entry.stat().st_size > 0.9 * size and not shown
        warnings.warn("another matter", stacklevel=1)
        assert len(shown) == 1


@pytest.mark.parametrize("fault", ["root", "kernels", "group", "owner"])
def test_a_cache_that_others_can_write_is_not_used(root, fault, monkeypatch, capsys):
    (root / "kernels").mkdir(parents=True, mode=0o700)
    if fault == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: root.stat().st_uid + 1)
    elif fault == "group":
        monkeypatch.setattr(caches, "_is_own_group", lambda _: False)
        (root / "kernels").chmod(0o770)
    else:
        (root if fault == "root" else root / "kernels").chmod(0o777)
    before = kernel_cache.get_cache_settings()
    cache_compilations()
    assert kernel_cache.get_cache_settings() == before and "is not used" in capsys.readouterr().err


def test_a_folder_of_the_user_s_own_group_is_private(root, monkeypatch):
    monkeypatch.setattr(caches, "_is_own_group", lambda _: True)
    (folder := root / "recipes").mkdir(parents=True)
    folder.chmod(0o775)
    assert caches.make_cache_folder("recipes") == folder


def test_a_recipe_s_damaged_result_is_made_again(root, monkeypatch):
    trainings = []
    monkeypatch.setitem(RECIPES, "mnist_lstm", Recipe("lstm", {}))
    monkeypatch.setattr(recipes, "train", lambda *_, **__: trainings.append(1) or threshold_model([1], 0))
    monkeypatch.setattr(recipes, "score_held_out", lambda *_: Score("accuracy", 0.5, 1))
    first = jaxcov.train_recipe("mnist_lstm", "digits")
    model, folder = first.model.read_bytes(), first.model.parent

    def count_trainings():
        trainings.clear()
        assert jaxcov.train_recipe("mnist_lstm", "digits") == first and first.model.read_bytes() == model
        return len(trainings)

    assert count_trainings() == 0
    for name in (first.model.name, "score.json", "hashes.json"):
        os.truncate(folder / name, 10)
        assert count_trainings() == 1
    first.model.unlink()
    assert count_trainings() == 1
    (folder / "hashes.json").unlink()  # as version 0.1.0 left it
    assert count_trainings() == 0
    os.truncate(first.model, len(model) - 1)
    assert count_trainings() == 1
    folder.parent.chmod(0o777)
    with pytest.raises(jaxcov.InputError, match="can be written by other users"):
        jaxcov.train_recipe("mnist_lstm", "digits")


@pytest.mark.skipif(sys.platform != "linux", reason="Linux alone limits memory maps")
def test_a_loop_over_models_stays_within_the_memory_maps(monkeypatch):
    def count_maps():
        return len(Path("/proc/self/maps").read_bytes().splitlines())

    def call_model(width):
        model = dense_model(
            (np.ones((2, width)), np.zeros(width), "relu"), (np.ones((width, 1)), [0], "linear")
        )
        assert model(np.ones((1, 2))) == 2 * width

    monkeypatch.setattr(compiling, "_CHECK_SPACING", 0)
    compiling.make_room(0)
    call_model(2)
    compiling._MAP_GUARD.seconds_until_check, before = 0, count_maps()
    # As if the process held 240 of 400 maps. Each model takes seven or so.
    monkeypatch.setattr(compiling, "_count_maps", lambda: 240 + count_maps() - before)
    monkeypatch.setattr(compiling, "_read_map_limit", lambda: 400)
    for width in range(3, 35):
        call_model(width)
        assert compiling._count_maps() < 400
