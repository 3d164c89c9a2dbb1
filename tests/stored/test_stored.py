"""What the release at commit 6e2ee7f stored still opens, replays and resumes. `write.py` made it."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import jaxcov
from tests.tiers import in_tiers

ARCHIVE = Path(__file__).with_name("6e2ee7f.zip")

with zipfile.ZipFile(ARCHIVE) as _archive:
    SUMMARIES = {
        str(Path(name).parent): json.loads(_archive.read(name))
        for name in _archive.namelist()
        if name.endswith("/summary.json")
    }
SEARCHES = [name for name, summary in SUMMARIES.items() if summary["findings"]]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(ARCHIVE, folder)
    for file in folder.rglob("*"):
        if file.suffix in (".json", ".txt", ".csv"):
            file.write_text(file.read_text().replace("@ROOT@", str(folder)))
    return folder


@pytest.fixture(scope="module")
def images(stored):
    return np.load(stored / "images.npz")["x_test"]


@pytest.fixture(scope="module")
def answers(stored):
    return np.load(stored / "answers.npz")


@pytest.mark.parametrize("name", in_tiers(SEARCHES, quick=2))
def test_every_finding_of_a_search_replays(stored, name):
    result = jaxcov.replay(stored / name)
    assert (result.findings, result.not_failing) == (SUMMARIES[name]["findings"], [])
    assert result.breaking_constraint == [] and result.ok


@pytest.mark.parametrize("name", in_tiers([*(name for name in SUMMARIES if name.count("/") == 1), "sweep"]))
def test_a_report_is_written_with_its_examples(stored, tmp_path, name):
    page = jaxcov.report(stored / name, tmp_path / "report.html", baseline="none").read_text()
    assert "No examples are shown" not in page


@pytest.mark.integration
def test_a_report_takes_the_stored_baseline(stored, tmp_path):
    baseline = stored / "runs/audit/baseline"
    assert jaxcov.report(stored / "runs/audit", tmp_path / "report.html", baseline=baseline).exists()


@pytest.mark.parametrize("engine", in_tiers(["gradient", "fuzzer", "auto"]))
def test_an_interrupted_search_is_resumed(stored, tmp_path, cli, engine):
    folder = shutil.copytree(stored / f"runs/interrupted_{engine}", tmp_path / "run")
    before = jaxcov.load_run(folder).summary
    status, _, errors = cli("generate", f"--flagfile={folder / 'flags.txt'}", f"--out={folder}", "--resume")
    assert status == 0, errors
    after = jaxcov.load_run(folder).summary
    assert before["stopped"] == "interrupted" and after["stopped"] in ("finished", "evaluations")
    assert after["evaluations"] > before["evaluations"] and after["findings"] >= before["findings"]
    assert jaxcov.replay(folder).ok
    kept = jaxcov.load_run(folder / "before_upgrade")
    assert kept.summary == before and jaxcov.replay(kept).findings == before["findings"]


def test_a_coverage_run_is_repeated_from_its_flags(stored, tmp_path, cli):
    status, _, errors = cli("coverage", f"--flagfile={stored}/runs/coverage/flags.txt", f"--out={tmp_path}")
    assert status == 0, errors
    now, then = jaxcov.load_run(tmp_path).summary["coverage"], SUMMARIES["runs/coverage"]["coverage"]
    assert [entry["layers"] for entry in now] == [entry["layers"] for entry in then]


def test_a_profile_gives_the_same_coverage(stored, images):
    (now,) = jaxcov.measure(
        stored / "images.safetensors", images, "kmnc:k=10", profile=stored / "profile.npz"
    )
    assert now.covered == SUMMARIES["runs/coverage"]["coverage"][1]["covered"]


def test_a_mutant_is_made_again_with_the_same_weights(stored):
    exported = jaxcov.load_model(stored / "gf-1.safetensors")
    np.testing.assert_equal(dict(jaxcov.load_mutant(stored / "runs/mutate", "gf-1").params), exported.params)
    for name in jaxcov.load_run(stored / "runs/mutate").mutants["name"]:
        jaxcov.load_mutant(stored / "runs/mutate", name)  # which compares the stored checksum


@pytest.mark.parametrize("name", ["images", "repaired", "gru"])
def test_a_saved_model_gives_the_same_outputs(stored, images, answers, name):
    model = jaxcov.load_model(stored / f"{name}.safetensors")
    np.testing.assert_allclose(model(images / 255), answers[name], atol=1e-4)


def test_an_abstraction_gives_the_same_traces(stored, images, answers):
    abstraction = jaxcov.load_abstraction(stored / "abstraction.npz")
    np.testing.assert_equal(jaxcov.traces(stored / "gru.safetensors", images, abstraction), answers["traces"])


def test_a_detector_gives_the_same_scores(stored, images, answers):
    scores = jaxcov.load_detector(stored / "runs/detect/detector.npz").score(
        stored / "gru.safetensors", images
    )
    np.testing.assert_allclose(scores.probability, answers["suspicion"], atol=1e-4)


def test_findings_in_text_are_exported(stored, tmp_path):
    assert "film" in (jaxcov.export(stored / "runs/text", tmp_path / "texts") / "findings.txt").read_text()
