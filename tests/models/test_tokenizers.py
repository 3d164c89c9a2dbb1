"""`--tokenizer` on files and modules. Every finding must fail again in PyTorch, from its raw text."""

import json
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import jaxcov
from jaxcov.cli.main import main
from tests.tiny_tokenizers import SENTENCES, make_tokenizer

PAIRS = list(zip(SENTENCES, SENTENCES[::-1], strict=True))
BUDGET = {"evaluations": 400, "criterion": "nc"}


class Reader(nn.Module):
    """Its answer depends on the order, the mask and the types of the tokens."""

    def __init__(self, tokens):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places, self.types = (nn.Embedding(count, 8) for count in (tokens, 96, 2))
        self.head = nn.Linear(8, 5, bias=False)

    def forward(self, input_ids, attention_mask, token_type_ids=None):
        x = self.words(input_ids) * self.places(torch.arange(input_ids.shape[1]))
        x = x if token_type_ids is None else x * self.types(token_type_ids)
        return self.head((x.tanh() * attention_mask[..., None]).sum(1))


def make_reader(kind):
    tokenizer = make_tokenizer(kind)
    return Reader(tokenizer.get_vocab_size()).eval(), tokenizer


def predict(module, tokenizer, text):
    encoding = tokenizer.encode(*np.ravel(text).tolist())
    ids, mask, types = (torch.tensor([x]) for x in (encoding.ids, encoding.attention_mask, encoding.type_ids))
    return int(
        module(ids, mask, types if any(encoding.type_ids) or "[SEP]" in encoding.tokens else None).argmax()
    )


def check_findings(run, module, tokenizer):
    found = run.findings
    assert len(found["text"]) > 1
    for seed, text, expected, got in zip(
        *map(found.get, ("seed_text", "text", "expected", "got")), strict=True
    ):
        assert predict(module, tokenizer, seed) == expected != got[0] == predict(module, tokenizer, text)
    return found


def export(module, path):
    names, x = ["input_ids", "attention_mask", "token_type_ids"], torch.ones(2, 7, dtype=torch.long)
    with warnings.catch_warnings(action="ignore"):
        axes = {name: {0: "batch", 1: "steps"} for name in names}
        torch.onnx.export(module, (x, x + 0, x + 0), path, input_names=names, dynamic_axes=axes, dynamo=False)
    return path


@pytest.mark.integration
def test_an_onnx_file_takes_pairs_from_a_table_and_its_run_stands_alone(tmp_path):
    module, tokenizer = make_reader("wordpiece")
    tokenizer.save(str(saved := tmp_path / "tokenizer.json"))
    (table := tmp_path / "pairs.tsv").write_text(
        "\n".join(map("\t".join, [("premise", "hypothesis"), *PAIRS]))
    )
    flags = [f"--model={export(module, tmp_path / 'nli.onnx')}", f"--data={table}", "--task=classes"]
    out = tmp_path / "run"
    assert main(["audit", *flags, f"--tokenizer={saved}", "--evaluations=400", f"--out={out}"]) == 0
    found = check_findings(jaxcov.load_run(out), module, tokenizer)
    saved.unlink()
    assert len(jaxcov.replay(out).failing) == len(found["text"])
    lines = (jaxcov.export(out, tmp_path / "export") / "findings.jsonl").read_text().splitlines()
    assert [json.loads(line)["text"] for line in lines] == found["text"].tolist()
    assert f"--tokenizer={out / 'inputs/tokenizer.json'}" in (out / "flags.txt").read_text()


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_module_gets_its_mask_from_the_tokenizer(kind, tmp_path):
    module, tokenizer = make_reader(kind)
    run = jaxcov.generate(
        "auto", module, SENTENCES, tokenizer=tokenizer, task="classes", out=tmp_path / "run", **BUDGET
    )
    found = check_findings(run, module, tokenizer)
    assert len(jaxcov.replay(run).failing) == len(found["text"])


@pytest.mark.integration
def test_left_padding_is_asked_about_and_then_followed():
    module, tokenizer = make_reader("unigram")
    tokenizer.enable_padding(direction="left", pad_id=1, pad_token="<pad>", length=32)
    settings = {"tokenizer": tokenizer, "task": "classes", "length": 32, **BUDGET}
    with pytest.raises(jaxcov.InputError, match="the tokenizer pads on the left"):
        jaxcov.generate("auto", module, SENTENCES, **settings)
    check_findings(
        jaxcov.generate("auto", module, SENTENCES, padding_side="left", **settings), module, tokenizer
    )


@pytest.mark.integration
@pytest.mark.parametrize(("method", "kind"), [("deephunter", "wordpiece"), ("auto", "bpe")])
def test_changes_to_tokens_give_texts_that_fail_too(method, kind):
    module, tokenizer = make_reader(kind)
    own = {"changes": "gradient"} if method == "auto" else {}
    run = jaxcov.generate(method, module, SENTENCES, tokenizer=tokenizer, task="classes", **own, **BUDGET)
    check_findings(run, module, tokenizer)


def test_a_tokenizer_that_is_not_the_models_is_refused():
    with pytest.raises(jaxcov.InputError, match="does not suit lenet1, which has no embedding"):
        jaxcov.load_model("lenet1", tokenizer=make_tokenizer())
    example = np.ones((1, 4), int)
    small = nn.Sequential(nn.Embedding(20, 2), nn.Flatten())
    with pytest.raises(jaxcov.InputError, match="tokens, but Sequential knows only 20"):
        jaxcov.load_model(small, example, tokenizer=make_tokenizer())
