"""The task `segmentation`."""

import jax
import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score
from torch import nn

import jaxcov
from jaxcov.planning.inputs import load_inputs
from jaxcov.search.mutators.geometry import to_motion
from jaxcov.search.mutators.mutations import MUTATIONS
from jaxcov.tasks.arrays import ExpectedAnswer
from jaxcov.tasks.vision import Segmentation
from tests.models.hub_twins import hub_twin
from tests.tasks.vision_toys import (
    GEOMETRIC,
    HEIGHT,
    WIDTH,
    as_trace,
    colour_segmenter,
    draw_scenes,
    fall_in_iou,
    move_mask,
)

X, MASKS, _ = draw_scenes(6)
FAINT = draw_scenes(6, level=133)[0]  # five grey levels above the models' threshold
TASK = Segmentation((HEIGHT, WIDTH, 3), (HEIGHT, WIDTH), min_pixels=128)


def fit(model, y=None, x=X, **settings):
    return load_inputs(model, x, y, settings)


def test_a_fall_is_that_of_the_worst_class_and_a_speck_is_none():
    truth = np.zeros((4, HEIGHT, WIDTH), np.int16)
    truth[:, :10, :20] = 1
    got, own = truth.copy(), truth.copy()
    got[0, :4] = 0  # 80 of its 200 pixels
    got[1, :4], own[1, :3] = 0, 0  # of which the seed's answer had missed 60
    got[2, 20:, :4] = 2
    got[3, :4], truth[3, :4] = 2, -1
    assert TASK.error(got, ExpectedAnswer(truth, own)) == pytest.approx([0.4, 0.1, 16 / 128, 0])


def test_the_clean_score_is_the_mean_iou_of_scikit_learn():
    got, truth = np.random.default_rng(0).integers([[[[0]]], [[[-1]]]], 3, (2, 5, 1, 40))
    expected = jaccard_score(truth[truth >= 0], got[truth >= 0], average="macro")
    assert TASK.score(got, truth, None) == pytest.approx(expected)


def test_masks_move_as_scipy_moves_them():
    motion = np.float32(np.random.default_rng(0).uniform(-0.2, 0.2, (6, 2, 3)))
    motion[0], motion[1] = 0, [[0, 0, 3 / WIDTH], [0, 0, 0]]
    moved = np.asarray(jax.jit(TASK.move)(ExpectedAnswer(*[np.int16(MASKS)] * 2), motion).answer)
    assert (moved[0] == MASKS[0]).all()
    assert (moved[1] == np.c_[MASKS[1, :, 3:], np.full((HEIGHT, 3), -1)]).all()
    expected = np.array(list(map(move_mask, MASKS, motion)))
    assert ((moved == expected) | (moved == -1)).all()
    assert (moved != expected).mean() < 0.002  # a neighbour's weight may be too small for SciPy's to show


@pytest.mark.parametrize("kind", ["translation", "scale", "shear", "rotation"])
def test_the_motion_of_deephunters_step_is_that_of_its_image(kind):
    mutation = MUTATIONS[kind]
    choices = np.linspace(0, len(mutation.parameters) - 1, 9).astype(np.int32)
    images = jax.jit(mutation.apply)(np.uint32(0), np.moveaxis(X[0], 2, 0), choices)
    motions = to_motion(mutation.affine(HEIGHT, WIDTH), HEIGHT, WIDTH)[choices]
    for image, motion in zip(np.reshape(images, (9, 3, HEIGHT, WIDTH)), motions, strict=True):
        mask = move_mask(MASKS[0], motion)
        assert ((image[0] > 190) == (mask == 1))[mask >= 0].all()


FORMS = {
    "logits": ({}, MASKS),
    "channels first": ({"first": True}, MASKS[:, None]),
    "softmax, one-hot": ({"activation": "softmax"}, np.eye(3)[MASKS]),
    "one logit": ({"binary": True, "first": True}, MASKS == 1),
    "sigmoid, 0 and 255": ({"binary": True, "activation": "sigmoid"}, np.uint8(255) * (MASKS == 1)),
    "ignored": ({}, np.where(np.arange(WIDTH) % 2, MASKS, 255)),
}


@pytest.mark.parametrize(("form", "y"), FORMS.values(), ids=FORMS)
def test_the_task_and_its_layout_are_inferred_from_masks(form, y):
    inputs = fit(model := colour_segmenter(**form), y)
    task = inputs.meaning
    answers = np.asarray(jax.jit(lambda y: task.answers(as_trace(y)))(model.logits(X / 255)))
    assert (answers == (MASKS == 1 if form.get("binary") else MASKS)).all()
    assert task.score(answers, task.targets(inputs.data, None), None) == 1


def test_a_small_mask_takes_the_labels_at_its_pixels_centres():
    inputs = fit(colour_segmenter(stride=4, first=True), MASKS)
    assert (inputs.meaning.targets(inputs.data, None) == MASKS[:, 2::4, 2::4]).all()


