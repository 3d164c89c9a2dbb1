"""CTC models of waveforms, which must hear each recording as their own pipelines give it to them."""

import json
import shutil

import jax
import numpy as np
import pytest
import soundfile
import torch
from torch import nn

import jaxcov
from jaxcov.data.tokens.spoken import drop_punctuation
from jaxcov.data.tokens.vocabularies import vocabulary_of
from jaxcov.planning.inputs import load_inputs
from tests.models.hub_twins import hub_twin
from tests.models.torch_nets import Lambda
from tests.tasks.pipelines import count_word_errors, export_speech, transcribe

LENGTHS = 4000, 2777, 3301, 1500
SOUNDS = [np.int16(np.random.default_rng(n).normal(300, 2000, n)) | 1 for n in LENGTHS]
PADDED = np.stack([np.pad(sound, (0, max(LENGTHS) - len(sound))) for sound in SOUNDS])


def test_a_transcript_loses_the_punctuation_that_the_model_cannot_write():
    alphabet = vocabulary_of(["<unk>", *" 'ADEHIKLNOW"])
    written = ["“Well-known,” he  said.", "I\u2019d — no!", "4 \u2018?\u2019"]
    assert drop_punctuation(written, alphabet) == ["Well known he said", "I'd no", "4"]


def make_net(front=(), middle=lambda m, y: y, **layers):
    """Returns a network of 8 channels, whose `middle` takes and gives (batch, frames, channels)."""
    torch.manual_seed(0)
    convolutions = nn.Sequential(nn.Conv1d(1, 8, 40, 20), *front)
    return Lambda(
        lambda m, x: m.head(middle(m, m.convolutions(x[:, None]).transpose(1, 2))),
        convolutions=convolutions,
        head=nn.Linear(8, 5),
        **layers,
    ).eval()


NETS = {
    "windows": lambda: make_net(
        [nn.MaxPool1d(3, 2, 1), nn.Conv1d(8, 8, 3, 2, 2, 2), nn.GroupNorm(8, 8), nn.Conv1d(8, 8, 5, 1, 2)]
    ),
    "reductions": lambda: make_net(middle=lambda m, y: y - y.mean(1, keepdim=True) + y.amax(1, keepdim=True)),
    "recurrent": lambda: make_net(
        middle=lambda m, y: m.rnn(y)[0], rnn=nn.GRU(8, 4, batch_first=True, bidirectional=True)
    ),
    "attention": lambda: make_net(
        middle=lambda m, y: m.block(y), block=nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    ),
}


def assert_heard_alone(model, run_alone, **settings):
    inputs = load_inputs(model, PADDED, None, {"task": "ctc", "sample_rate": 16000, **settings})
    trace = jax.jit(lambda subject, x: subject(x))(inputs.subjects[0], PADDED.astype(np.float32))
    scores = np.asarray(trace.output).reshape(len(PADDED), *inputs.models[0].graph.nodes[-1].shape)
    for sound, got, answered in zip(SOUNDS, scores, np.asarray(trace.answered), strict=True):
        np.testing.assert_allclose(got[answered != 0], run_alone(np.float32(sound / 2**15)), atol=2e-4)


@pytest.mark.integration
@pytest.mark.parametrize("name", NETS)
def test_a_padded_sound_gets_the_scores_of_the_sound_alone(name):
    net, is_standardised = NETS[name](), name == "windows"

    def run_alone(x):
        x = (x - x.mean()) / x.std() if is_standardised else x
        return net(torch.from_numpy(x)[None])[0].detach()

    clips = "standardised" if is_standardised else "alone" if name == "recurrent" else None
    assert_heard_alone(net, run_alone, clips=clips)


@pytest.mark.integration
@pytest.mark.parametrize("parts", [{"middle": lambda m, y: y.flip(1)}, {"front": [nn.GroupNorm(2, 8)]}])
def test_padding_that_cannot_be_hidden_stops_the_job(parts):
    net, settings = make_net(**parts), {"task": "ctc", "sample_rate": 16000}
    with pytest.raises(jaxcov.InputError, match="cannot be hidden"):
        load_inputs(net, PADDED, None, settings)
    assert load_inputs(net, PADDED, None, settings | {"clips": "padded"}).settings["clips"] == "padded"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return export_speech(*hub_twin("speech")[1:], tmp_path_factory.mktemp("speech"))


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """A folder whose transcripts are the twin's own, as a person would write them."""
    folder, lines = tmp_path_factory.mktemp("clips"), ["file,transcript"]
    for number, sound in enumerate(SOUNDS):
        soundfile.write(folder / f"{number}.wav", sound, 16000)
        lines.append(f'{number}.wav,"{transcribe(*hub_twin("speech")[1:], sound).lower()}, well!"')
    (folder / "metadata.csv").write_text("\n".join(lines))
    return folder


@pytest.mark.integration
def test_an_export_without_its_processor_asks_how_it_hears(exported, tmp_path):
    lone, settings = shutil.copy(exported, tmp_path), {"task": "ctc", "sample_rate": 16000}
    with pytest.raises(jaxcov.InputError, match="do_normalize"):
        load_inputs(lone, PADDED, None, settings)
    processor = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "do_normalize": False}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    assert_heard_alone(lone, lambda x: hub_twin("speech")[1](torch.from_numpy(x)[None]).logits[0].detach())


@pytest.mark.integration
@pytest.mark.parametrize("source", ["hub", "onnx", "int8"])
def test_findings_fail_again_in_the_pipeline(source, exported, recordings, tmp_path):
    spec, model, processor = hub_twin("speech")
    if source == "int8":
        model = spec = export_speech(model, processor, tmp_path / "int8", quantised=True)
    spec = exported if source == "onnx" else spec
    run = jaxcov.audit(spec, recordings, evaluations=200, out=tmp_path / "run")
    said = [f"{transcribe(*hub_twin('speech')[1:], sound)} WELL" for sound in SOUNDS]
    before = [
        count_word_errors(right, transcribe(model, processor, x))
        for right, x in zip(said, SOUNDS, strict=True)
    ]
    assert run.summary["models"][0]["wer"] == pytest.approx(sum(before) / len(" ".join(said).split()))
    assert run.summary["findings"]
    for row, x in zip(run.findings["seed_row"], run.findings["x"], strict=True):
        assert count_word_errors(said[row], transcribe(model, processor, x)) > before[row]
    assert "(word error rate" in (run.path / "report.html").read_text()
    assert jaxcov.replay(run).ok
