"""A path that cannot be written is refused before any model or data is read."""

import numpy as np
import pytest

import jaxcov
from jaxcov.jobs import demo
from tests.toys import echo_model

MODEL, DATA = "absent.safetensors", "absent.npz"  # which would be refused in other words
JOBS = {
    "generate": lambda out: jaxcov.generate("auto", MODEL, DATA, out=out),
    "resume": lambda out: jaxcov.generate("auto", MODEL, DATA, out=out, resume=True),
    "audit": lambda out: jaxcov.audit(MODEL, DATA, out=out),
    "measure": lambda out: jaxcov.measure(MODEL, DATA, out=out),
    "save_profile": lambda out: jaxcov.measure(MODEL, DATA, save_profile=out),
    "prioritize": lambda out: jaxcov.prioritize(MODEL, DATA, out=out),
    "subset": lambda out: jaxcov.prioritize(MODEL, DATA, subset=f"{out}.npz"),
    "mutate": lambda out: jaxcov.mutate(MODEL, DATA, out=out),
    "detect": lambda out: jaxcov.detect(MODEL, DATA, out=out),
    "repair": lambda out: jaxcov.repair(MODEL, DATA, out=out),
    "train": lambda out: jaxcov.train(MODEL, DATA, out=f"{out}.safetensors"),
    "recipe": lambda out: jaxcov.train_recipe("mnist_lstm", DATA, out=f"{out}.safetensors"),
    "export": lambda out: jaxcov.export("absent", out),
    "report": lambda out: jaxcov.report("absent", out),
    "sweep": lambda out: jaxcov.sweep({"model": MODEL, "data": DATA}, out=out),
    "demo": demo.demo,
}


@pytest.mark.parametrize("path", ["file/out", "link/out", f"new/{'n' * 300}"], ids=["file", "link", "long"])
@pytest.mark.parametrize("job", JOBS)
def test_a_path_that_cannot_be_written_is_refused_first(tmp_path, monkeypatch, job, path):
    monkeypatch.setattr(demo, "train", None)
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("nowhere")
    with pytest.raises(jaxcov.InputError, match="cannot write"):
        JOBS[job](tmp_path / path)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["file", "link"]


def test_a_profile_may_go_into_the_run_s_folder_but_not_take_its_name(tmp_path):
    x, out = np.eye(3, dtype=np.float32), tmp_path / "run"
    with pytest.raises(jaxcov.InputError, match="needs a folder"):
        jaxcov.measure(MODEL, DATA, save_profile=out, out=out)
    jaxcov.measure(echo_model(3), x, "nbc", profile=x, save_profile=out / "profile.npz", out=out)
    assert (out / "profile.npz").exists() and jaxcov.load_run(out).summary["stopped"] == "finished"