REFUSALS = [
    ({"binary": True, "activation": "sigmoid"}, None, {}, "task='segmentation' if they score each pixel"),
    ({}, MASKS + 1, {}, "holds 3, which is not one of the model's classes"),
    ({}, np.uint8(255) * (MASKS > 0), {}, "only 0 and 255, but the model has 3 classes"),
    ({}, np.arange(6), {"task": "segmentation"}, "needs a mask of 24×32"),
    ({"activation": "sigmoid"}, MASKS, {}, "its masks may overlap"),
    ({}, MASKS, {"confidence": 0.5}, "does not apply to task='segmentation'"),
]


@pytest.mark.parametrize(("form", "y", "settings", "message"), REFUSALS)
def test_two_readings_or_unfit_labels_stop_the_job(form, y, settings, message):
    with pytest.raises(jaxcov.InputError, match=message):
        fit(colour_segmenter(**form), y, **settings)


@pytest.mark.integration
def test_a_mask_with_cut_edges_needs_its_place_stated():
    module, x = nn.Conv2d(3, 3, 5), X.transpose(0, 3, 1, 2)
    with pytest.raises(jaxcov.InputError, match="mask_covers='centre' if"):
        fit(model := jaxcov.load_model(module, np.float32(x)), MASKS, x)
    inputs = fit(model, MASKS, x, mask_covers="centre")
    assert (inputs.meaning.targets(inputs.data, None) == MASKS[:, 2:-2, 2:-2]).all()


@pytest.mark.integration
@pytest.mark.parametrize(
    ("method", "form", "y", "mutations"),
    [
        ("auto", {}, MASKS, GEOMETRIC),
        ("auto", {"stride": 2, "first": True}, None, GEOMETRIC),
        ("deephunter", {}, MASKS, "translation,scale,shear,rotation"),
    ],
)
def test_an_equivariant_model_has_no_geometric_finding(method, form, y, mutations):
    own = {"changes": "natural", "together": 5} if method == "auto" else {"criterion": "nc"}
    own |= {"task": "segmentation", "mutations": mutations, "max_gap": 0.05 if form else 1e-4}
    run = jaxcov.generate(method, colour_segmenter(**form), X, y, evaluations=600, **own)
    assert run.summary["evaluations"] > 300
    assert run.summary["findings"] == 0


@pytest.mark.integration
def test_an_audit_of_a_mask_folder_gives_findings_that_fail_again(tmp_path, cli):
    for folder, images in (("images", FAINT), ("masks", MASKS)):
        (tmp_path / "set" / folder).mkdir(parents=True)
        for row, image in enumerate(images):
            Image.fromarray(image).save(tmp_path / "set" / folder / f"{row}.png")
    jaxcov.save_model(model := colour_segmenter(), path := tmp_path / "colours.safetensors")
    flags = f"--model={path}", f"--data={tmp_path / 'set'}", f"--out={tmp_path / 'run'}"
    status, printed, _ = cli("audit", *flags, "--evaluations=1500", "--max_failing_seeds=0")
    assert (status, "mean_iou" in printed) == (1, True)
    found = (run := jaxcov.load_run(tmp_path / "run")).findings
    assert set(found["family"]) == {"pixel", "natural"}
    masks = np.argmax(model(found["x"] / 255), axis=3)
    for mask, row, motion in zip(masks, found["seed_row"], found["motion"], strict=True):
        assert fall_in_iou(mask, *[move_mask(MASKS[row], motion)] * 2) > 0.25
    assert "expected mask" in (run.path / "report.html").read_text()
    assert jaxcov.replay(run).ok
    assert not jaxcov.replay(run, models=[colour_segmenter(level=0.25)]).failing


@pytest.mark.integration
def test_a_scaling_that_suits_the_model_better_is_named():
    x, masks, _ = draw_scenes(20)
    with pytest.raises(jaxcov.InputError, match=r"but 100.0% with divide=255 mean=0.5 std=0.5"):
        jaxcov.generate("fgsm", colour_segmenter(level=0), x, masks, linf=1)


@pytest.mark.integration
def test_findings_of_a_segformer_fail_again_in_transformers():
    spec, model, processor = hub_twin("segmentation")
    x = np.random.default_rng(0).integers(100, 156, (4, 32, 32, 3), np.uint8)
    found = jaxcov.generate("bim", spec, x, linf=32).findings

    def segment(images):
        result = model(**processor(list(images), return_tensors="pt"))
        masks = processor.post_process_semantic_segmentation(result, [(32, 32)] * len(images))
        return torch.stack(masks).numpy()

    for now, before in zip(segment(found["x"]), segment(x[found["seed_row"]]), strict=True):
        assert fall_in_iou(now, before, before) > 0.25
