"""A model's own tokenizer, as a vocabulary. The `tokenizers` library runs it."""

import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxcov.core.errors import InputError
from jaxcov.core.files import as_path, reading
from jaxcov.data.readers.text import read_text
from jaxcov.data.settings import LEFT, RIGHT, START
from jaxcov.data.tokens.vocabulary import MAX_TOKENS, SUBWORDS, Vocabulary, role_of

Text = str | Sequence[str]  # one text, or a pair

WORD = re.compile(r"\S+")  # what stands between spaces, with its punctuation

_EXTRA = "pip install 'jaxcov[huggingface]'"
_SPACES = "\u0120\u010a\u2581 "  # a space and a line break as byte-level BPE spells them, and SentencePiece's
_NO_LIMIT = 10**6  # transformers writes 1e30 for a length that it does not know
_HUB_NAME = re.compile(r"[\w.-]+(/[\w.-]+)?")


def _parse(definition: str) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise InputError(f"a tokenizer needs the tokenizers package: {_EXTRA}") from None
    try:
        return Tokenizer.from_str(definition)
    except Exception as error:  # the library raises no narrower class
        raise InputError(f"it is no tokenizer that the tokenizers library saved: {error}") from None


@functools.lru_cache(maxsize=8)
def _load(definition: str, length: int | None = None, truncate: str | None = None) -> Any:
    tokenizer = _parse(definition)
    if length and truncate:
        tokenizer.enable_truncation(length, direction="left" if truncate == START else "right")
    return tokenizer


def follow_separator(tokens: Any, separator: int) -> Any:
    """Flags the tokens after each row's first separator. It takes arrays of NumPy, JAX and PyTorch."""
    ends = (tokens == separator) * 1
    return ends.cumsum(1) > ends


