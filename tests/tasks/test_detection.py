"""The task `detection`."""

import jax
import numpy as np
import onnx
import pytest
import torch

import jaxcov
from jaxcov.planning.inputs import load_inputs
from jaxcov.tasks.arrays import ExpectedAnswer
from jaxcov.tasks.vision import ObjectDetection
from jaxcov.tasks.vision.detection import count_matches
from tests.models.hub_twins import hub_twin
from tests.tasks.vision_toys import (
    GEOMETRIC,
    HEIGHT,
    WIDTH,
    ColourDetector,
    as_trace,
    boxes_differ,
    draw_scenes,
)
from tests.tiers import in_tiers

X, _, BOXES = draw_scenes(6)
FAINT = draw_scenes(6, level=133)[0]
LAYOUTS = ["detr", "rt_detr", "yolov5", "yolov8", "end_to_end"]


def run_module(module, x):
    with torch.no_grad():
        return module(torch.tensor(x).permute(0, 3, 1, 2) / 255)


def export(module, path, **metadata):
    names = ["logits", "pred_boxes"] if "detr" in module.layout else ["output0"]
    torch.onnx.export(module, torch.zeros(1, 3, HEIGHT, WIDTH), path, output_names=names, dynamo=False)
    onnx.helper.set_model_props(model := onnx.load(path), metadata)
    onnx.save(model, path)
    return path


CAT, SHIFTED, FAR = (10, 10, 30, 30), (25, 10, 45, 30), (60, 60, 90, 90)
STILL, RIGHT, OUT = 0, -0.15, 0.2  # motions, in shares of the width
# The seed's boxes, the motion, the changed image's boxes, and whether those fail.
CASES = {
    "the same": ([(*CAT, 0.9, 0)], STILL, [(*CAT, 0.9, 0)], False),
    "less sure, but reported": ([(*CAT, 0.99, 0)], STILL, [(*CAT, 0.55, 0)], False),
    "wavers out": ([(*CAT, 0.55, 0)], STILL, [(*CAT, 0.45, 0)], False),
    "wavers in": ([(*CAT, 0.45, 0)], STILL, [(*CAT, 0.55, 0)], False),
    "lost": ([(*CAT, 0.9, 0)], STILL, [(*CAT, 0.4, 0)], True),
    "new": ([(*CAT, 0.9, 0)], STILL, [(*CAT, 0.9, 0), (*FAR, 0.6, 0)], True),
    "new, but not reported": ([], STILL, [(*FAR, 0.45, 0)], False),
    "another class": ([(*CAT, 0.9, 0)], STILL, [(*CAT, 0.9, 1)], True),
    "in another order": ([(*CAT, 0.9, 0), (*FAR, 0.8, 1)], STILL, [(*FAR, 0.9, 1), (*CAT, 0.8, 0)], False),
    "misplaced": ([(*CAT, 0.9, 0)], STILL, [(*SHIFTED, 0.9, 0)], True),
    "follows the image": ([(*CAT, 0.9, 0)], RIGHT, [(*SHIFTED, 0.9, 0)], False),
    "stays behind": ([(*CAT, 0.9, 0)], RIGHT, [(*CAT, 0.9, 0)], True),
    "half out of the frame": ([(*CAT, 0.9, 0)], OUT, [], False),
    "in the filled edge": ([], RIGHT, [(0, 50, 12, 70, 0.9, 0)], False),
}


def test_verdicts_that_were_worked_by_hand():
    task = ObjectDetection((3, 6), (100, 100), "end_to_end")
    before, shifts, now, wanted = zip(*CASES.values(), strict=True)
    before, now = (
        np.float32([[*own, *[(0,) * 6] * (3 - len(own))] for own in each]) for each in (before, now)
    )
    motion = np.float32([[[0, 0, shift], [0, 0, 0]] for shift in shifts])

    @jax.jit
    def judge(*outputs):
        before, now = map(as_trace, outputs)
        expected = task.move(task.expect(before, ExpectedAnswer(motion, None), False), motion)
        return task.fails(now, expected, 0.25, 0.0), task.margins(now, expected, 0.25).max(axis=1) > 0

    for verdicts in judge(before, now):
        assert dict(zip(CASES, verdicts.tolist(), strict=True)) == dict(zip(CASES, wanted, strict=True))


