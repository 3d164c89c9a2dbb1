import jaxcov
from tests import independent


def test_the_demo_finds_real_disagreements_and_leaves_a_picture(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/demo").mkdir(parents=True)
    status, out, _ = cli("demo")
    run = jaxcov.load_run("runs/demo-2")
    votes = independent.votes(
        sorted(run.path.glob("inputs/*.safetensors")), run.findings["x"][..., None] / 255
    )
    assert status == 0
    assert votes.shape[0] >= 10
    assert (votes != votes[:, :1]).any(axis=1).all()
    assert [model["accuracy"] > 0.93 for model in run.summary["models"]] == [True] * 3
    assert "runs/demo-2/findings.png" in out
    assert (run.path / "findings.png").exists()
