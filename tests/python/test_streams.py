"""Loaders, data sets and iterables give the same rows as the arrays that they were made from."""

import itertools

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils import data as loaders

import jaxcov
from jaxcov.binding.pairing import load_paired
from jaxcov.data.readers import streams
from tests import sequence_toys, several_inputs
from tests.toys import dense_model

X = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)
Y = X.argmax(axis=1)
MODEL = dense_model((np.eye(3), np.zeros(3), "linear"), (np.eye(3), np.zeros(3), "softmax"))
PAIRS = loaders.TensorDataset(torch.tensor(X), torch.tensor(Y))


class Records(loaders.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return {"features": X[row].tolist(), "label": int(Y[row]), "path": f"{row}.png", "id": row}


class Flow(loaders.IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def batches(x=X, y=Y):
    return ((x[start : start + 4], y[start : start + 4]) for start in range(0, len(x), 4))


def reused_buffer():
    buffer = np.empty((2, 3), np.float32)
    for start in range(0, len(X), 2):
        buffer[:] = X[start : start + 2]
        yield {"x": buffer, "y": Y[start : start + 2]}


def keras_loader():
    import keras

    class Loader(keras.utils.PyDataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return list(batches())[index % 3]

    return Loader()


def hub_rows():
    return datasets.Dataset.from_dict({"values": X, "label": Y})


def read(data, model=MODEL, **settings):
    return load_paired([model], data, None, {}, settings)[1]


SOURCES = {
    "shuffled": lambda: loaders.DataLoader(PAIRS, 4, shuffle=True, drop_last=True),
    "own collation": lambda: loaders.DataLoader(
        PAIRS,
        4,
        shuffle=True,
        collate_fn=lambda rows: dict(zip("xy", loaders.default_collate(rows), strict=True)),
    ),
    "batch sampler": lambda: loaders.DataLoader(PAIRS, batch_sampler=[range(7), range(7, 10)]),
    "records in a loader": lambda: loaders.DataLoader(Records(), 3, shuffle=True),
    "records": Records,
    "tensors": lambda: PAIRS,
    "iterable set": Flow,
    "iterable set in a loader": lambda: loaders.DataLoader(Flow(), 4, drop_last=True),
    "generator": batches,
    "reused buffer": reused_buffer,
    "list of batches": lambda: list(loaders.DataLoader(PAIRS, 4)),
    "list of rows": lambda: list(zip(X, Y, strict=True)),
    "zip of rows": lambda: zip(X, Y, strict=True),
    "Keras": keras_loader,
    "hub": hub_rows,
    "hub tensors": lambda: hub_rows().with_format("torch"),
    "hub stream": lambda: hub_rows().to_iterable_dataset(),
    "hub in a loader": lambda: loaders.DataLoader(hub_rows(), 3, shuffle=True),
    "hub table": lambda: datasets.Dataset.from_dict({**dict(zip("abc", X.T, strict=True)), "label": Y}),
    "frames": lambda: batches_of_frame(pd.DataFrame(X, columns=list("abc")).assign(target=Y)),
    "dictionary of columns": lambda: {**dict(zip("abc", X.T, strict=True)), "y": Y},
}


def batches_of_frame(frame):
    return (frame.iloc[start : start + 4] for start in range(0, len(frame), 4))


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_all_rows_come_in_order(make):
    data = read(make())
    np.testing.assert_array_equal(data.x, X)
    np.testing.assert_array_equal(data.y, Y)


def test_inputs_alone_with_labels_apart():
    for source in (
        iter(np.split(X, 2)),
        iter(X),
        loaders.DataLoader(loaders.TensorDataset(torch.tensor(X)), 4),
    ):
        data = jaxcov.load_data(source, Y)
        assert data.x.dtype == np.float32 and (data.x == X).all() and (data.y == Y).all()


def test_a_loader_keeps_its_subset_and_draws_no_random_number():
    before = torch.get_rng_state()
    data = read(loaders.DataLoader(PAIRS, 2, sampler=loaders.SubsetRandomSampler([7, 2, 5])))
    assert (data.x == X[[2, 5, 7]]).all() and (torch.get_rng_state() == before).all()


def test_several_inputs_by_name_or_in_the_models_order():
    model, arrays, y = several_inputs.make_model(), several_inputs.make_data(6), np.arange(6) % 3
    tensors = loaders.TensorDataset(*map(torch.tensor, (*arrays.values(), y)))
    for source in (
        tensors,
        iter([(arrays, y)]),
        iter([(tuple(arrays.values()), y)]),
        iter([arrays | {"y": y}]),
    ):
        data = read(source, model, vary="image")
        np.testing.assert_equal(data.named_arrays(), arrays)
        assert (data.y == y).all()


def test_images_are_fitted_to_the_model_as_their_files_are(tmp_path):
    rng, model = (
        np.random.default_rng(0),
        dense_model((np.ones((48, 2)), np.zeros(2), "softmax"), shape=(4, 4, 3)),
    )
    images = [
        Image.fromarray(rng.integers(256, size=size, dtype=np.uint8))
        for size in [(6, 9, 3), (5, 5), (4, 4, 4)]
    ]
    for number, image in enumerate(images):
        image.save(tmp_path / f"{number}.png")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["dog", "cat"]))
    hub = datasets.Dataset.from_dict({"image": images, "label": [1, 0, 1]}, features)
    for source in (hub, list(zip(images, [1, 0, 1], strict=True))):
        data = read(source, model)
        np.testing.assert_array_equal(data.take(slice(None)), read(tmp_path, model).take(slice(None)))
        assert data.y.tolist() == [1, 0, 1]
    assert read(hub, model).classes == ("dog", "cat")
    with pytest.raises(jaxcov.InputError, match=r"row 0 is 6×9 but row 1 is 5×5; give resize="):
        jaxcov.load_data(hub)


@pytest.mark.parametrize(
    "columns", [{"values": X}, dict(zip("abc", X.T, strict=True))], ids=["array", "table"]
)
def test_class_names_keep_their_numbers_or_follow_the_models(columns):
    def named(*names, y=Y):
        return datasets.Dataset.from_dict(columns | {"label": y}).cast_column(
            "label", datasets.ClassLabel(names=names)
        )

    stars = read(named("1", "2", "3"))
    assert (stars.y == Y).all() and stars.classes == ("1", "2", "3")
    assert (read(named("c", "b", "a"), MODEL.changed(classes=("a", "b", "c"))).y == 2 - Y).all()
    assert read(named("a", "b", "c", y=[-1] * 10)).y is None


def test_texts_of_a_hub_set_or_a_loader():
    model, words = sequence_toys.text_classifier(), sequence_toys.WORDS.tokens[3:]
    texts, y = [" ".join(words[start : start + 3]) for start in range(4)], [1, 0, 0, 1]
    hub = datasets.Dataset.from_dict({"sentence": texts, "label": y, "idx": range(4)})
    hub = hub.cast_column("label", datasets.ClassLabel(names=["worse", "better"]))
    for source in (hub, loaders.DataLoader(list(zip(texts, y, strict=True)), 3), batches(texts, y)):
        data = read(source, model)
        assert data.x[:, :3].tolist() == [[3 + start, 4 + start, 5 + start] for start in range(4)]
        assert data.y.tolist() == y
    assert read(hub, model).classes == ("worse", "better")


def test_batches_of_different_lengths_are_padded():
    data = read(iter([np.array([[3, 4]]), np.array([[5, 6, 7]])]), sequence_toys.text_classifier())
    assert data.x.tolist() == [[3, 4, 0], [5, 6, 7]]


def test_keywords_choose_among_columns():
    columns = {"raw": 2 * X, "scaled": X, "digit": Y}
    with pytest.raises(jaxcov.InputError, match="holds 'raw', 'scaled'; choose with x_key="):
        read(iter([columns]))
    with pytest.raises(jaxcov.InputError, match="'digit' may hold labels; give y_key=digit"):
        read(iter([columns]), x_key="scaled")
    with pytest.raises(jaxcov.InputError, match="but 'breed' may hold labels"):
        read(iter([{"values": X, "breed": ["pug", "collie"] * 5, "caption": list("abcdefghij")}]))
    data = read(iter([columns]), x_key="scaled", y_key="digit")
    assert (data.x == X).all() and (data.y == Y).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: iter([]), "no rows; if it is a generator, it may have been read already"),
        (lambda: iter([(X, Y[:9])]), "parts of batch 0 .* one number of rows"),
        (lambda: iter([(X, Y), X]), "item 1 of the data has the parts"),
        (lambda: iter([(X, Y, Y)]), "has 3 parts"),
        (lambda: iter([X, X, X[:1, :2]]), r"row 20 of the inputs has shape \(2,\)"),
        (lambda: datasets.DatasetDict(test=hub_rows()), r"such as data\['test'\]"),
    ],
)
def test_bad_streams(make, message):
    with pytest.raises(jaxcov.InputError, match=message):
        read(make())


