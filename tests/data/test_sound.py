import numpy as np
import pytest
import soundfile

from jaxcov import load_data
from jaxcov.core.errors import InputError
from jaxcov.data.domains.inference import DomainOptions, infer_domain
from jaxcov.data.readers.sound import write_wav

SOUND = np.int16([256, -512, 0, 32512, -32768])


@pytest.fixture
def save(tmp_path):
    def write(name, sound=SOUND, rate=8000, subtype=None):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, sound, rate, subtype)
        return path

    return write


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_any_depth_becomes_sixteen_bits(save, subtype):
    data = load_data(save("a.WAV", SOUND / 32768, subtype=subtype))
    assert (data.x.dtype, data.x.tolist(), data.sample_rate) == (np.int16, [SOUND.tolist()], 8000)


def test_channels_are_averaged(save):
    assert load_data(save("a.wav", np.int16([[2, 4], [-8, 0]]))).x.tolist() == [[3, -4]]


def test_mixed_rates_need_a_rate(save, tmp_path):
    for name, rate in (("a", 8000), ("b", 8000), ("c", 22050)):
        save(f"{name}.wav", tone(rate), rate)
    with pytest.raises(InputError, match=r"c\.wav has 22050 Hz, but others 8000 Hz.*sample_rate="):
        load_data(tmp_path)
    data = load_data(tmp_path, sample_rate=16000)
    assert (data.shape, data.sample_rate) == ((1600,), 16000)
    assert np.abs(data.x / 32768 - tone(16000))[:, 50:-50].max() < 2e-3


def test_class_and_split_folders(save, tmp_path):
    for name in ("train/no/a.wav", "train/yes/a.wav", "test/yes/a.wav"):
        save(name)
    save("test/yes/b.wav", SOUND[:2])
    data = load_data(tmp_path)
    assert (data.y.tolist(), data.classes, data.options.split) == ([1, 1], ("no", "yes"), "test")
    assert data.x[1].tolist() == [256, -512, 0, 0, 0]
    assert data.narrowed("1:").row_names() == (str(tmp_path / "test/yes/b.wav"),)
    spelt = load_data(data, task="ctc")
    assert spelt.output_vocabulary.decode(spelt.y[0]) == "yes"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("transcripts.csv", 'file,transcript\nb.wav,"b, a"\na.wav,a\n'),
        (
            "Transcripts.TSV",
            "\ufeffMy clips\r\n\r\nSentence\tage\tPath\r\na\t20\tA.WAV\r\nb, a\t30\t.\\b.wav\r\n",
        ),
        ("metadata.csv", "a|a\nb|b, a\n"),
    ],
)
def test_transcripts(save, tmp_path, name, content):
    save("a.wav"), save("b.wav")
    (tmp_path / name).write_bytes(content.encode())
    data = load_data(tmp_path, task="ctc")
    assert data.output_vocabulary.tokens == ("<pad>", "<unk>", "<blank>", "a", " ", ",", "b")
    assert (data.y.tolist(), data.y.dtype) == ([[3, -1, -1, -1], [6, 5, 4, 3]], np.int32)


def test_transcripts_and_files_must_match(save, tmp_path):
    save("a.wav"), save("b.wav")
    (table := tmp_path / "transcripts.csv").write_text("file,transcript\nb.wav,so it is\n")
    with pytest.raises(InputError, match=r"a\.wav is not in transcripts\.csv"):
        load_data(tmp_path)
    assert load_data(table).row_names() == (str(tmp_path / "b.wav"),)
    table.write_text("file,transcript\nc.wav,so it is\n")
    with pytest.raises(InputError, match=r"line 2 names 'c\.wav', but there is no such file"):
        load_data(tmp_path)


def test_a_table_of_features_may_name_its_files(tmp_path):
    (table := tmp_path / "a.csv").write_text("filename,a,b,c,label\nx.wav,1,2,3,pop\ny.wav,4,5,6,rock\n")
    assert load_data(table).x.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_bad_files_are_named(save, tmp_path):
    (tmp_path / "text.wav").write_text("no sound")
    for path, message in (
        (tmp_path / "text.wav", "cannot be read as a sound"),
        (save("empty.wav", SOUND[:0]), "holds no sound"),
        (save("nan.wav", np.float32([0, np.nan]), subtype="FLOAT"), "NaN"),
        (save("loud.wav", np.float32([0, 900]), subtype="FLOAT"), "reach 900"),
    ):
        with pytest.raises(InputError, match=f"{path.name}.*{message}"):
            load_data(path)
    with pytest.raises(InputError, match=r"a\.wav has 5 samples, but an input holds 3"):
        load_data(save("a.wav"), length=3)


def test_archives(tmp_path):
    np.savez(path := tmp_path / "a.npz", waveforms=[SOUND], labels=[7], sample_rate=8000)
    data = load_data(path, length=6)
    assert (data.x.tolist(), data.y.tolist(), data.sample_rate) == ([[*SOUND, 0]], [7], 8000)
    assert load_data(path, sample_rate=16000).shape == (10,)
    np.savez(path, x_train=[SOUND], y_train=["ab"], x_test=[SOUND], y_test=["bba"], sample_rate=8000.0)
    assert load_data(path, task="ctc").y.tolist() == [[3, 3, 4]]
    np.savez(path, x=[SOUND, SOUND], sample_rate=[8000, 16000])
    with pytest.raises(InputError, match="sample_rate must be one whole number"):
        load_data(path)


@pytest.mark.parametrize(
    ("rows", "low", "span"),
    [([SOUND], -32768, 65535), ([[1, 300], [5]], -32768, 65535), ([SOUND / 32768], -1, 2)],
)
def test_the_domain(rows, low, span):
    data = load_data(rows, sample_rate=8000)
    domain = infer_domain(data, data.shape, DomainOptions()).domain
    assert (domain.kind, domain.shape, domain.padding) == ("audio", data.shape, 0)
    assert (domain.low, domain.high, domain.span, domain.unit) == (low, low + span, span, 1)
    assert domain.integer == (span > 2) == (data.x.dtype == np.int16)


def test_sound_on_no_known_scale_is_refused():
    with pytest.raises(InputError, match="16-bit whole numbers or floats within ±1"):
        load_data([[0.5, 70000.0]], sample_rate=8000)


@pytest.mark.parametrize("sound", [SOUND, np.float32([0.1, 0, -0.7])])
def test_a_written_sound_is_exact_and_has_no_padding(tmp_path, sound):
    write_wav(tmp_path / "new/a.wav", np.pad(sound, (0, 3)), 8000)
    read, rate = soundfile.read(tmp_path / "new/a.wav", dtype=sound.dtype.name)
    assert (read.tolist(), rate) == (sound.tolist(), 8000)


def test_public_sets(assets):
    data = load_data(assets / "data/speech/commonvoice")
    assert (len(data), data.sample_rate) == (5, 16000)
    assert data.output_vocabulary.decode(data.y[1]) == "i've got to go to him"
    data = load_data(assets / "data/speech/fsdd.npz")
    assert (data.x.shape, data.y.shape, data.sample_rate) == ((720, 10504), (720,), 8000)
