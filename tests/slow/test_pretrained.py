"""Models of the hub through `hf:`, against the library that they were published for."""

import importlib.util
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import jaxcov
from tests.models.hub_twins import run_on_data
from tests.tasks.pipelines import count_word_errors, transcribe

pytestmark = [
    pytest.mark.skipif(os.environ.get("JAXCOV_SLOW") != "1", reason="downloads; set JAXCOV_SLOW=1"),
    pytest.mark.usefixtures("optimised"),
]

VIT, DETR, WAV2VEC = "google/vit-base-patch16-224", "facebook/detr-resnet-50", "facebook/wav2vec2-base-960h"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXT_HEADS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "SequenceClassification",
    "dslim/bert-base-NER": "TokenClassification",
    "distilbert/distilgpt2": "CausalLM",
}
DATA = dict.fromkeys((*TEXT_HEADS, MINILM), "texts.txt") | {VIT: "photos", DETR: "photos", WAV2VEC: "clips"}

# DETR's own backbone needs timm, so this runs in an interpreter that has it.
_DETECT = """
import sys, numpy, torch, transformers, PIL.Image
name, photo, out = sys.argv[1:]
model = transformers.AutoModelForObjectDetection.from_pretrained(name)
pixels = transformers.DetrImageProcessorPil.from_pretrained(name)(PIL.Image.open(photo), return_tensors="pt")
with torch.no_grad():
    result = model(**pixels)
numpy.save(out, torch.cat([result.pred_boxes, result.logits], 2).numpy())
"""
# A process starts with its parent's peak as its own, so a small one stands between.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


