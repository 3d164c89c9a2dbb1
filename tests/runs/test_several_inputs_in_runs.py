"""Jobs on a model with several inputs."""

import signal

import numpy as np
import pytest

import jaxcov
from jaxcov.core.errors import InputError
from jaxcov.jobs.recorder import Recorder
from jaxcov.planning.inputs import load_inputs
from tests.several_inputs import INPUTS, make_data, make_model, predict
from tests.tiers import in_tiers

MODEL, DATA = make_model(), make_data()
LABELS = predict(MODEL, DATA)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, training = tmp_path_factory.mktemp("several"), make_data(seed=1)
    splits = {"test": DATA | {"y": LABELS}, "train": training | {"y": predict(MODEL, training)}}
    arrays = {f"{name}_{split}": x for split, own in splits.items() for name, x in own.items()}
    np.savez(folder / "data.npz", **arrays)
    jaxcov.save_model(MODEL, folder / "model.safetensors")
    return folder / "model.safetensors", folder / "data.npz"


def rebuilt(run, folder):
    """Returns the findings by name, and their seeds, once it is sure that each is one."""
    with np.load(jaxcov.export(run, folder) / "findings.npz") as file:
        found = dict(file)
    assert len(found["y"]) and (predict(MODEL, found) != LABELS[found["seed_row"]]).all()
    assert all(
        (found[name].dtype, found[name].shape[1:]) == (x.dtype, x.shape[1:]) for name, x in DATA.items()
    )
    changed = {name for name, x in DATA.items() if (found[name] != x[found["seed_row"]]).any()}
    return found, changed


@pytest.mark.parametrize("vary", ["image", "meta", "shop", "meta,image", ["image", "meta"]])
def test_the_model_sees_the_same_whichever_input_is_varied(files, vary):
    inputs = load_inputs(*files, None, {"vary": vary, "rows": "2:9"})
    data, rows = inputs.data, np.array([4, 0])
    trace = inputs.subjects[0](inputs.inferred.domain.view(data.take(rows)), fixed=data.take_fixed(rows))
    expected = MODEL(DATA | {"image": DATA["image"] / 255})[rows + 2]
    np.testing.assert_allclose(trace.output, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (DATA["image"], {}, "takes the inputs 'image', 'meta', 'shop', but the data is one array"),
        ({"image": DATA["image"]}, {}, "no array for the model's inputs 'meta', 'shop'; it holds 'image'"),
        (
            DATA | {"meta": np.zeros((24, 4))},
            {},
            r"'meta' of model has shape \(3,\), but the data's is \(4,\)",
        ),
        (DATA | {"meta": np.zeros((5, 3))}, {}, "same number of rows, but 'image' has 24, 'meta' has 5"),
        (DATA | {"meta": np.full((24, 3), np.nan)}, {}, "row 0 of the input 'meta' of the data holds a NaN"),
        (
            DATA | {"shop": np.arange(24)},
            {},
            "'shop' holds 5 in row 5, but model takes whole numbers from 0 to 4",
        ),
        (DATA, {}, "may change any of 'image', 'meta' of model; say which with vary=image"),
        (DATA, {"vary": "photo"}, r"vary=photo is no input of model, which takes image \(8×8×1, float32\)"),
        (DATA, {"vary": "image,shop"}, "vary= cannot join 'shop'"),
        (DATA, {"vary": "image", "resize": 4}, "resize= would change one of several inputs alone"),
    ],
)
def test_refusals(data, settings, message):
    with pytest.raises(InputError, match=message):
        jaxcov.generate("bim", MODEL, data, LABELS, **settings)


def test_a_method_that_cannot_vary_several_inputs_says_so():
    with pytest.raises(InputError, match="deephunter sees vary=image,meta as one row of a table"):
        jaxcov.generate("deephunter", MODEL, DATA, LABELS, vary="image,meta", criterion="nc")


def test_an_archive_that_lacks_an_input_is_refused(tmp_path):
    np.savez(tmp_path / "d.npz", image_test=DATA["image"], shop_test=DATA["shop"])
    with pytest.raises(
        InputError, match="no array meta_test, though the model takes 'image', 'meta', 'shop'"
    ):
        jaxcov.measure(MODEL, tmp_path / "d.npz")


