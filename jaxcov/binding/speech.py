"""Gives a CTC model from any source its sounds as its own pipeline does: one by one, and standardised."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcov.binding.black_boxes import fit_black_boxes
from jaxcov.core.errors import InputError
from jaxcov.core.options import Options, one_of, option
from jaxcov.core.task import find_task
from jaxcov.core.task_names import CTC
from jaxcov.data.dataset import Dataset
from jaxcov.graph.clips import EPSILON, isolate_clips
from jaxcov.graph.graph import Graph
from jaxcov.graph.host_call import HostCall
from jaxcov.graph.model import Model
from jaxcov.graph.model_builder import ModelBuilder
from jaxcov.graph.module import Params
from jaxcov.graph.parity import TOLERANCE
from jaxcov.importers.black_box.answers import list_outputs
from jaxcov.importers.black_box.wrapping import make_graph
from jaxcov.importers.huggingface.files import find_files, read_json
from jaxcov.importers.loading import Opened

STANDARDISED, ALONE, PADDED = "standardised", "alone", "padded"

_WAVEFORM = "input_values"  # as transformers names the input that a processor may have standardised
_TRIAL_SAMPLES = 12_345


@dataclasses.dataclass(frozen=True)
class SpeechOptions(Options):
    clips: str | None = option(
        one_of(STANDARDISED, ALONE, PADDED),
        None,
        f"How an imported CTC model hears a sound: {ALONE}, at its own length; also {STANDARDISED} to a mean "
        f"of 0 and a variance of 1; or {PADDED} with zeros. By default as its processor's file says.",
    )


def read_processor(folder: Path) -> dict[str, Any]:
    """Returns the settings that the files of a wav2vec 2.0 processor in this folder stand for."""
    for file in find_files(folder, ["*processor_config.json"]):
        own = (
            content.get("feature_extractor", content) if isinstance(content := read_json(file), dict) else {}
        )
        if own.get("feature_extractor_type") == "Wav2Vec2FeatureExtractor":
            found: dict[str, Any] = {"clips": STANDARDISED if own.get("do_normalize", True) else ALONE}
            found["sample_rate"] = own.get("sampling_rate", 16000)
            if (vocabulary := folder.absolute() / "vocab.json").is_file():
                found |= {"task": CTC, "label_vocabulary": str(vocabulary)}
            return found
    return {}


def add_processor_settings(opened: Sequence[Model | Opened], settings: dict[str, Any]) -> dict[str, Any]:
    """Completes the settings from the processor that an export has left beside an ONNX file."""
    files = [Path(each.source.spec) for each in opened if each.source]
    folders = [file.parents[file.parent.name == "onnx"] for file in files if file.suffix == ".onnx"]
    found = next(filter(None, map(read_processor, folders)), {})
    if not find_task(settings.get("task") or found.get("task")).has_blank:
        return settings
    if settings.get("domain"):
        found.pop("label_vocabulary", None)
    return settings | {name: value for name, value in found.items() if settings.get(name) is None}


def _standardise(sound: np.ndarray) -> np.ndarray:
    return (sound - sound.mean()) / np.sqrt(sound.var() + EPSILON)


def _run(graph: Graph, params: Params, sound: np.ndarray) -> np.ndarray:
    # A table of positions may be cut to the length.
    cut = {
        layer: {name: params[layer][name][tuple(map(slice, each.shape))] for name, each in weights.items()}
        for layer, weights in graph.weights.items()
    }
    return np.asarray(Model(graph, cut)(sound.reshape(1, *graph.source_shape)))[0]


def _isolate(builder: ModelBuilder, graph: Graph, params: Params, *, standardise: bool) -> Graph | None:
    """Returns the graph that hears each sound alone, or None if a trial shows that it does not."""
    samples = max(graph.input_shape)
    sound = np.random.default_rng(0).uniform(-0.3, 0.4, min(_TRIAL_SAMPLES, samples * 2 // 3))
    try:
        shorter = builder.build(tuple(len(sound) if n == samples else n for n in graph.source_shape))[0]
        wanted = _run(shorter, params, _standardise(sound) if standardise else sound)
    except (InputError, KeyError):  # the network is another at that length
        return None
    isolated = isolate_clips(graph, shorter, standardise=standardise)
    got = _run(isolated, params, np.pad(sound, (0, samples - len(sound))))[: len(wanted)]
    agree = isolated.nodes[-1].mask and np.allclose(got, wanted, 0, TOLERANCE * np.abs(wanted).max())
    return isolated if agree else None


def _fit_graph(model: Model, *, standardise: bool) -> Model:
    if (builder := model.builder) is None:  # its length is fixed, so its own pipeline pads too
        return model.changed(graph=isolate_clips(model.graph, None, standardise=standardise))

    def hide_padding(graph: Graph, params: Params) -> tuple[Graph, Params]:
        if (isolated := _isolate(builder, graph, params, standardise=standardise)) is None:
            raise InputError(
                f"the zeros that fill up a short sound cannot be hidden from {model.name}, so its findings "
                f"may not hold for a sound alone; to test it on padded sounds, give --clips={PADDED}"
            )
        return isolated, params

    anew = ModelBuilder(builder.input_shape, lambda shape: hide_padding(*builder.build(shape)))
    return model.changed(graph=hide_padding(model.graph, model.params)[0], builder=anew)


def _fit_black_box(model: Model, data: Dataset, *, standardise: bool) -> Model:
    """Calls a black box on one sound at a time. Its last frame fills up the answer, and CTC merges those."""
    box, frames = model.black_box, model.graph.nodes[-1].shape[0]
    assert box

    def transcribe(row: np.ndarray) -> np.ndarray:
        sound = np.trim_zeros(row.ravel(), "b") if row.any() else row.ravel()
        sound = _standardise(sound.astype(np.float32)) if standardise else sound
        sound = sound if model.builder else np.pad(sound, (0, row.size - len(sound)))
        outputs = list_outputs(box.predict(sound.reshape(1, *(-1 if n > 1 else 1 for n in row.shape))))
        (scores,) = outputs[model.output] if model.output else next(iter(outputs.values()))
        return np.pad(scores, ((0, frames - len(scores)), (0, 0)), "edge")

    call = HostCall(box=dataclasses.replace(box, predict=lambda x: np.stack(list(map(transcribe, x)))))
    unfitted = model.changed(graph=make_graph(call, model.graph.source_shape), output=None)
    (fitted,), _ = fit_black_boxes([unfitted], data, CTC, [None])
    return fitted.changed(output=model.output, output_names=model.output_names)


def _choose_clips(models: Sequence[Model], data: Dataset, asked: str | None) -> str | None:
    """Returns the value of --clips, or None where the models are given padded sounds in any case."""
    takes_waveform = [model.name for model in models if model.input_name == _WAVEFORM]
    if takes_waveform and not asked:
        raise InputError(
            f"{takes_waveform[0]} takes {_WAVEFORM}, which a processor may have standardised; give "
            f"--clips={STANDARDISED} if its do_normalize is on, as is usual, or else --clips={ALONE}"
        )
    # A length or a recurrent layer suggests training on padded sounds. A function takes the rows as they are.
    is_alone = not data.options.length and all(
        model.builder and not model.graph.recurrent and (not model.black_box or model.black_box.is_scaled)
        for model in models
    )
    if asked == PADDED:
        return PADDED if is_alone or takes_waveform else None
    return asked or (ALONE if is_alone else None)


def fit_speech(
    opened: Sequence[Model | Opened], models: Sequence[Model], data: Dataset, settings: dict[str, Any]
) -> tuple[list[Model], SpeechOptions]:
    """Returns the models as they hear the data's sounds, and the setting in force."""
    asked, task = SpeechOptions.among(settings).clips, find_task(settings.get("task") or models[0].task)
    if not (data.sample_rate and task.has_blank and not data.layout):
        if asked not in (None, PADDED):
            raise InputError(f"--clips={asked} is for a model with one input of sound, and --task={CTC}")
        return list(models), SpeechOptions()
    # Those of the hub and of `train` have their processor built in, and so has one that was fitted before.
    bare = [model for model, each in zip(models, opened, strict=True) if not getattr(each, "sample_rate", 0)]
    clips = _choose_clips(bare, data, asked) if bare else None

    def fit(model: Model) -> Model:
        if clips in (None, PADDED):
            return model
        if model.is_black_box:
            return _fit_black_box(model, data, standardise=clips == STANDARDISED)
        return _fit_graph(model, standardise=clips == STANDARDISED)

    fitted = [fit(model).changed(clips=clips) if model in bare else model for model in models]
    return fitted, SpeechOptions(next((model.clips for model in fitted if model.clips), None))
