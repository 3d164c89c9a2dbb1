"""Hugging Face models against the transformers library itself, on tiny twins."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from PIL import Image

import jaxcov
from jaxcov.binding.pairing import load_paired
from jaxcov.core.errors import InputError
from jaxcov.data.classes import numbered
from jaxcov.data.dataset import Dataset
from jaxcov.data.input_spec import InputSpec
from jaxcov.importers.huggingface import files, pooling
from tests.models.hub_twins import THINGS, WORDS, hub_twin, make_twin, run_on_data
from tests.models.onnx_graphs import assert_close

integration = pytest.mark.integration

TEXTS = [
    "The film was great!",
    "A dull, long story and the acting is not much better.",
    "Anna lives in Paris",
]


@pytest.fixture(scope="module", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


def read(spec, data, **settings):
    (model,), rows = load_paired([spec], data, None, {}, settings)
    return model, rows


def write_photographs(folder, sizes, seed=0):
    folder.mkdir(parents=True)
    for number, size in enumerate(sizes):
        coarse = np.random.default_rng(seed + number).integers(256, size=(9, 9, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize(size[::-1], Image.Resampling.NEAREST).save(folder / f"{number}.png")
    return [Image.open(path).copy() for path in sorted(folder.iterdir())]


def copy_twin(kind, folder, **config):
    shutil.copytree(hub_twin(kind)[0].removeprefix("hf:"), folder)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return f"hf:{folder}"


def test_a_text_classifier_brings_its_tokenizer_classes_and_layer_names():
    spec, module, tokenizer = hub_twin("sentiment")
    model, rows = read(spec, (TEXTS, ["positive", "NEGATIVE", "positive"]))
    assert (model.task, model.classes, rows.y.tolist()) == ("classes", ("NEGATIVE", "POSITIVE"), [1, 0, 1])
    alone = [module(**tokenizer(text, return_tensors="pt")).logits[0] for text in TEXTS]
    assert_close(model(rows.x), np.stack(alone))
    assert model.graph.neurons().keys() <= dict(module.named_modules()).keys() | {"pre_classifier"}


@integration
@pytest.mark.parametrize("kind", ["pairs", "bart"])
def test_pairs_are_encoded_as_by_the_tokenizer(kind):
    spec, module, tokenizer = hub_twin(kind)
    model, rows = read(spec, list(zip(TEXTS, TEXTS[::-1], strict=True)))
    encoded = tokenizer(TEXTS, TEXTS[::-1], padding=True, return_tensors="pt")
    assert_close(model(rows.x), module(**encoded).logits.numpy())


@integration
@pytest.mark.parametrize(("kind", "task"), [("tagging", "token_classes"), ("causal", "next_token")])
def test_each_token_is_answered_as_without_padding(kind, task):
    spec, module, tokenizer = hub_twin(kind)
    model, tokens = jaxcov.load_model(spec), tokenizer(TEXTS[1])["input_ids"]
    padded = np.full((1, 57), model.vocabulary.padding)
    padded[0, : len(tokens)] = tokens
    assert model.task == task
    assert_close(model(padded)[:, : len(tokens)], module(torch.tensor([tokens])).logits.numpy())


@integration
def test_an_embedding_is_the_normalised_mean_of_the_real_tokens():
    spec, module, tokenizer = hub_twin("embedding")
    model, rows = read(spec, TEXTS)
    means = np.stack([module(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in TEXTS])
    assert (model.task, model.vocabulary.max_length) == ("embedding", 48)
    assert_close(model(rows.x), means / np.linalg.norm(means, axis=1, keepdims=True))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("cls", 1),
        ("max", 4),
        ("mean", 7 / 3),
        ("mean_sqrt_len_tokens", 7 / 3**0.5),
        ("weightedmean", 15 / 6),
        ("lasttoken", 2),
    ],
)
def test_pooling_modes(mode, expected):
    pool = pooling.make_pooling(["Transformer", "Pooling"], {"pooling_mode": mode}, {})
    states, mask = torch.tensor([1.0, 4, 2, 9]).reshape(1, 4, 1), torch.tensor([[1, 1, 1, 0]])
    assert pool(states, mask).item() == pytest.approx(expected)


@integration
@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_photographs_are_read_as_the_pipeline_reads_them(kind, tmp_path):
    spec, module, processor = hub_twin(kind)
    images = write_photographs(tmp_path / "all/house cat", [(50, 61), (47, 40), (40, 44), (64, 70)])
    model, rows = read(spec, tmp_path / "all")
    pixels = processor(images, return_tensors="pt")["pixel_values"]
    assert (rows.classes, rows.y.tolist()) == (THINGS, [0] * 4)
    assert_close(run_on_data(spec, tmp_path / "all"), module(pixels).logits.numpy())
    # So a finding, which has the size of these rows, is not resampled by the pipeline.
    again = processor(list(map(Image.fromarray, rows.take(slice(None)))), return_tensors="pt")
    assert torch.equal(again["pixel_values"], pixels)
    model, rows = read(spec, pixels.numpy())
    assert model.preprocessing.mean == (0,) and np.array_equal(rows.x, pixels)
    assert read(jaxcov.load_model(spec, mean=0.1), pixels.numpy())[0].preprocessing.mean == (0.1,)


def test_a_label_may_be_any_of_the_names_of_its_class():
    classes = ("great white shark, man-eater", "maillot", "maillot, tank suit")
    labels = np.array(["Great_White_Shark", "man-eater", "maillot", "tank suit", classes[2]])
    rows = numbered(Dataset(np.zeros((5, 1)), labels), None, InputSpec(classes=classes))
    assert (rows.y.tolist(), rows.classes) == ([0, 0, 1, 2, 2], classes)


@integration
def test_an_image_encoder_gives_embeddings_for_a_list_of_images(tmp_path):
    spec, module, processor = hub_twin("dinov2")
    images = write_photographs(tmp_path / "images", [(50, 61), (47, 40)])
    assert jaxcov.load_model(spec).task == "embedding"
    assert_close(run_on_data(spec, images), module(**processor(images, return_tensors="pt")).pooler_output)


@integration
def test_segmentation_scores_each_pixel(tmp_path):
    spec, module, processor = hub_twin("segmentation")
    images = write_photographs(tmp_path / "images", [(50, 61), (47, 40)])
    result = module(**processor(images, return_tensors="pt"))
    masks = processor.post_process_semantic_segmentation(result, [(32, 32)] * 2)
    assert np.array_equal(run_on_data(spec, tmp_path / "images").argmax(-1), np.stack(masks))


@integration
@pytest.mark.parametrize(("kind", "size"), [("detection", (90, 37)), ("yolos", (60, 85))])
def test_detection_keeps_the_proportions_of_images(kind, size, tmp_path):
    spec, module, processor = hub_twin(kind)
    images = write_photographs(tmp_path / "images", [size] * 2)
    result = module(**processor(images, return_tensors="pt"))
    assert_close(run_on_data(spec, tmp_path / "images"), torch.cat([result.pred_boxes, result.logits], 2))


@integration
def test_a_padded_clip_is_transcribed_as_it_is_alone():
    spec, module, processor = hub_twin("speech")
    model, clip = jaxcov.load_model(spec), np.random.default_rng(1).normal(0.1, 0.2, 5000).astype(np.float32)
    (alone,) = module(**processor(clip, sampling_rate=16000, return_tensors="pt")).logits.numpy()
    (padded,) = np.asarray(model(np.pad(clip, (0, 4000))[None]))
    assert_close(padded[: len(alone)], alone)
    known = model.output_vocabulary
    assert (padded[len(alone) :].argmax(1) == known.blank).all() and known.space == 4


@integration
def test_a_warm_load_imports_neither_framework_and_the_cache_holds_no_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cold = jaxcov.load_model(spec := hub_twin("vit")[0])
    (entry,) = tmp_path.glob("jaxcov/huggingface/*")
    assert not any(name.endswith("weight") for name in safetensors.numpy.load_file(entry))
    code = f"import jaxcov, sys; print(jaxcov.load_model({spec!r}).fingerprint(), *sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert int(printed.split()[0]) == cold.fingerprint()
    assert not {"torch", "transformers"} & set(printed.split())
    entry.write_bytes(entry.read_bytes()[:999])
    assert jaxcov.load_model(spec).fingerprint() == cold.fingerprint()


@integration
def test_a_run_names_the_weights_and_its_replay_refuses_others(tmp_path):
    make_twin("vit", folder := tmp_path / "model")
    write_photographs(tmp_path / "images", [(40, 50)] * 6)
    run = jaxcov.generate("fgsm", f"hf:{folder}", tmp_path / "images", linf=40, out=tmp_path / "run")
    (record,) = run.summary["models"]
    assert run.summary["findings"] and not list(run.path.rglob("*.safetensors"))
    assert (record["source"], record["sha256"]) == (
        f"hf:{folder}",
        files.sha256(folder / "model.safetensors"),
    )
    jaxcov.replay(run.path)
    make_twin("vit", folder, seed=1)
    with pytest.raises(InputError, match="is not what the run used"):
        jaxcov.replay(run.path)


def test_a_hub_model_is_pinned_to_its_commit(tmp_path, monkeypatch):
    copy_twin("sentiment", tmp_path / "0123abc")
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda *a, **k: asked.append((a, k)) or tmp_path / "0123abc"
    )
    assert jaxcov.load_model("hf:owner/name@v1").source.spec == "hf:owner/name@0123abc"
    ((names, settings),) = asked
    assert (names, settings["revision"]) == (("owner/name",), "v1")
    assert not any(
        pattern.endswith((".py", ".bin", "*")) and pattern != "vocab.*"
        for pattern in settings["allow_patterns"]
    )


@integration
def test_a_model_in_memory_refers_to_its_files_until_it_is_changed():
    spec, _, tokenizer = hub_twin("sentiment")
    pipeline = transformers.pipeline("text-classification", spec.removeprefix("hf:"))
    module, encoded = pipeline.model, tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert (
        jaxcov.load_model(pipeline).source
        == jaxcov.load_model(module).source
        == jaxcov.load_model(spec).source
    )
    assert module.config._attn_implementation == "sdpa"
    module.distilbert.transformer.layer[0].ffn.activation = torch.nn.Tanh()
    changed = jaxcov.load_model((module, tokenizer))
    assert changed.source is None and changed.classes == ("NEGATIVE", "POSITIVE")
    assert_close(changed(encoded["input_ids"].numpy()), module(**encoded).logits.numpy())
    with pytest.raises(InputError, match="to edit the weights"):  # another length would undo the edit
        jax.tree.map(np.negative, changed)(encoded["input_ids"].numpy())


@integration
def test_with_an_example_a_model_is_a_plain_module():
    _, module, _ = hub_twin("resnet")
    model = jaxcov.load_model(module, x := torch.rand(2, 3, 20, 20))
    assert not model.reading and model.preprocessing.mean == (0,)
    assert_close(model(x.numpy()), module(x).logits.numpy())


@integration
def test_repair_writes_a_folder_that_transformers_loads(tmp_path):
    spec, module, tokenizer = hub_twin("sentiment")
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, words)) for words in [12] * 40 + [4] * 12]
    labels = module(**tokenizer(texts, padding=True, return_tensors="pt")).logits.argmax(1).numpy()
    settings = {"rounds": 1, "batch_size": 8, "evaluations": 100, "learning_rate": 1e-3, "min_accuracy": 0}
    training = jaxcov.load_data(texts[:40], labels[:40])
    result = jaxcov.repair(spec, texts[40:], labels[40:], profile=training, out=tmp_path / "new", **settings)
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "new"))
    encoded = pipeline.tokenizer(
        texts, padding="max_length", max_length=result.model.graph.input_shape[0], return_tensors="pt"
    )
    logits = pipeline.model(**encoded).logits.numpy()
    assert_close(result.model(encoded["input_ids"].numpy()), logits)
    assert np.abs(logits - module(**encoded).logits.numpy()).max() > 0.01


def test_code_that_comes_with_a_model_is_never_run(tmp_path):
    own = {"model_type": "own", "architectures": ["Own"], "auto_map": {"AutoConfig": "own.Config"}}
    for name, config in {
        "own": own,
        "posing": own | {"architectures": ["BertForSequenceClassification"]},
    }.items():
        spec = copy_twin("sentiment", tmp_path / name, **config)
        (tmp_path / name / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        with pytest.raises(InputError, match="code"):
            jaxcov.load_model(spec)
    assert not (tmp_path / "ran").exists()


class _Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@integration
def test_pickled_weights_are_read_as_tensors_alone(tmp_path):
    spec, state = copy_twin("vit", tmp_path / "old"), hub_twin("vit")[1].state_dict()
    (tmp_path / "old/model.safetensors").unlink()
    torch.save(state, tmp_path / "old/pytorch_model.bin")
    assert jaxcov.load_model(spec).checksum() == jaxcov.load_model(hub_twin("vit")[0]).checksum()
    torch.save(state | {"more": _Touch(tmp_path / "ran")}, tmp_path / "old/pytorch_model.bin")
    with pytest.raises(InputError, match="cannot load"):
        jaxcov.load_model(spec)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "removed", "message"),
    [
        ({}, "config.json", "has no config.json"),
        ({}, "model.safetensors", "has no weights"),
        ({}, "tokenizer*", "has no tokenizer"),
        (
            {"architectures": ["DistilBertForMaskedLM"]},
            "none",
            "DistilBertForMaskedLM, has no supported task",
        ),
        ({"n_layers": 3}, "none", "lacks 16 weights"),
        ({"quantization_config": {"bits": 4}}, "none", "is quantised"),
    ],
)
def test_a_folder_that_cannot_serve_is_refused(config, removed, message, tmp_path):
    spec = copy_twin("sentiment", tmp_path / "model", **config)
    for path in (tmp_path / "model").glob(removed):
        path.unlink()
    with pytest.raises(InputError, match=message):
        jaxcov.load_model(spec)


def test_a_missing_folder_or_extra_is_named(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="names neither a folder nor"):
        jaxcov.load_model(f"hf:{tmp_path}/absent")
    with pytest.raises(InputError, match="is the folder of a Hugging Face model"):
        jaxcov.load_model(hub_twin("sentiment")[0].removeprefix("hf:"))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"transformers package: pip install 'jaxcov\[huggingface\]'"):
        jaxcov.load_model("hf:owner/name")