@dataclass(frozen=True)
class SubwordVocabulary(Vocabulary):
    """The tokens of a real tokenizer. `start` and `end` are those that it puts around a text, if any."""

    definition: str = field(default="", repr=False)  # its tokenizer.json, without padding and truncation
    max_length: int | None = None  # the most tokens that the model takes
    separator: int | None = None  # the tokens after the first of these have type 1; None if all have type 0
    reserved: tuple[int, ...] = field(default=(), repr=False)  # all its special tokens
    continuation: str = ""  # marks a token within a word; without it, a space marks one that starts a word
    pads_left: bool = False  # the tokenizer's own habit, which rows need not follow

    @property
    def special(self) -> set[int]:
        return super().special | set(self.reserved)

    @cached_property
    def _marks_spaces(self) -> bool:
        return not self.continuation and any(token[:1] in _SPACES for token in self.tokens if token)

    @cached_property
    def continues_word(self) -> Bool[np.ndarray, " tokens"]:
        """Flags the tokens that are written on to the one before them."""
        if self._marks_spaces:
            flags = np.array([token[:1] not in _SPACES for token in self.tokens])
        else:
            flags = np.array([token.startswith(self.continuation or " ") for token in self.tokens])
        flags[list(self.special)] = False
        return flags

    @cached_property
    def binds(self) -> Bool[np.ndarray, " tokens"]:
        """Flags the tokens that make the one before them a mere part of a word, as ##ing and 't do."""
        signs = [token.removeprefix(self.continuation)[:1] for token in self.tokens]
        is_letter = np.array(list(map(str.isalnum, signs)))
        return (self.continues_word & is_letter) | np.isin(signs, ["'", "\u2019"])

    @cached_property
    def words(self) -> tuple[str, ...]:
        """Each token as the word that it can be alone, or else as an empty text."""
        in_bytes, special = "\u0120" in self.numbers, self.special
        words = (token.lstrip(_SPACES) for token in self.tokens)
        return tuple(
            word
            if word.isalpha() and not (inner or number in special) and (word.isascii() or not in_bytes)
            else ""
            for number, (word, inner) in enumerate(zip(words, self.continues_word.tolist(), strict=True))
        )

    def find_types(self, tokens: Any) -> Any:
        """Returns the token types of rows: 1 from a pair's second text on, and else 0."""
        return follow_separator(tokens, -1 if self.separator is None else self.separator) * 1

    def encode(
        self,
        texts: Iterable[Text],
        length: int | None = None,
        truncate: str | None = None,
        *,
        framed: bool = True,
    ) -> list[Any]:
        """Returns the library's `Encoding` of each text, with the special tokens around it if `framed`."""
        batch = [text if isinstance(text, str) else tuple(text) for text in texts]
        tokenizer = _load(self.definition, length, truncate) if truncate else _load(self.definition)
        try:
            return tokenizer.encode_batch(batch, add_special_tokens=framed)
        except Exception as error:  # such as a character that it has no token for
            raise InputError(f"the tokenizer refuses the texts: {error}") from None

    def shorten(self, texts: Sequence[str], length: int, side: str | None) -> list[str]:
        """Returns what is left of each text in so many tokens, without any word that is cut through."""
        shortened = []
        for text, encoding in zip(texts, self.encode(texts, length, side), strict=True):
            spans = list(itertools.compress(encoding.offsets, np.equal(encoding.special_tokens_mask, 0)))
            start, stop = spans[0][0], spans[-1][1]
            whole = [word for word in WORD.finditer(text) if start <= word.start() and word.end() <= stop]
            shortened.append(text[whole[0].start() : whole[-1].end()] if whole else text[start:stop])
        return shortened

    def decode(self, numbers: Iterable[int]) -> str:
        """Returns the tokens as text, without padding and without the special tokens around a text."""
        silent = {self.padding, self.start, self.end} - {self.unknown}
        kept = [n for n in map(int, numbers) if n >= 0 and n not in silent]
        if self.continuation:  # WordPiece's own decoder rewrites "do not" as "don't"
            return " ".join(self.tokens[n] for n in kept).replace(f" {self.continuation}", "")
        return _load(self.definition).decode(kept, skip_special_tokens=False)

    def to_json(self) -> str:
        """Returns a tokenizer.json from which `read_tokenizer` makes this vocabulary again."""
        tokenizer = _parse(self.definition)
        if self.padding is not None:
            side = LEFT if self.pads_left else RIGHT
            tokenizer.enable_padding(direction=side, pad_id=self.padding, pad_token=self.tokens[self.padding])
        if self.max_length:
            tokenizer.enable_truncation(self.max_length)
        return tokenizer.to_str()


@functools.lru_cache(maxsize=2)  # a job asks several times
def _describe(
    definition: str, pad_token: str | None = None, max_length: int | None = None, side: str | None = None
) -> SubwordVocabulary:
    """Makes a vocabulary. What is given of the padding and the length goes before the definition's."""
    tokenizer = _parse(definition)
    numbers, stated = tokenizer.get_vocab(), tokenizer.padding or {}
    if not 0 <= (last := max(numbers.values(), default=-1)) < MAX_TOKENS:
        raise InputError(f"a tokenizer must have from 1 to {MAX_TOKENS:,} tokens")
    if not isinstance(max_length, int) or not 0 < max_length < _NO_LIMIT:
        max_length = (tokenizer.truncation or {}).get("max_length")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    content = json.loads(tokenizer.to_str())
    model, names = content["model"], {number: token for token, number in numbers.items()}
    if model.get("dropout"):  # which splits words at random, for training
        model["dropout"] = None
    tokens = tuple(names.get(number, f"<unused {number}>") for number in range(last + 1))
    reserved = sorted(each["id"] for each in content["added_tokens"] if each["special"])
    # Any word that the tokenizer knows shows what it puts around a text.
    word = next((token for token in tokens if token.isalpha() and token.isascii()), "a")
    single, pair = tokenizer.encode(word), tokenizer.encode(word, word)
    start, end = (single.ids[at] if single.ids and single.special_tokens_mask[at] else None for at in (0, -1))
    second = pair.type_ids.index(1) if 1 in pair.type_ids else 0
    separator = pair.ids[second - 1] if second and pair.special_tokens_mask[second - 1] else None
    # GPT-2 has no padding, and its users take the token that ends a text.
    spare = [n for n in reserved if n not in (start, end)]
    named = (n for role in ("padding", "end") for n in spare if role_of(tokens[n]) == role)
    padding = numbers.get(pad_token, stated.get("pad_id", next(named, next(iter(spare), None))))
    return SubwordVocabulary(
        tokens,
        SUBWORDS,
        padding,
        numbers.get(model.get("unk_token"), model.get("unk_id")),
        start,
        end,
        definition=json.dumps(content, sort_keys=True, separators=(",", ":")),
        max_length=max_length,
        separator=separator,
        reserved=tuple(reserved),
        continuation=model.get("continuing_subword_prefix") or "",
        pads_left=(side or str(stated.get("direction"))).lower() == LEFT,
    )


