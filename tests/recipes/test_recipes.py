import csv
from functools import partial

import numpy as np
import platformdirs
import pytest
import soundfile
from rapidfuzz.distance import OSA

import jaxcov
from jaxcov import InputError
from jaxcov.jobs.recipes import cache
from jaxcov.jobs.recipes.scoring import score_held_out
from jaxcov.training import sizing
from jaxcov.training.recipes import derived
from jaxcov.training.recipes.catalogue import RECIPES, Recipe
from tests import sequence_toys as toys

_QUICK = {"units": 16, "learning_rate": 0.02, "schedule": "cosine", "batch_size": 16}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr(sizing, "initial_params", toys.quick_params)
    return tmp_path / "cache/recipes"


def _rows(path):
    return list(csv.reader(path.read_text().splitlines()))[1:]


def test_a_recipe_is_followed_once_and_cached_by_what_its_data_holds(cli, tmp_path, stored, monkeypatch):
    smiles = ["C" * carbons + "O" * oxygens for carbons in range(1, 8) for oxygens in range(1, 8)]
    table = "id,exp,smiles\n" + "".join(f"m{i},{s.count('C') / 2},{s}\n" for i, s in enumerate(smiles))
    for name in ("a.csv", "b.csv"):
        (tmp_path / name).write_text(table)
    recipe = Recipe("rnn", _QUICK | {"epochs": 40}, partial(derived.molecules, longest=12))
    monkeypatch.setitem(RECIPES, "lipophilicity", recipe)
    first = jaxcov.train_recipe("lipophilicity", tmp_path / "a.csv")
    train, test = (_rows(first.data / f"{split}.csv") for split in ("train", "test"))
    assert sorted(row[0] for row in train + test) == sorted(s for s in smiles if len(s) <= 12)
    model = jaxcov.load_model(first.model)
    errors = model(jaxcov.load_data(first.data, vocabulary=model.vocabulary).x)[:, 0] - np.float32(
        [y for _, y in test]
    )
    assert first.score == ("RMSE", pytest.approx(np.sqrt(np.square(errors).mean()), abs=1e-5), 4)
    assert first.score.value < 0.4

    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(cache, "train", interrupted)
    flags, copy = (
        ["train", "--recipe=lipophilicity", f"--data={tmp_path / 'b.csv'}"],
        tmp_path / "m.safetensors",
    )
    status, out, _ = cli(*flags)
    assert (status, out) == (0, f"lipophilicity: {first.score}\nModel: {first.model}\nData: {first.data}\n")
    assert cli(*flags, f"--out={copy}")[0] == 0
    assert copy.read_bytes() == first.model.read_bytes()
    assert "never overwritten" in cli(*flags, f"--out={copy}")[2]
    assert "a recipe fixes --epochs" in cli(*flags, "--epochs=1")[2]
    (tmp_path / "b.csv").write_text(table + "new,1,CN\n")
    for name, seed in (("b.csv", 0), ("a.csv", 1)):
        with pytest.raises(KeyboardInterrupt):
            jaxcov.train_recipe("lipophilicity", tmp_path / name, seed=seed)
    assert list(stored.iterdir()) == [first.model.parent]


@pytest.mark.integration
def test_typos_are_one_edit_and_a_spell_checker_learns_to_undo_them(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    for split, count in (("train", 100), ("test", 60)):
        lines = (" ".join(rng.choice(["a", "in", "to", "of", "bank", "rose"], 3)) for _ in range(count))
        (tmp_path / "ptb").mkdir(exist_ok=True)
        (tmp_path / f"ptb/ptb.{split}.txt").write_text("".join(f"{line} <unk> N\n" for line in lines))
    settings = _QUICK | {"epochs": 12, "tokens": "characters", "embedding": 8, "units": 24, "batch_size": 32}
    derive = partial(derived.typos, words=6, longest=10, copies=8)
    monkeypatch.setitem(RECIPES, "spelling", Recipe("seq2seq", settings, derive))
    trained = jaxcov.train_recipe("spelling", tmp_path / "ptb")
    train, test = (_rows(trained.data / f"{split}.csv") for split in ("train", "test"))
    assert not {clean for _, clean in train} & {clean for _, clean in test}
    for noisy, clean in train + test:
        assert max(OSA.distance(*pair) for pair in zip(noisy.split(), clean.split(), strict=True)) == 1
    assert trained.score.measure == "WER"
    assert trained.score.value < 0.2  # a third of the words have a typo


@pytest.mark.integration
def test_a_recogniser_learns_strings_of_tones_and_is_scored_on_the_test_clips(tmp_path, monkeypatch):
    labels, is_test = np.arange(12) % 3, np.arange(12) >= 9
    tones = np.sin(np.outer(0.5 + 0.9 * labels, np.arange(900))) * np.hanning(900) * 4000
    source = {"lengths": np.full(12, 900), "speakers": ["one"] * 12, "sample_rate": 8000}
    np.savez(tmp_path / "s.npz", waveforms=np.int16(tones), labels=labels, is_test=is_test, **source)
    derive = partial(derived.digit_strings, train=96, test=10, seconds=0.3)
    monkeypatch.setitem(RECIPES, "speech", Recipe("ctc", _QUICK | {"epochs": 30, "tokens": "words"}, derive))
    trained = jaxcov.train_recipe("speech", tmp_path / "s.npz")
    assert trained.score.rows == 10
    assert trained.score.value < 0.2
    clips = sorted(trained.clips.glob("*/*.wav"))
    assert [clip.parent.name for clip in clips] == ["one"] * 3 + ["two"] * 3 + ["zero"] * 3
    assert np.array_equal(soundfile.read(clips[0], dtype="int16")[0], np.trim_zeros(np.int16(tones[1]), "b"))


def test_a_model_that_knows_nothing_has_the_perplexity_of_its_vocabulary(tmp_path):
    (tmp_path / "test.txt").write_text("the film is very good\nbut the plot is dull and bad\n")
    model = toys.language_model()
    blank = model.changed(
        params={**model.params, "logits": {k: 0 * w for k, w in model.params["logits"].items()}}
    )
    assert score_held_out(blank, tmp_path).value == pytest.approx(len(toys.WORDS), rel=1e-5)


@pytest.mark.parametrize(
    ("recipe", "message"),
    {
        "mnist_lstm": "test",
        "spelling": "not a folder of texts",
        "speech": "spoken digits",
        "lipophilicity": "text",
        "imdb": "mnist_lstm",
    }.items(),
)
def test_the_wrong_data_is_refused_and_nothing_is_cached(recipe, message, tmp_path, stored):
    np.savez(tmp_path / "d.npz", x_train=np.zeros((2, 3, 3)), y_train=[0, 1])
    with pytest.raises(InputError, match=message):
        jaxcov.train_recipe(recipe, tmp_path / "d.npz")
    assert not list(stored.glob("*"))