@pytest.mark.parametrize("limit", ["MAX_ITEMS", "MAX_BYTES"])
def test_an_endless_stream_is_refused(monkeypatch, limit):
    monkeypatch.setattr(streams, limit, 1000)
    with pytest.raises(jaxcov.InputError, match=r"may be endless; cut it with itertools\.islice"):
        read(itertools.repeat(X))


@pytest.mark.integration
def test_every_job_reads_a_generator_once(tmp_path):
    arrays = jaxcov.measure(MODEL, (X, Y), "kmnc:k=5", profile=2 * X)
    assert jaxcov.measure(MODEL, batches(), "kmnc:k=5", profile=batches(2 * X)) == arrays
    run = jaxcov.audit(MODEL, batches(), profile=batches(), evaluations=300, linf=1, out=tmp_path / "audit")
    assert run.summary["seeds"] == 10 and run.summary["findings"] and jaxcov.replay(tmp_path / "audit").ok
    settings = {"operators": "gf", "mutants": 3, "max_error": 1}
    streamed = jaxcov.mutate(MODEL, batches(), profile=batches(), **settings)
    np.testing.assert_equal(streamed.mutants, jaxcov.mutate(MODEL, X, Y, **settings).mutants)
    sweep = jaxcov.sweep(
        {"model": MODEL, "data": batches(), "profile": batches(2 * X)},
        {"criterion": ["nc", "kmnc:k=5"]},
        command="coverage",
        out=tmp_path / "sweep",
    )
    assert sweep.at(criterion="kmnc:k=5").estimates["coverage"].mean == arrays[0].value


