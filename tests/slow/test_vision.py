"""Audits of a trained U-Net and of DETR, whose findings are judged again in PyTorch and transformers."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from sklearn.metrics import jaccard_score
from torch import nn

import jaxcov
from tests.tasks.vision_toys import box_iou, fall_in_iou, move_mask

pytestmark = [
    pytest.mark.skipif(os.environ.get("JAXCOV_SLOW") != "1", reason="slow; set JAXCOV_SLOW=1"),
    pytest.mark.usefixtures("optimised"),
]

SIZE, BORDER = (64, 48), 255
DETR = "facebook/detr-resnet-50"

# DETR's own backbone needs timm, so this runs in an interpreter that has it.
_DETECT = """
import sys, numpy, torch, transformers, PIL.Image
name, out, *photos = sys.argv[1:]
model = transformers.AutoModelForObjectDetection.from_pretrained(name)
processor, tables = transformers.DetrImageProcessorPil.from_pretrained(name), []
for photo in map(PIL.Image.open, photos):
    with torch.no_grad():
        result = model(**processor(photo, return_tensors="pt"))
    (own,) = processor.post_process_object_detection(result, 0, [photo.size[::-1]])
    tables.append(torch.column_stack([own["boxes"], own["scores"], own["labels"]]))
numpy.save(out, torch.stack(tables).numpy())
"""


def paint_scenes(count, seed):
    """Returns mottled images with up to one warm ellipse and one cold box, and masks with ignored borders."""
    rng, images, masks = np.random.default_rng(seed), [], []
    for _ in range(count):
        ground = rng.integers(60, 190, (4, 5, 1)) + rng.integers(-15, 15, (4, 5, 3))
        image, mask = Image.fromarray(np.uint8(ground)).resize(SIZE), Image.new("L", SIZE)
        for number, shape, tint in ((1, "ellipse", (40, 0, -30)), (2, "rectangle", (-30, 0, 40))):
            corner = rng.integers((48, 32))
            box, colour = [*corner, *corner + rng.integers(10, 26, 2)], rng.integers(70, 180) + np.array(tint)
            if rng.random() < 0.75:
                getattr(ImageDraw.Draw(image), shape)(box, tuple(colour.tolist()))
                getattr(ImageDraw.Draw(mask), shape)(box, number, BORDER)
        images.append(np.uint8((np.array(image) + rng.normal(0, 6, (*SIZE[::-1], 3))).clip(0, 255)))
        masks.append(np.array(mask))
    return np.array(images), np.array(masks)


class UNet(nn.Module):
    def __init__(self, classes=3):
        super().__init__()

        def block(a, b):
            pairs = [(nn.Conv2d(n, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU()) for n in (a, b)]
            return nn.Sequential(*pairs[0], *pairs[1])

        self.down = nn.ModuleList([block(3, 8), block(8, 16), block(16, 32)])
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in (16, 8))
        self.up, self.head = nn.ModuleList([block(32, 16), block(16, 8)]), nn.Conv2d(8, classes, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([widen(x), skips.pop()], 1))
        return self.head(x)


def as_tensor(images):
    return torch.tensor(images).permute(0, 3, 1, 2) / 255


def train_unet(steps=300):
    torch.manual_seed(0)
    (x, masks), net = paint_scenes(8 * steps, 0), UNet()
    optimiser = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, steps)
    for images, y in zip(as_tensor(x).split(8), torch.tensor(masks).long().split(8), strict=True):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(images), y, ignore_index=BORDER).backward()
        optimiser.step()
        schedule.step()
    return net.eval().requires_grad_(False)


def write_scenes(folder, x, masks):
    """Stores the masks as PASCAL VOC does, with a palette."""
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for row, (image, mask) in enumerate(zip(x, map(Image.fromarray, masks), strict=True)):
        Image.fromarray(image).save(folder / f"images/{row:03}.png")
        mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, *[224] * 3 * 253])
        mask.save(folder / f"masks/{row:03}.png")
    return folder


def test_the_findings_of_a_unet_fail_in_pytorch(tmp_path):
    net, (x, masks) = train_unet(), paint_scenes(40, 1)
    folder, truth = (
        write_scenes(tmp_path / "scenes", x, masks),
        np.where(masks == BORDER, -1, masks.astype(int)),
    )
    np.testing.assert_allclose(
        jaxcov.load_model(net, as_tensor(x))(as_tensor(x)), net(as_tensor(x)), atol=1e-3
    )
    run = jaxcov.audit(net, folder, evaluations=4000, out=tmp_path / "run")
    print(run)
    found, own = run.findings, net(as_tensor(x)).argmax(1).numpy()
    clean = jaccard_score(truth[truth >= 0], own[truth >= 0], average="macro")
    assert run.summary["models"][0]["mean_iou"] == pytest.approx(clean, abs=1e-4) and clean > 0.9
    assert all(0 < each["covered"] <= each["total"] for each in run.summary["coverage"])
    # A good model survives most natural changes, if its masks are moved with the image.
    assert len(found["x"]) and (found["family"] == "natural").sum() < len(x) / 2
    got = net(as_tensor(found["x"])).argmax(1).numpy()
    for now, row, motion in zip(got, found["seed_row"], found["motion"], strict=True):
        before, true = move_mask(own[row], motion), move_mask(truth[row], motion)
        assert fall_in_iou(now, before, np.where(before < 0, -1, true)) > 0.25
    assert jaxcov.replay(run).ok


def is_unmatched(boxes, others):
    """Tells whether a reported box has no reported match of its class."""
    boxes, others = (table[table[:, 4] >= 0.5] for table in (boxes, others))
    return any(all(a[5] != b[5] or box_iou(a, b) < 0.5 for b in others) for a in boxes)


def test_the_findings_of_detr_fail_in_transformers(assets, tmp_path):
    if not (python := os.environ.get("JAXCOV_TIMM_PYTHON")):
        pytest.skip("set JAXCOV_TIMM_PYTHON to an interpreter with timm and transformers")
    (folder := tmp_path / "photos").mkdir()
    for path in sorted((assets / "data/imagenet").glob("*.JPEG"))[:2]:
        shutil.copy(path, folder)
    flags = f"--model=hf:{DETR}", f"--data={folder}", "--evaluations=16", f"--out={tmp_path / 'run'}"
    usual = {key: value for key, value in os.environ.items() if not key.startswith(("JAX_", "XLA_"))}
    subprocess.run([sys.executable, "-m", "jaxcov", "audit", *flags], env=usual, check=True)
    found = jaxcov.load_run(tmp_path / "run").findings
    files = [tmp_path / f"{number}.png" for number in range(len(found["x"]))]
    for x, file in zip(found["x"], files, strict=True):
        Image.fromarray(x).save(file)
    assert files
    subprocess.run([python, "-c", _DETECT, DETR, tmp_path / "boxes.npy", *files], check=True)
    for now, expected in zip(np.load(tmp_path / "boxes.npy"), found["expected"], strict=True):
        assert is_unmatched(now, expected) or is_unmatched(expected, now)
