"""Writes `6e2ee7f.zip`: runs, models and profiles as the release at that commit stored them.

    PYTHONPATH=CHECKOUT_OF_6e2ee7f python tests/stored/write.py tests/stored/6e2ee7f.zip

All models are tiny and all data is synthetic. The folder's own path is replaced by `ROOT`.
"""

import os
import shutil
import signal
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
import torch
from jaxcov.runs.recorder import Recorder
from torch import nn

import jaxcov
from jaxcov.cli.main import main

ROOT = "@ROOT@"
ROWS = 60

rng = np.random.default_rng(0)


def make_mlp(inputs, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 8), nn.ReLU(), nn.Linear(8, outputs))


def fit(net, x, y, loss=nn.functional.cross_entropy):
    optimiser = torch.optim.Adam(net.parameters(), 2e-2)
    for _ in range(60):
        optimiser.zero_grad()
        loss(net(torch.tensor(x, dtype=torch.float32)), torch.tensor(y)).backward()
        optimiser.step()
    return net.eval()


def save_mlp(name, x, y, outputs=2, **loss):
    net = fit(make_mlp(x[0].size, outputs), x, y, **loss)
    jaxcov.save_model(jaxcov.load_model(net, np.float32(x[:1])), f"{name}.safetensors")
    return f"{name}.safetensors"


def search(name, model, data, labels=None, method="auto", evaluations=1500, **settings):
    out = f"runs/{name}"
    run = jaxcov.generate(method, model, data, labels, out=out, evaluations=evaluations, **settings)
    families = {family: own["failing_seeds"] for family, own in run.summary.get("families", {}).items()}
    print(name, run.summary["stopped"], run.summary["findings"], families, flush=True)
    assert run.summary["findings"] and jaxcov.replay(run).ok


def interrupt(name, *arguments, **settings):
    """Presses Ctrl-C after the first round that has a finding."""
    add, pressed = Recorder.add, []

    def add_and_press(recorder, *results):
        add(recorder, *results)
        if recorder.counts["findings"] and not pressed:
            pressed.append(True)
            signal.raise_signal(signal.SIGINT)

    with mock.patch.object(Recorder, "add", add_and_press):
        search(name, *arguments, **settings)
    assert jaxcov.load_run(f"runs/{name}").summary["stopped"] == "interrupted"


def write_images():
    y = rng.integers(0, 3, 4 * ROWS)
    bands = np.arange(6)[None, :, None] // 2 == y[:, None, None]
    x = np.clip(rng.normal(100 + 35 * bands, 45, (len(y), 6, 6)), 0, 255).astype(np.uint8)
    np.savez("images.npz", x_train=x[ROWS:], y_train=y[ROWS:], x_test=x[:ROWS], y_test=y[:ROWS])
    model, rival = (save_mlp(name, x / 255, y, 3) for name in ("images", "rival"))
    search("deepxplore", [model, rival], "images.npz", method="deepxplore", constraint="occl", patch_size=3)
    search("fgsm", model, "images.npz", method="fgsm")
    search("deephunter", model, "images.npz", method="deephunter", evaluations=300, criterion="kmnc:k=10")
    jaxcov.audit(model, "images.npz", evaluations=1500, out="runs/audit")
    interrupt("interrupted_gradient", model, "images.npz", method="fgsm", round_size=4)
    interrupt("interrupted_fuzzer", model, "images.npz", method="deephunter", evaluations=400, round_size=40)
    interrupt("interrupted_auto", model, "images.npz", round_size=32)

    np.savez("int64_pixels.npz", x=x[:ROWS].astype(np.int64), y=y[:ROWS])
    search("int64_pixels", model, "int64_pixels.npz", gradient_linf=20)
    flat = x.reshape(-1, 36) / np.float32(255)
    np.savez("flat_pixels.npz", x=flat[:ROWS], y=y[:ROWS])
    search("flat_pixels", save_mlp("flat", flat, y, 3), "flat_pixels.npz", gradient_linf=0.5)
    normal = np.float32((x / 255 - 0.45) / 0.2)
    np.savez("normalised_pixels.npz", x=normal[:ROWS], y=y[:ROWS])
    search("normalised_pixels", save_mlp("normalised", normal, y, 3), "normalised_pixels.npz")
    search("in_memory", fit(make_mlp(36, 3), x / 255, y), x, y, rows="100:140", profile=x[:40])

    jaxcov.measure(model, "images.npz", ["nc", "kmnc:k=10"], save_profile="profile.npz", out="runs/coverage")
    jaxcov.prioritize(model, "images.npz", out="runs/prioritize")
    jaxcov.mutate(model, "images.npz", operators="gf,ws,nai", mutants=3, ratio=0.1, out="runs/mutate")
    jaxcov.export("runs/mutate", "gf-1.safetensors", mutant="gf-1")
    jaxcov.repair(model, "images.npz", method="fgsm", rounds=1, out="repaired.safetensors")
    Path("base.txt").write_text("--method=fgsm\n--model=images.safetensors\n--data=images.npz\n")
    assert main(["sweep", "--base=base.txt", "--grid=linf=10,20", "--out=sweep"]) == 0

    jaxcov.train("gru", "images.npz", units=4, epochs=30, learning_rate=0.05, out="gru.safetensors")
    jaxcov.abstract("gru.safetensors", "images.npz", k=2, m=3).save("abstraction.npz")
    fitting = {"k": 2, "m": 3, "linf": 40, "references": 5}
    detector = jaxcov.detect("gru.safetensors", "images.npz", out="runs/detect", **fitting).detector
    saved = ("images", "repaired", "gru")
    np.savez(
        "answers.npz",
        **{name: jaxcov.load_model(f"{name}.safetensors")(x[:ROWS] / 255) for name in saved},
        traces=jaxcov.traces("gru.safetensors", "images.npz", "abstraction.npz"),
        suspicion=detector.score("gru.safetensors", "images.npz").probability,
    )