def test_the_only_input_that_is_no_ids_is_varied_and_every_input_is_hashed():
    model = make_model(INPUTS[::2])
    sets = DATA, jaxcov.load_data(DATA), DATA | {"shop": DATA["shop"][::-1]}
    loaded = [load_inputs(model, data, None, {}) for data in sets]
    assert loaded[0].settings["vary"] == ("image",) and list(loaded[0].data.fixed) == ["shop"]
    assert loaded[0].data.sha256() == loaded[1].data.sha256() != loaded[2].data.sha256()


def test_inspect_lists_the_inputs(cli, files):
    out = cli("inspect", f"--model={files[0]}")[1]
    assert "input image (8×8×1, float32) and meta (3, float32) and shop (1, int32)" in out


def test_coverage_and_ranking_need_no_choice(files, tmp_path):
    criteria = ["nc:t=0.3", "kmnc:k=5"]
    unasked, asked = (jaxcov.measure(*files, criteria=criteria, vary=vary) for vary in (None, "meta"))
    assert unasked == asked
    jaxcov.prioritize(*files, subset=tmp_path / "subset.npz")
    assert {*DATA, "y"} <= set(np.load(tmp_path / "subset.npz"))


@pytest.mark.integration
def test_mutants_get_every_input(files):
    runs = [jaxcov.mutate(*files, mutants=3, vary=vary) for vary in (None, "meta")]
    assert runs[0].summary["mutation_score"] == runs[1].summary["mutation_score"] is not None


@pytest.mark.parametrize(
    ("method", "vary"), in_tiers([("bim", "meta"), ("deephunter", "image"), ("bim", "meta,image")])
)
def test_a_search_in_memory_changes_only_the_varied_inputs_and_replays(tmp_path, method, vary):
    budget = {"evaluations": 500, "criterion": "nc"} if method == "deephunter" else {"linf": 2}
    run = jaxcov.generate(method, MODEL, DATA, LABELS, vary=vary, rows="3:", out=tmp_path / "run", **budget)
    assert rebuilt(run, tmp_path / "found")[1] == set(vary.split(","))
    described = run.summary["data"]["inputs"]
    assert [each["name"] for each in described if each["varied"]] == vary.split(",")
    assert jaxcov.replay(run).ok


@pytest.mark.integration
def test_auto_keeps_each_joined_input_to_its_own_grid_and_bound(cli, files, tmp_path):
    flags = f"--model={files[0]}", f"--data={files[1]}", "--vary=image", "--vary=meta"
    status, out, _ = cli("generate", "--method=auto", *flags, f"--out={tmp_path / 'run'}")
    assert status == 0 and "Inputs: image is x; meta is varied too; shop is fixed" in out
    found, changed = rebuilt(tmp_path / "run", tmp_path / "found")
    image, meta = (found[name].astype(float) - DATA[name][found["seed_row"]] for name in ("image", "meta"))
    assert changed == {"image", "meta"} and np.abs(image).max() <= 8
    assert np.abs(meta[:, :2]).max() < 0.15 and not meta[:, 2].any()
    assert cli("replay", tmp_path / "run")[0] == cli("report", tmp_path / "run")[0] == 0
    again = cli(
        "generate", f"--flagfile={tmp_path / 'run/flags.txt'}", f"--out={tmp_path / 'run'}", "--resume"
    )
    assert again[0] == 0 and "ended already" in again[1]


@pytest.mark.integration
def test_an_interrupted_search_resumes_only_with_the_same_fixed_inputs(tmp_path, monkeypatch):
    settings = {"vary": "image,meta", "linf": 2, "round_size": 8, "batch_size": 8, "shards": 1}
    whole, add = jaxcov.generate("bim", MODEL, DATA, LABELS, loop="device", **settings), Recorder.add
    settings |= {"out": tmp_path / "run", "resume": True}

    def interrupt(*given):
        monkeypatch.undo()
        add(*given)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Recorder, "add", interrupt)
    assert jaxcov.generate("bim", MODEL, DATA, LABELS, **settings).summary["stopped"] == "interrupted"
    with pytest.raises(InputError, match="cannot be resumed"):
        jaxcov.generate("bim", MODEL, DATA | {"shop": DATA["shop"][::-1]}, LABELS, **settings)
    resumed = jaxcov.generate("bim", MODEL, DATA, LABELS, **settings)
    np.testing.assert_array_equal(resumed.findings["x"], whole.findings["x"])
