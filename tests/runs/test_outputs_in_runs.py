"""The choice among a model's outputs is taken by jobs, recorded, and repeated."""

import pytest

import jaxcov
from tests.models.onnx_graphs import normal, write
from tests.models.test_outputs import X, headed, scores

SEARCH = {"evaluations": 300, "task": "classes", "linf": 1.0}


def two_heads(folder, first, second):
    folder.mkdir()
    text = f"""(float[N,4] x) => (float[N,3] {first}, float[N,3] {second}) {{
        {first} = MatMul(x, a) {second} = MatMul(x, b) }}"""
    return write(folder, text, a=(4, 3), b=(4, 3))


def test_a_file_replays_with_its_output(cli, tmp_path):
    path, out = two_heads(tmp_path / "old", "a1", "b1"), tmp_path / "run"
    run = jaxcov.generate("auto", path, X, output=1, out=out, **SEARCH)
    assert run.summary["settings"]["output"] == "b1" and run.summary["findings"]
    assert jaxcov.replay(out).ok
    renamed = two_heads(tmp_path / "new", "a2", "b2")
    with pytest.raises(jaxcov.InputError, match="output="):
        jaxcov.replay(out, models=[renamed])
    status, text, _ = cli("replay", out, f"--model={renamed}", "--output=b2")
    assert status == 1 and " 0 now pass" in text


@pytest.mark.integration
def test_a_saved_module_repeats_from_its_flags(cli, tmp_path):
    module = headed()
    labels = (scores(module) + normal(30, 3)).argmax(axis=1)
    run = jaxcov.generate("auto", module, X, labels, min_accuracy=0, out=tmp_path / "run", **SEARCH)
    assert run.summary["settings"]["output"] == "1"
    assert jaxcov.replay(tmp_path / "run").ok
    assert cli("generate", f"--flagfile={tmp_path}/run/flags.txt", f"--out={tmp_path}/again")[0] == 0


@pytest.mark.integration
def test_training_takes_an_output(tmp_path):
    path = two_heads(tmp_path / "net", "a1", "b1")
    assert jaxcov.train(path, X, X[:, :3].argmax(axis=1), output="b1", epochs=1).output == "b1"