class TwoOutputs(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.body, self.head = net[:-1], net[-1]

    def forward(self, x):
        features = self.body(x)
        return features, self.head(features)


def write_tables():
    colour, flag, rating = rng.integers(0, 3, ROWS), rng.integers(0, 2, ROWS), rng.integers(1, 6, ROWS)
    amounts = rng.normal(size=(ROWS, 2)).round(3)
    x = np.float32(np.c_[np.eye(3)[colour], flag, rating, amounts])
    y = np.int64((colour == 2) + (rating > 3) + amounts[:, 0] > 0.8)
    model, dirty = save_mlp("mixed", x, y), x.copy()
    dirty[0, -1] = -9999
    header = "red,green,blue,flag,rating,income,balance,label"
    np.savetxt("mixed.csv", np.c_[dirty, y], "%g", ",", header=header, comments="")
    search("mixed_table", model, "mixed.csv")
    search("mixed_table_bim", model, "mixed.csv", method="bim", linf=1)
    search("mixed_table_dlfuzz", model, "mixed.csv", method="dlfuzz")

    counts = rng.integers(0, 40, (ROWS, 4)).astype(np.uint8)
    y = np.int64(counts[:, 0] > counts[:, 1])
    np.savez("uint8_table.npz", x=counts, y=y)
    search("uint8_table", save_mlp("counts", counts / 255, y), "uint8_table.npz", gradient_linf=5)

    x = np.float32(rng.normal(size=(ROWS, 4)))
    y = np.int64(x[:, 0] > x[:, 1])
    np.savez("table.npz", x=x, y=y)
    np.save("unlabelled.npy", x)
    binary = save_mlp("one_logit", x, np.float32(y[:, None]), 1, loss=nn.BCEWithLogitsLoss())
    search("one_logit", binary, "table.npz", gradient_linf=0.5)
    search("bare_outputs", save_mlp("bare", x, y), "unlabelled.npy", gradient_linf=0.5)
    raw, mean, std = x * np.float32([1, 10, 100, 1]) + 5, (5,) * 4, (1, 10, 100, 1)
    search("standardised_table", "bare.safetensors", raw, y, mean=mean, std=std, gradient_linf=0.5)
    tags = np.float32(x[:, :3] > 0)
    search("multilabel", save_mlp("tags", x, tags, 3, loss=nn.BCEWithLogitsLoss()), x, tags, gradient_linf=1)

    net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "relu"), keras.layers.Dense(1)])
    net.compile(keras.optimizers.SGD(0.5), keras.losses.BinaryCrossentropy(from_logits=True))
    net.fit(x, y, epochs=20, verbose=0)
    net.save("one_logit.keras")
    search("keras_one_logit", "one_logit.keras", "table.npz", gradient_linf=0.5)

    names = {"input_names": ["x"], "output_names": ["features", "scores"], "dynamic_axes": {"x": {0: "b"}}}
    net = TwoOutputs(fit(make_mlp(4, 2), x, y))
    torch.onnx.export(net, (torch.zeros(1, 4),), "two_outputs.onnx", dynamo=False, **names)
    search("two_outputs", "two_outputs.onnx", "table.npz", gradient_linf=0.5, min_accuracy=0)


def write_series():
    y = rng.integers(0, 2, ROWS)
    channels = rng.normal(0.3 + 0.4 * y[:, None], 0.05, (ROWS, 6)), rng.normal(1000, 10, (ROWS, 6))
    x = np.float32(np.stack(channels, axis=2))
    mean, std = x.mean((0, 1)), x.std((0, 1))
    np.savez("series.npz", x=x, y=y)
    search("series", save_mlp("series", (x - mean) / std, y), "series.npz", mean=tuple(mean), std=tuple(std))


def write_texts():
    opinions = ("dull", "awful", "bad"), ("fine", "great", "good")
    lines = [
        f"{rng.choice(['film', 'plot', 'cast'])} {rng.choice(opinions[label])},{label}"
        for label in rng.integers(0, 2, ROWS)
    ]
    Path("texts.csv").write_text("\n".join(["text,label", *lines]))
    columns = {"text_column": "text", "label_column": "label"}
    sizes = {"units": 4, "embedding": 4, "epochs": 8, "learning_rate": 0.03}
    jaxcov.train("lstm", "texts.csv", out="texts.safetensors", **columns, **sizes)
    search("text", "texts.safetensors", "texts.csv", rows="0:20", **columns)
    assert set(jaxcov.load_run("runs/text").findings["family"]) == {"token", "natural"}
    search(
        "text_fuzzed",
        "texts.safetensors",
        "texts.csv",
        method="deephunter",
        evaluations=200,
        rows="0:20",
        **columns,
    )


def pack(folder, path):
    """Pictures and pages are left out, since nothing reads them."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
        for file in sorted(folder.rglob("*")):
            name = file.relative_to(folder).as_posix()
            if file.is_dir():
                archive.mkdir(name)
            elif file.suffix not in (".png", ".html"):
                content = file.read_bytes()
                if file.suffix in (".json", ".txt", ".csv"):
                    content = content.replace(bytes(folder), ROOT.encode())
                assert bytes(folder) not in content, file
                archive.writestr(name, content)


if __name__ == "__main__":
    destination, scratch = Path(sys.argv[1]).absolute(), Path(tempfile.mkdtemp()).resolve()
    torch.manual_seed(0)
    keras.utils.set_random_seed(0)
    os.chdir(scratch)
    for write in (write_images, write_tables, write_series, write_texts):
        write()
    pack(scratch, destination)
    shutil.rmtree(scratch)
