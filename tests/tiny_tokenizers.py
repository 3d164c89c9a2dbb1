"""Tokenizers of the three usual kinds, made from a few sentences."""

import functools

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

SENTENCES = [
    "The film was wonderful, and the acting superb.",
    "This movie is terrible and never funny!",
    "What a charming little story about friendship",
    "A tired plot with dreadful dialogue (sadly).",
    "Maria visited Berlin with Peter yesterday",
    "It isn't boring, but the ending drags",
    "Every scene looks beautiful and moving",
    "Nothing works in this awful picture",
]
KINDS = ("wordpiece", "bpe", "unigram")
LETTERS = list("abcdefghijklmnopqrstuvwxyz")


def _frame(tokenizer, start, end, pair):
    special = [(token, tokenizer.token_to_id(token)) for token in (start, end)]
    tokenizer.post_processor = processors.TemplateProcessing(f"{start} $A {end}", pair, special)


def _words(text):
    return [word for word, _ in pre_tokenizers.BertPreTokenizer().pre_tokenize_str(text)]


@functools.cache
def _definition(kind):
    words = sorted(
        set(_words(" ".join(SENTENCES))) - {"wonderful", "acting", "friendship"} | {"from", "form"}
    )
    stems, endings = ["wonder", "act", "friend"], ["ful", "ing", "ship"]
    if kind == "wordpiece":
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        inner = [f"##{piece}" for piece in LETTERS + endings]
        tokens = dict.fromkeys([*special, *LETTERS, *inner, *stems, *map(str.lower, words)])
        tokenizer = Tokenizer(models.WordPiece({t: n for n, t in enumerate(tokens)}, unk_token="[UNK]"))
        tokenizer.normalizer, tokenizer.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.add_special_tokens(special)
        _frame(tokenizer, "[CLS]", "[SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1")
    elif kind == "bpe":  # as GPT-2's, with no padding and nothing around a text
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=440, initial_alphabet=alphabet, show_progress=False)
        tokenizer.train_from_iterator(SENTENCES, trainer)
        tokenizer.add_special_tokens(["<|endoftext|>"])
    else:  # as XLM-R's
        special, signs = ["<s>", "<pad>", "</s>", "<unk>"], sorted({*"".join(SENTENCES), *LETTERS} - {" "})
        whole = [f"▁{word}" for word in words + stems if word.isalpha()] + endings
        pieces = [(token, -1.0) for token in special + whole] + [(sign, -5.0) for sign in ["▁", *signs]]
        tokenizer = Tokenizer(models.Unigram(pieces, 3))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        tokenizer.add_special_tokens(special)
        _frame(tokenizer, "<s>", "</s>", "<s> $A </s> </s> $B </s>")
    return tokenizer.to_str()


def make_tokenizer(kind="wordpiece"):
    return Tokenizer.from_str(_definition(kind))
