"""Token classification, against cases worked by hand and transformers' own pipeline."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch

import jaxcov
from jaxcov.cli.main import main
from jaxcov.graph.trace import Trace
from jaxcov.tasks.tagging import TokenClasses
from tests.text.pipelines import check_entities
from tests.text.twins import AWKWARD, TAGS, export, make_model
from tests.tiny_tokenizers import KINDS, SENTENCES, make_tokenizer

WORDS = [["Maria", "Peter", "visited", "Berlin", "."], ["It", "isn't", "wonderful"]]
NAMED = [["B-PER", "I-PER", "O", "B-LOC", "O"], ["O", "O", "B-LOC"]]
NUMBERED = [[TAGS.index(tag) for tag in row] for row in NAMED]
BUDGET = {"evaluations": 400, "criterion": "nc"}


def load(data, labels=None, kind="wordpiece", **settings):
    vocabulary = jaxcov.read_tokenizer(make_tokenizer(kind))
    settings = {"class_names": ",".join(TAGS)} | settings
    return jaxcov.load_data(data, labels, task="token_classes", vocabulary=vocabulary, **settings)


def fit(data):
    return TokenClasses().sized((*data.shape, len(TAGS))).fit(data, 0, data.vocabulary.padding)


def make_trace(data, rows):
    """Makes a trace in which the first tokens have these tags, and all others B-LOC."""
    best = [[TAGS.index(tag) for tag in row.split()] for row in rows]
    logits = jnp.array(np.eye(5, dtype="f4")[[(row + [3] * 99)[: data.shape[0]] for row in best]])
    return Trace(*[logits.reshape(len(rows), -1)] * 2, {}, {}, {}, tokens=jnp.array(data.x))


def test_words_are_judged_by_their_first_tokens_and_entities_by_their_spans():
    typos = ["Maria visited Peter", *["Maria visitde Peter"] * 4, "Maria visited, Peter"]
    data = load(typos, ["B-PER O B-LOC"] * 6)
    task, pieces = fit(data), "I-LOC " * 6  # of visitde, after its first
    seeds = make_trace(load(typos[:1] * 6, length=data.shape[0]), ["O B-PER O B-PER"] * 6)
    said = ["O B-PER O B-PER", f"O I-PER O {pieces} B-PER", f"O B-PER O {pieces} O"]
    said += [f"O B-PER I-PER {pieces} B-PER", f"O O B-PER {pieces} B-PER", "O O O O O"]

    def find_failures(labelled, max_gap=0.0):
        expected = task.expect(seeds, task.given(data, labelled), labelled)
        return np.flatnonzero(task.fails(make_trace(data, said), expected, max_gap, 1e-4)).tolist()

    assert find_failures(False) == [2, 3, 4]
    assert find_failures(True) == [3, 4]  # Peter was wrong already
    assert find_failures(False, 1.0) == [4]


def test_f1_counts_whole_entities():
    data = load(WORDS, NAMED)
    task = fit(data)
    answers = task.answers(make_trace(data, ["O I-PER B-PER O I-LOC O", "O O O B-PER O B-LOC I-PER"]))
    # Two of four entities are right, of three that exist. The parts of isn't have no tags of their own.
    assert task.score(np.array(answers), task.targets(data, None), None) == pytest.approx(4 / 7)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_each_tag_goes_to_the_first_token_of_its_word(kind, side):
    data = load(WORDS, NAMED, kind, padding_side=side)
    for x, y, words, tags in zip(data.x, data.y, WORDS, NUMBERED, strict=True):
        pieces = [
            data.vocabulary.decode(piece).replace(" ", "") for piece in np.split(x, np.flatnonzero(y >= 0))
        ]
        assert (" ".join(pieces[1:]).lower(), y[y >= 0].tolist()) == (" ".join(words).lower(), tags)


def write_conll(path, line="{word} NN {tag}", head="-DOCSTART- -X- O\n\n"):
    rows = (enumerate(zip(*own, strict=True), 1) for own in zip(WORDS, NAMED, strict=True))
    blocks = ("\n".join(line.format(n=n, word=word, tag=tag) for n, (word, tag) in row) for row in rows)
    path.write_text(head + "\n\n".join(blocks) + "\n")
    return path


def test_the_usual_forms_of_labels_agree(tmp_path):
    expected, frame = load(WORDS, NAMED), pd.DataFrame({"id": [7, 9], "tokens": WORDS, "ner_tags": NUMBERED})
    frame.to_parquet(tmp_path / "a.parquet")
    joined = pd.DataFrame({"text": map(" ".join, WORDS), "tags": map(" ".join, NAMED)})
    joined.to_csv(tmp_path / "a.csv", index=False)
    universal = "{n}\t{word}\t_\t{tag}" + "\t_" * 6
    forms = [
        (write_conll(tmp_path / "eng.testa"),),
        (write_conll(tmp_path / "a.tsv", "{word}\t{tag}", ""),),
        (write_conll(tmp_path / "a.conllu", universal, "# sent_id = 1\n1-2" + "\t_" * 9 + "\n"),),
        (tmp_path / "a.parquet",),
        (tmp_path / "a.csv",),
        (frame,),
        ({"tokens": WORDS, "ner_tags": NAMED},),
        (list(joined["text"]), np.array([NUMBERED[0], NUMBERED[1] + [-100] * 2])),
        (expected.x, np.where(expected.y < 0, -100, expected.y)),
    ]
    for form in forms:
        data = load(*form)
        assert (data.x.tolist(), data.y.tolist()) == (expected.x.tolist(), expected.y.tolist()), form


def test_a_hub_data_set_s_numbers_are_read_by_its_names():
    datasets, own = pytest.importorskip("datasets"), TAGS[::-1]
    rows = datasets.Dataset.from_dict({"tokens": WORDS, "ner_tags": [list(map(own.index, r)) for r in NAMED]})
    rows = rows.cast_column("ner_tags", datasets.Sequence(datasets.ClassLabel(names=list(own))))
    assert load(rows).y.tolist() == load(WORDS, NAMED).y.tolist()


@pytest.mark.parametrize(
    ("side", "text", "tags"), [("end", "Maria Peter", [1, 2]), ("start", "Berlin .", [3, 0])]
)
def test_a_long_text_is_cut_between_words_with_its_tags(side, text, tags):
    data = load(
        ["Maria Peter wonderful friendship Berlin ."], ["B-PER I-PER O O B-LOC O"], length=5, truncate=side
    )
    assert (data.raw_texts.tolist(), data.y[data.y >= 0].tolist()) == ([text], tags)


def test_bad_labels_are_named(tmp_path):
    with pytest.raises(jaxcov.InputError, match=r"row 1 .* has 3 words but 2 tags"):
        load(WORDS, [NAMED[0], ["O", "O"]])
    with pytest.raises(jaxcov.InputError, match="'B-ORG' is not among the class names"):
        load(WORDS, [NAMED[0], ["O", "O", "B-ORG"]])
    with pytest.raises(jaxcov.InputError, match="list them in its order with class_names"):
        load(WORDS, NAMED, class_names=None)
    with pytest.raises(jaxcov.InputError, match="line 4 has 3 columns, but the first has 2"):
        load(write_conll(tmp_path / "a.conll", head="Anna O\nwent O\n\n"))


@pytest.mark.integration
@pytest.mark.parametrize("kind", KINDS)
def test_findings_change_the_entities_of_the_pipeline(kind, tmp_path):
    model = make_model("TokenClassification", kind)
    run = jaxcov.generate("auto", model, SENTENCES + AWKWARD, out=tmp_path / "run", **BUDGET)
    assert check_entities(run, *model) > 5
    assert not any(
        "Berlin" in seed and "Berlin" not in text
        for seed, text in zip(run.findings["seed_text"], run.findings["text"], strict=True)
    )
    assert jaxcov.replay(run.path).ok


@pytest.mark.integration
def test_an_onnx_tagger_is_audited_on_a_conll_file(tmp_path, capsys):
    module, tokenizer = make_model("TokenClassification", "wordpiece")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    lines = []
    for words in [text.split() for text in SENTENCES] * 3:  # which get the model's own tags
        encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        with torch.no_grad():
            best = module(**encoded).logits[0].argmax(1)
        lines += [f"{word} {TAGS[best[encoded.word_ids().index(n)]]}" for n, word in enumerate(words)] + [""]
    (file := tmp_path / "dev.txt").write_text("\n".join(lines))
    flags = [
        "audit",
        f"--model={export(module, tmp_path / 'ner.onnx')}",
        f"--data={file}",
        "--task=token_classes",
    ]
    flags += [f"--tokenizer={tmp_path / 'tokenizer'}", "--evaluations=400", f"--out={tmp_path / 'run'}"]
    assert main([*flags, f"--class_names={','.join(TAGS[::-1])}"]) == 2
    assert "has a clean f1 of only" in capsys.readouterr().err
    assert main([*flags, f"--class_names={','.join(TAGS)}"]) == 0
    run = jaxcov.load_run(tmp_path / "run")
    assert run.summary["models"][0]["f1"] == 1 and check_entities(run, module, tokenizer) > 5
    assert "<th>word</th>" in (run.path / "report.html").read_text() and jaxcov.replay(run.path).ok