@pytest.mark.integration
def test_a_run_on_a_shuffled_loader_names_the_sets_rows_and_resumes(tmp_path):
    run = jaxcov.generate("bim", MODEL, SOURCES["shuffled"](), linf=0.5, out=tmp_path / "run")
    found = run.findings
    assert len(found["x"]) and np.abs(found["x"] - X[found["seed_row"]]).max() <= 0.5 + 1e-6
    assert jaxcov.replay(tmp_path / "run").ok
    again = jaxcov.generate("bim", MODEL, SOURCES["shuffled"](), linf=0.5, out=tmp_path / "run", resume=True)
    assert again.summary == run.summary


@pytest.mark.integration
def test_a_run_on_hub_images_replays(tmp_path):
    rng = np.random.default_rng(0)
    model = dense_model((rng.normal(size=(16, 2)), np.zeros(2), "softmax"), shape=(4, 4, 1))
    images = [Image.fromarray(rng.integers(256, size=(6, 5 + row), dtype=np.uint8)) for row in range(6)]
    run = jaxcov.generate(
        "bim", model, datasets.Dataset.from_dict({"img": images}), linf=99, out=tmp_path / "run"
    )
    assert run.summary["findings"] and jaxcov.replay(tmp_path / "run").ok


@pytest.mark.integration
def test_a_pytorch_users_loaders_serve_training_and_measuring():
    torch.manual_seed(0)
    net = torch.nn.Sequential(
        torch.nn.Conv2d(3, 2, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(18, 3)
    )
    x = torch.rand(10, 3, 5, 5)
    y = net(x).argmax(dim=1)
    hub = datasets.Dataset.from_dict({"row": range(10)}).with_transform(
        lambda batch: {"pixel_values": x[batch["row"]], "labels": y[batch["row"]]}
    )
    expected = jaxcov.measure(net, x, ["nc", "kmnc:k=4"], labels=y, profile=x)
    for source in (hub, loaders.DataLoader(hub, 4, shuffle=True, drop_last=True)):
        measured = jaxcov.measure(net, source, ["nc", "kmnc:k=4"], profile=source)
        assert measured == expected and measured.accuracy == 1
    trained = (jaxcov.train(net, data, epochs=1) for data in ((x, y), batches(x, y)))
    assert len({model.checksum() for model in trained}) == 1