def test_a_label_is_matched_once_and_a_crowd_excuses_its_boxes():
    found = np.float32([(*CAT, 0.9, 0), (*CAT, 0.8, 0), (*FAR, 0.7, 0), (*SHIFTED, 0.6, 0)])
    true = np.float32([(*CAT, 1, 0), (*SHIFTED, 1, 1), (50, 50, 100, 100, 1, -2), (0, 0, 0, 0, 0, -1)])
    assert count_matches(found, true) == [1, 2, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("layout", in_tiers(LAYOUTS))
def test_each_layout_of_an_onnx_file_is_recognised_and_read(layout, tmp_path):
    inputs = load_inputs(export(ColourDetector(layout), tmp_path / "m.onnx"), X, BOXES, {})
    task, model = inputs.meaning, inputs.models[0]
    assert (task.name, task.layout) == ("detection", layout)
    assert [node.op.has_neurons for node in model.graph.nodes if "Conv" in node.name] == [
        True
    ]  # it runs once
    answers = np.asarray(jax.jit(lambda y: task.answers(as_trace(y)))(model(X.transpose(0, 3, 1, 2) / 255)))
    for own, true in zip(answers, BOXES, strict=True):
        reported = own[own[:, 4] >= task.confidence][:, [0, 1, 2, 3, 5]]
        assert reported[reported[:, 4].argsort()] == pytest.approx(true, abs=1e-4)


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_without_labels_the_task_comes_from_the_file_or_is_asked_for(tmp_path):
    module = ColourDetector("yolov8")
    with pytest.raises(jaxcov.InputError, match="task='detection' if they list boxes"):
        load_inputs(export(module, tmp_path / "bare.onnx"), X, None, {})
    record = {"task": "detect", "stride": "32", "names": "{0: 'red', 1: \"cook's\"}"}
    inputs = load_inputs(export(module, tmp_path / "named.onnx", **record), X, None, {})
    assert (inputs.task, inputs.data.classes) == ("detection", ("red", "cook's"))


def as_black_box(layout, level=0.5):
    module = ColourDetector(layout, level)
    return jaxcov.black_box(lambda x: run_module(module, np.asarray(x)))


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        (BOXES / np.float32([WIDTH, HEIGHT, WIDTH, HEIGHT, 1]), "does not count in the pixels"),
        (BOXES[..., [2, 1, 0, 3, 4]], r"is not \(left, top, right, bottom, class\)"),
        (BOXES + np.float32([0, 0, 0, 0, 1]), "is not one of the model's classes"),
    ],
)
def test_boxes_in_other_units_are_refused(boxes, message):
    with pytest.raises(jaxcov.InputError, match=message):
        ObjectDetection((10, 7), (HEIGHT, WIDTH)).targets(jaxcov.load_data(X, boxes), None)


@pytest.mark.integration
@pytest.mark.parametrize(("layout", "y"), [("detr", None), ("yolov8", BOXES)])
def test_an_equivariant_black_box_has_no_geometric_finding(layout, y):
    settings = {"changes": "natural", "mutations": GEOMETRIC, "together": 5, "evaluations": 800}
    run = jaxcov.generate("auto", as_black_box(layout), X, y, **settings)
    assert run.summary["evaluations"] > 300
    assert run.summary["findings"] == 0


@pytest.mark.integration
def test_an_audit_gives_findings_that_fail_again_in_pytorch(tmp_path):
    targets = [{"boxes": torch.tensor(own[:, :4]), "labels": torch.tensor([0, 1])} for own in BOXES]
    module, names = ColourDetector("yolov5"), ["<red>", "green"]
    run = jaxcov.audit(module, FAINT, targets, class_names=names, evaluations=1200, out=tmp_path / "run")
    found = run.findings
    assert run.summary["models"][0]["f1"] == 1
    assert set(found["family"]) == {"pixel", "natural"}
    tables = run_module(ColourDetector("end_to_end"), found["x"]).numpy()
    for table, expected in zip(tables, found["expected"], strict=True):
        assert boxes_differ(table[table[:, 4] >= 0.25], expected)
    page = (run.path / "report.html").read_text()
    assert "expected boxes" in page
    assert "&lt;red&gt; → " in page
    assert jaxcov.replay(run).ok


@pytest.mark.integration
def test_findings_of_a_tiny_detr_fail_again_in_transformers():
    spec, model, processor = hub_twin("detection")
    x = np.random.default_rng(0).integers(100, 156, (4, 32, 48, 3), np.uint8)
    found = jaxcov.generate("bim", spec, x, linf=64, confidence=0.3, max_gap=0.05).findings

    def detect(images):
        result = model(**processor(list(images), return_tensors="pt"))
        for own in processor.post_process_object_detection(result, 0.3, [(32, 48)] * len(images)):
            yield torch.column_stack([own["boxes"], own["scores"], own["labels"]]).detach().numpy()

    assert len(found["x"])
    assert all(map(boxes_differ, detect(found["x"]), detect(x[found["seed_row"]])))


def list_boxes(x, form):
    """Gives each image only the boxes that are reported, as torchvision's detectors do."""
    tables = [own[own[:, 4] > 0.25] for own in run_module(ColourDetector("end_to_end"), np.asarray(x))]
    if form == "rows":
        return [own.numpy() for own in tables]
    return [{"boxes": own[:, :4], "labels": own[:, 5].long(), "scores": own[:, 4]} for own in tables]


@pytest.mark.parametrize("form", in_tiers(["dictionaries", "rows"]))
def test_a_black_box_may_list_the_boxes_of_each_image(form):
    box = jaxcov.black_box(lambda x: list_boxes(x, form))
    run = jaxcov.generate("auto", box, FAINT, BOXES, evaluations=300)
    assert run.summary["models"][0]["f1"] == 1 and run.summary["findings"]
    for table, expected in zip(list_boxes(run.findings["x"], "rows"), run.findings["expected"], strict=True):
        assert boxes_differ(table, expected)


class ThreeOutputs(ColourDetector):
    """Like torchvision's exports, it may take one image and give only the boxes that it reports."""

    def __init__(self, *, selects):
        super().__init__("end_to_end")
        self.selects = selects

    def forward(self, x):
        table = super().forward(x)
        table = table[0][table[0, :, 4] > 0.25] if self.selects else table
        return table[..., :4], table[..., 5], table[..., 4]


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("selects", [False, True])
def test_boxes_labels_and_scores_are_one_answer(selects, tmp_path):
    example, names = torch.tensor(X[:1]).permute(0, 3, 1, 2) / 255, ["boxes", "labels", "scores"]
    module, path = ThreeOutputs(selects=selects), tmp_path / "m.onnx"
    torch.onnx.export(module, example, path, output_names=names, dynamo=False)
    run = jaxcov.generate("auto", path, FAINT, BOXES, evaluations=300)
    assert run.summary["models"][0]["f1"] == 1 and run.summary["findings"]
    assert jaxcov.load_model(path).is_black_box == selects