def _read_file(path: Path) -> SubwordVocabulary:
    """Reads a tokenizer.json, with what the tokenizer_config.json beside it says of padding and length."""
    config: dict[str, Any] = {}
    if path.name == "tokenizer.json" and (beside := path.with_name("tokenizer_config.json")).exists():
        with reading(beside, "a tokenizer's settings"):
            config = dict(json.loads(read_text(beside)))
    with reading(path, "a tokenizer"):
        if path.suffix.lower() != ".json":
            raise InputError("it is no tokenizer.json; give the folder that save_pretrained wrote")
        pad = config.get("pad_token")
        pad = pad.get("content") if isinstance(pad, dict) else pad
        return _describe(read_text(path), pad, config.get("model_max_length"), config.get("padding_side"))


def _from_transformers(tokenizer: Any) -> SubwordVocabulary:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            "a tokenizer is a hub name, a folder, a tokenizer.json, a tokenizers.Tokenizer or a fast "
            f"tokenizer of transformers, got a {type(tokenizer).__name__}"
        )
    backend = _parse(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()  # which is that of its latest call
    pad_token = tokenizer.pad_token or tokenizer.eos_token
    return _describe(backend.to_str(), pad_token, tokenizer.model_max_length, tokenizer.padding_side)


def _from_pretrained(name: str) -> SubwordVocabulary:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        if (file := Path(name, "tokenizer.json")).exists():
            return _read_file(file)
        raise InputError(f"reading the tokenizer {name!r} needs transformers: {_EXTRA}") from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the tokenizer {name!r}: {cause}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # which it makes up for a folder without one
        raise InputError(f"{name} holds no tokenizer; save one there with save_pretrained")
    return _from_transformers(tokenizer)


def read_tokenizer(source: Any) -> SubwordVocabulary:
    """Reads a tokenizer as a vocabulary, which `load_data` takes and a model keeps. It runs no code of it.

    Args:
        source: A name on the Hugging Face hub, a folder, a tokenizer.json, a fast tokenizer of
            transformers, or a `tokenizers.Tokenizer`.

    Returns:
        The vocabulary.

    Example:
        >>> from tokenizers import Tokenizer, models
        >>> pieces = models.WordPiece({"[UNK]": 0, "play": 1, "##ing": 2}, unk_token="[UNK]")
        >>> jaxcov.read_tokenizer(Tokenizer(pieces)).encode(["playing"])[0].ids
        [1, 2]
    """
    if isinstance(source, SubwordVocabulary):
        return source
    if hasattr(source, "to_str"):
        return _describe(source.to_str())
    if not isinstance(source, str | os.PathLike):
        return _from_transformers(source)
    name = os.fspath(source).removeprefix("hf:")
    if (path := as_path(name)).is_dir():
        configured = any(path.joinpath(each).exists() for each in ("tokenizer_config.json", "config.json"))
        return _from_pretrained(str(path)) if configured else _read_file(path / "tokenizer.json")
    is_name = _HUB_NAME.fullmatch(name) and not name.startswith(".") and not name.endswith((".json", ".txt"))
    return _from_pretrained(name) if is_name and not path.exists() else _read_file(path)