@pytest.fixture(scope="module")
def samples(assets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    lines = (assets / "data/sst2/dev.tsv").read_text().splitlines()[:32]
    (folder / "texts.txt").write_text("\n".join(line.partition("\t")[0] for line in lines))
    for name, pattern in {"photos": "imagenet/*.JPEG", "clips": "speech/commonvoice/*.wav"}.items():
        (folder / name).mkdir()
        for path in sorted((assets / "data").glob(pattern))[:4]:
            shutil.copy(path, folder / name)
    with torch.no_grad():
        yield folder


def assert_agree(got, expected, share=1e-4):
    np.testing.assert_allclose(got, expected, rtol=0, atol=share * np.abs(np.asarray(expected)).max())


def open_photos(folder):
    return [Image.open(path).convert("RGB") for path in sorted(folder.iterdir())]


@pytest.mark.skipif(sys.platform != "linux", reason="the unit of the peak differs")
@pytest.mark.parametrize("name", DATA)
def test_coverage_from_an_empty_cache_fits_in_4_gb(name, samples, tmp_path):
    flags = f"--model=hf:{name}", f"--data={samples / DATA[name]}", f"--out={tmp_path / 'run'}"
    own = {"XDG_CACHE_HOME": str(tmp_path), "HF_HOME": transformers.utils.hub.constants.HF_HOME}
    usual = {key: value for key, value in os.environ.items() if not key.startswith(("JAX_", "XLA_"))}
    command = [sys.executable, "-c", _MEASURE, sys.executable, "-m", "jaxcov", "coverage", *flags]
    printed = subprocess.run(command, env=usual | own, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(printed)
    assert int(printed.split()[-1]) < 4e9
    summary = jaxcov.load_run(tmp_path / "run").summary
    assert summary["models"][0]["source"].startswith(f"hf:{name}@")
    assert all(0 < each["covered"] <= each["total"] for each in summary["coverage"])
    assert sum(path.stat().st_size for path in (tmp_path / "run").rglob("*")) < 2**21


@pytest.mark.parametrize("name", TEXT_HEADS)
def test_each_text_gets_the_logits_that_it_has_alone(name, samples):
    texts = [*(samples / "texts.txt").read_text().splitlines()[:3], "Zoë O'Neil didn't like São Paulo!"]
    module = getattr(transformers, f"AutoModelFor{TEXT_HEADS[name]}").from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for text, got in zip(texts, run_on_data(f"hf:{name}", texts), strict=True):
        (expected,) = module(**tokenizer(text, return_tensors="pt")).logits
        assert_agree(got[: len(expected)], expected)


def test_sentence_embeddings_by_name_and_from_memory(samples):
    texts = (samples / "texts.txt").read_text().splitlines()[:6]
    encoder = pytest.importorskip("sentence_transformers").SentenceTransformer(MINILM)
    assert_agree(run_on_data(f"hf:{MINILM}", texts), encoder.encode(texts))
    assert jaxcov.load_model(encoder).source.spec.startswith(f"hf:{MINILM}@")


@pytest.mark.parametrize("name", [VIT, "microsoft/resnet-50", "facebook/dinov2-small"])
def test_photographs(name, samples):
    is_encoder = "dino" in name
    pipeline = transformers.pipeline(
        "image-feature-extraction" if is_encoder else "image-classification", name
    )
    result = pipeline.model(**pipeline.image_processor(open_photos(samples / "photos"), return_tensors="pt"))
    expected = result.pooler_output if is_encoder else result.logits
    assert_agree(run_on_data(f"hf:{name}", samples / "photos"), expected)


def test_detr_agrees_with_its_timm_backbone(samples, tmp_path):
    if not (
        python := os.environ.get("JAXCOV_TIMM_PYTHON", importlib.util.find_spec("timm") and sys.executable)
    ):
        pytest.skip("set JAXCOV_TIMM_PYTHON to an interpreter with timm and transformers")
    (folder := tmp_path / "one").mkdir()
    photo = shutil.copy(min((samples / "photos").iterdir()), folder)
    subprocess.run([python, "-c", _DETECT, DETR, photo, tmp_path / "boxes.npy"], check=True)
    assert_agree(run_on_data(f"hf:{DETR}", folder), np.load(tmp_path / "boxes.npy"), 1e-3)


def test_each_clip_gets_the_logits_that_it_has_alone(samples):
    module, processor = (
        kind.from_pretrained(WAV2VEC) for kind in (transformers.AutoModelForCTC, transformers.AutoProcessor)
    )
    outputs = run_on_data(f"hf:{WAV2VEC}", samples / "clips", rows="0:2")
    for path, got in zip(sorted((samples / "clips").iterdir())[:2], outputs, strict=True):
        clip, rate = soundfile.read(path, dtype="float32")
        (expected,) = module(**processor(clip, sampling_rate=rate, return_tensors="pt")).logits
        assert_agree(got[: len(expected)], expected, 1e-3)


def test_the_findings_of_a_vit_audit_fail_in_the_pipeline(samples, tmp_path):
    pipeline = transformers.pipeline("image-classification", VIT)
    run = jaxcov.audit(pipeline, samples / "photos", evaluations=60, batch_size=4, out=tmp_path / "run")
    found, seeds = run.findings, open_photos(samples / "photos")
    print(run)
    assert len(found["x"]) >= 4 and not list(run.path.rglob("*.safetensors"))
    for number, (x, row) in enumerate(zip(found["x"], found["seed_row"], strict=True)):
        Image.fromarray(x).save(file := tmp_path / f"{number}.png")
        answers = [pipeline(image)[0]["label"] for image in (seeds[row], str(file))]
        names = [pipeline.model.config.id2label[found[key][number].item()] for key in ("expected", "got")]
        assert answers == names and answers[0] != answers[1]
    jaxcov.replay(run.path)


def test_the_findings_of_a_wav2vec2_audit_fail_in_the_pipeline(assets, tmp_path):
    folder = assets / "data/speech/commonvoice"
    listed = pd.read_csv(folder / "transcripts.csv").sort_values("file")
    parts = [
        kind.from_pretrained(WAV2VEC) for kind in (transformers.AutoModelForCTC, transformers.AutoProcessor)
    ]
    said = listed["transcript"].str.upper().tolist()
    before = [
        count_word_errors(right, transcribe(*parts, soundfile.read(folder / name, dtype="int16")[0]))
        for right, name in zip(said, listed["file"], strict=True)
    ]
    run = jaxcov.audit(f"hf:{WAV2VEC}", folder, evaluations=40, out=tmp_path / "run")
    print(run)
    assert run.summary["models"][0]["wer"] == pytest.approx(sum(before) / len(" ".join(said).split()))
    assert run.summary["findings"]
    for row, x in zip(run.findings["seed_row"], run.findings["x"], strict=True):
        assert count_word_errors(said[row], transcribe(*parts, x)) > before[row]
    assert jaxcov.replay(run).ok


@pytest.mark.parametrize("method", ["deepstellar", "rnntest"])
def test_the_recurrent_methods_run_on_distilberts_states(method, samples):
    name, texts = next(iter(TEXT_HEADS)), samples / "texts.txt"
    settings = {"profile": texts, "evaluations": 1500} if method == "deepstellar" else {"rows": "0:12"}
    run, pipeline = (
        jaxcov.generate(method, f"hf:{name}", texts, **settings),
        transformers.pipeline(model=name),
    )
    print(run)
    assert run.summary["findings"]
    for seed, text in zip(run.findings["seed_text"], run.findings["text"], strict=True):
        assert pipeline(str(seed))[0]["label"] != pipeline(str(text))[0]["label"]
