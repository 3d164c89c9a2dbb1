"""The audit, its page in a real browser, the pages of other runs, and the gates of a user's CI."""

import base64
import csv
import dataclasses
import io
import json
import os
import re
import shlex
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import jaxcov
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from jaxcov.store import folder
from tests.toys import dense_model, threshold_model

HOSTILE = '<img src=x onerror="document.title=1">'
CLASSES = ["=1+1", HOSTILE, "<b>bold"]
TAGS = {
    "html",
    "head",
    "meta",
    "title",
    "style",
    "body",
    "header",
    "section",
    "h1",
    "h2",
    "p",
    "ul",
    "li",
    "a",
}
TAGS |= {"div", "span", "b", "i", "pre", "details", "summary", "figure", "figcaption", "img"}
TAGS |= {"table", "thead", "tbody", "tr", "th", "td"}


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts += [(self.tags[-1][0], data.strip())] if data.strip() else []

    def within(self, tag):
        return [text for own, text in self.texts if own == tag]

    def command(self):
        start = self.texts.index(("span", "jaxcov"))
        return shlex.split(" ".join(text for _, text in self.texts[start:]))

    def groups(self):
        (link,) = (attrs["href"] for tag, attrs in self.tags if tag == "a")
        return list(csv.reader(io.StringIO(base64.b64decode(link.partition(",")[2]).decode())))[1:]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Every name that a user can choose is markup or a formula."""
    root, rng = tmp_path_factory.mktemp("audit"), np.random.default_rng(0)
    net, kernel = GraphBuilder((8, 8, 1)), np.float32(rng.normal(size=(64, 3)))
    net.add("flat", ops.Reshape())
    net.add(HOSTILE, ops.Dense(3, bias=False), activation="softmax")
    model, x = root / "<i>$(a b).safetensors", rng.integers(256, size=(90, 8, 8), dtype=np.uint8)
    jaxcov.save_model(jaxcov.Model(net.graph(), {HOSTILE: {"kernel": kernel - kernel.mean(axis=0)}}), model)
    classes = sorted(CLASSES)
    for row, label in enumerate((x.reshape(-1, 64) @ (kernel - kernel.mean(axis=0))).argmax(axis=1)):
        (own := root / "data" / ("train" if row < 30 else "test") / classes[label]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(x[row]).save(own / f"={row}.png")
    return model, root / "data"


@pytest.fixture(scope="module")
def audit(case):
    return jaxcov.audit(*case, evaluations=3000, max_failing_seeds=0, out=case[0].parent / "run")


def test_the_audit_suits_its_criteria_and_tells_the_verdict_first(audit, case):
    summary, page = audit.summary, Parsed((audit.path / "report.html").read_text(encoding="utf-8"))
    names = [entry["criterion"] for entry in summary["seed_coverage"]]
    assert names == ["nc:t=0.25", "tknc:k=3", "kmnc:k=100", "nbc"] and not audit.passed
    assert [e["covered"] for e in summary["seed_coverage"]] == [
        e.covered for e in jaxcov.measure(*case, names)
    ]
    assert page.within("h1")[0].startswith(f"{summary['failing_seeds']} of 60 inputs")
    assert "unguided" in page.within("th")
    assert jaxcov.load_run(audit.path / "baseline").summary["settings"]["guided"] is False


@pytest.mark.integration
def test_a_search_that_is_cut_short_says_so(case, tmp_path):
    run = jaxcov.generate("auto", *case, evaluations=70, max_failing_seeds=60, out=tmp_path / "run")
    page = Parsed(jaxcov.report(run, baseline="none").read_text(encoding="utf-8"))
    assert page.within("h1")[0].startswith("At least") and "before the budget" in page.within("p")[1]
    assert any(re.match(r"row \d+ \(.*=\d+.png\): expected", text) for text in page.within("p"))


def test_groups_count_every_finding_and_show_the_smallest(audit):
    found, groups = audit.findings, Parsed((audit.path / "report.html").read_text(encoding="utf-8")).groups()
    assert sum(int(row[4]) for row in groups) == audit.summary["findings"]
    cells = [f"'{name}" if name[0] == "=" else name for name in sorted(CLASSES)]
    for expected, got, change, seeds, _, smallest, _ in groups:
        own = (found["expected"] == cells.index(expected)) & (found["got"][:, 0] == cells.index(got))
        own &= found["change"] == change
        assert int(seeds) == own.sum()
        assert change != "pixel" or float(smallest) == found["distance"][own].min()


@pytest.mark.integration
def test_the_command_on_the_page_repeats_the_run(audit, cli, tmp_path):
    command = Parsed((audit.path / "report.html").read_text(encoding="utf-8")).command()
    status, said, _ = cli(*command[1:], f"--out={tmp_path}/again")
    assert status == 1 and "FAILED --max_failing_seeds=0" in said
    np.testing.assert_equal(jaxcov.load_run(tmp_path / "again").findings, audit.findings)


@pytest.mark.integration
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_the_pictures_and_takes_names_as_text(audit, tmp_path):
    alone = shutil.copy(audit.path / "report.html", tmp_path)
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    argv = ["chromium", "--headless", "--no-first-run", *(f"--disable-{what}" for what in quiet)]
    argv += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={tmp_path}/profile"]
    argv += ["--window-size=1200,900", f"--screenshot={tmp_path}/page.png", "--dump-dom", f"file://{alone}"]
    page = Parsed(subprocess.run(argv, capture_output=True, text=True, timeout=120, check=True).stdout)
    assert {tag for tag, _ in page.tags} <= TAGS and page.within("title") == ["jaxcov auto: <i>$(a b)"]
    assert all(attrs["src"].startswith("data:image/") for tag, attrs in page.tags if tag == "img")
    assert {*CLASSES} <= {*page.within("td")}
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"))
    assert all((pixels == colour).all(axis=2).sum() > 100 for colour in ((255, 0, 0), (0, 0, 255)))


@pytest.mark.integration
def test_the_page_stays_small_with_100_000_findings(audit, tmp_path):
    run, rng, count = shutil.copytree(audit.path, tmp_path / "run"), np.random.default_rng(0), 100_000
    many = {name: column[rng.integers(len(column), size=count)] for name, column in audit.findings.items()}
    many["change"] = rng.integers(2000, size=count).astype(str)
    shutil.rmtree(run / "findings")
    folder.write_arrays(run / "findings/0.npz", many)
    folder.write_summary(run, audit.summary | {"findings": count})
    page = Parsed(text := jaxcov.report(run).read_text(encoding="utf-8"))
    assert len(text) < 2**21 and len(page.tags) < 10_000
    assert sum(int(row[4]) for row in page.groups()) == count


@pytest.mark.integration
def test_without_its_files_a_run_still_has_a_page(audit, cli, tmp_path):
    run = shutil.copytree(audit.path, tmp_path / "run")
    folder.write_summary(run, audit.summary | {"data": audit.summary["data"] | {"source": "/gone.npz"}})
    assert "would lose" in cli("report", run)[2]
    (run / "report.html").unlink()
    assert cli("report", run)[0] == 0
    page = Parsed((run / "report.html").read_text(encoding="utf-8"))
    assert page.groups() and any("No examples are shown" in text for text in page.within("li"))
    assert cli("report", run, "--data=/gone.npz")[0] == 2
    assert "never overwritten" in cli("report", run, f"--out={run}/report.html")[2]


@pytest.mark.integration
def test_other_runs_and_sweeps_have_pages(case, cli, tmp_path):
    inputs = f"--model={case[0]}", f"--data={case[1]}"
    jobs = {
        "coverage": ((), "60 rows cover"),
        "prioritize": ((), "have the coverage of all"),
        "mutate": (("--operators=gf", "--mutants=5", "--max_error=1"), "mutation score"),
        "generate": (("--method=deephunter", "--evaluations=400"), "fail after a change"),
    }
    for name, (flags, verdict) in jobs.items():
        assert (
            cli(name, *inputs, *flags, f"--out={tmp_path / name}")[0]
            == cli("report", tmp_path / name)[0]
            == 0
        )
        page = Parsed((tmp_path / name / "report.html").read_text(encoding="utf-8"))
        assert verdict in page.within("h1")[0] and {tag for tag, _ in page.tags} <= TAGS
        assert page.command()[:2] == ["jaxcov", name]
    guided, unguided = (jaxcov.load_run(tmp_path / own).summary for own in ("generate", "generate/baseline"))
    assert guided["evaluations"] == unguided["evaluations"] and not unguided["settings"]["guided"]
    for table in tmp_path.rglob("*.csv"):
        assert not re.search(r'(^|,)"?[=@]', table.read_text(encoding="utf-8"), re.MULTILINE)

    grid = f"--base={tmp_path}/coverage/flags.txt", "--grid=criterion=nc:t=0.5,nc:t=1", "--command=coverage"
    assert cli("sweep", *grid, f"--out={tmp_path}/sweep")[0] == cli("report", tmp_path / "sweep")[0] == 0
    page = Parsed((tmp_path / "sweep/report.html").read_text(encoding="utf-8"))
    assert page.within("h1") == ["coverage runs from 0 at criterion=nc:t=1 to 1 at criterion=nc:t=0.5"]
    assert set(page.command()) == {"jaxcov", "sweep", *grid}


def test_coverage_gates(cli, tmp_path):
    jaxcov.save_model(dense_model((np.eye(4), np.zeros(4), "linear")), model := tmp_path / "m.safetensors")
    np.save(data := tmp_path / "x.npy", np.float32([[2, 0.5, 0, 0], [0, 0, 2, 0.5]]))
    job = "coverage", f"--model={model}", f"--data={data}", "--criterion=nc_raw:t=0", "--criterion=nc_raw:t=1"
    for least, status in {
        "0.5": 0,
        "0.51": 1,
        "1,0.5": 0,
        "0.5,0.5": 0,
        "0.5,1": 1,
        "1,1,1": 2,
        "50": 2,
    }.items():
        assert cli(*job, f"--min_coverage={least}")[0] == status
    assert "no total" in cli(*job, "--criterion=nlc", "--min_coverage=0.5")[2]
    cli(*job, "--min_coverage=0,0.75", f"--out={tmp_path}/run")
    (gate,) = json.loads((tmp_path / "run/summary.json").read_text())["gates"]
    assert gate == {"flag": "min_coverage", "of": "nc_raw:t=1", "limit": 0.75, "value": 0.5, "passed": False}


def test_findings_are_a_regression_suite_for_a_new_model(cli, tmp_path):
    def saved(level):
        jaxcov.save_model(threshold_model([1.0, 1.0], level), path := tmp_path / f"{level}.safetensors")
        return f"--model={path}"

    x = np.float32([[0.45, 0.45], [0.4, 0.4], [0, 0]])
    np.savez(tmp_path / "d.npz", x=x, y=[0, 0, 0])
    old, run = saved(1.0), tmp_path / "run"
    search = "generate", "--method=fgsm", old, f"--data={tmp_path}/d.npz", "--linf=0.2", "--bounds=0,1"
    assert cli(*search, "--max_failing_seeds=2", f"--out={run}")[0] == 0
    assert cli(*search, "--max_failing_seeds=1", f"--out={run}2")[0] == 1
    status, said, _ = cli("replay", run, half := saved(1.25))  # the findings add up to 1.3 and 1.2
    assert status == 1 and "1 now pass and 1 still fail; seed rows: 0" in said
    assert cli("replay", run, half, "--max_failing_seeds=1")[0] == cli("replay", run, saved(1.4))[0] == 0
    assert cli("replay", run, half, "--divide=2")[0] == cli("replay", run, old, "--divide=2")[0] == 0
    assert cli("replay", run, saved(1.45), "--mean=-0.1")[0] == 1
    np.savez(tmp_path / "d.npz", x=x, y=[1, 1, 1])
    status, said, _ = cli(*search, "--max_failing_seeds=0", f"--out={run}3")
    assert status == 1 and "0 failing seeds of 0 tried" in said
    np.savez(tmp_path / "d.npz", x=x, y=[0, 0, 0])
    assert cli("replay", run, old)[0] == 0 and cli("replay", run, old, "--max_failing_seeds=0")[0] == 1


def test_a_new_regressor_is_held_to_its_own_answer_to_the_seed(tmp_path):
    old, x = dense_model(([[1.0], [1.0]], [0.0], "linear")), np.float32([[0.4, 0.45], [0.3, 0.35]])
    run = jaxcov.generate("fgsm", old, x, linf=0.2, bounds=(0, 1), task="regression", out=tmp_path / "run")

    def new(slope):
        params = {"d0": {"kernel": np.full((2, 1), slope, "f"), "bias": np.float32([5])}}
        return jaxcov.replay(run, models=[dataclasses.replace(old, params=params)])

    assert (new(0.25).ok, new(0.25).not_failing) == (True, [0, 1]) and new(1).failing == [0, 1]


@pytest.mark.integration
def test_new_models_that_agree_on_a_wrong_class_or_ignore_their_input_do_not_pass(tmp_path):
    x, box = np.float32([[0.45, 0.44], [0.1, 0.2]]), {"bounds": (0, 1), "linf": 0.2}
    pair = [threshold_model([1.0, 1.0], level) for level in (1.0, 1.6)]
    run = jaxcov.generate("deepxplore", pair, x, target=0, step=0.1, out=tmp_path / "pair", **box)
    assert (
        jaxcov.replay(run, models=[pair[0]] * 2).failing == [0]
        and jaxcov.replay(run, models=[pair[1]] * 2).ok
    )

    old = dense_model(([[1.0], [1.0]], [0.01], "linear"))
    run = jaxcov.generate("fgsm", old, x, x.sum(axis=1), task="regression", out=tmp_path / "sum", **box)
    with pytest.raises(jaxcov.InputError, match="clean rmse of 98"):
        jaxcov.replay(run, models=[dense_model(([[0.0], [0.0]], [99.0], "linear"))])
