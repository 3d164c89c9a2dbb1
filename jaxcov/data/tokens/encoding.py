"""From texts to rows of token numbers."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.task import find_task
from jaxcov.core.task_names import NO_TOKEN, SEQUENCE
from jaxcov.data.dataset import Dataset
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.settings import DataOptions
from jaxcov.data.tokens.corpus import Texts, is_prose
from jaxcov.data.tokens.padding import choose_length, padded, stated_padding
from jaxcov.data.tokens.subwords import SubwordVocabulary
from jaxcov.data.tokens.tokenising import tokenise
from jaxcov.data.tokens.verbatim import spell_out
from jaxcov.data.tokens.vocabularies import build_vocabulary, extend_vocabulary, read_vocabulary
from jaxcov.data.tokens.vocabulary import MAX_TOKENS, Vocabulary

WINDOW = 10
_ROOM = 8  # a row of subwords grows by one part in so many, and to a multiple of it
SETTINGS = ("tokens", "length", "truncate", "padding", "padding_side")


def written(y: np.ndarray | None) -> list[str] | None:
    """Returns the labels, if each is a text."""
    if y is None or y.ndim != 1 or not all(isinstance(label, str | bytes) for label in y):
        return None
    return [
        (label.decode(errors="replace") if isinstance(label, bytes) else str(label)).strip() for label in y
    ]


def known_vocabulary(
    options: DataOptions, wanted: InputSpec, own: Vocabulary | None = None
) -> Vocabulary | None:
    """Returns the vocabulary of --domain, or else the model's, or the data's `own`.

    It has the model's size and padding.
    """
    listed = wanted.domain and read_vocabulary(wanted.domain, options.tokens, wanted.tokens)
    if not (known := listed or wanted.vocabulary or own):
        return None
    known = extend_vocabulary(known, wanted.tokens)
    if wanted.vocabulary and known.tokens[: len(wanted.vocabulary)] != wanted.vocabulary.tokens:
        raise InputError(f"the model has a vocabulary of its own, which is not that of {wanted.domain}")
    known = extend_vocabulary(wanted.vocabulary or known, wanted.tokens)
    if options.tokens not in (None, known.unit):
        raise InputError(f"--tokens={options.tokens} does not suit the vocabulary, which is of {known.unit}")
    if (padding := stated_padding(options, wanted.padding, known)) is None:
        return dataclasses.replace(known, padding=None)
    if padding % 1 or not 0 <= padding < len(known):
        raise InputError(f"the padding, {padding:g}, is not a token's number, from 0 to {len(known) - 1}")
    token = known.tokens[int(padding)]
    if listed and options.padding is None and padding not in known.special and token.isalnum():
        raise InputError(
            f"the model takes token {padding:g} for padding, but in {wanted.domain} that is {token!r}; "
            "list <pad> in that place, so that the other tokens have their numbers"
        )
    return dataclasses.replace(known, padding=int(padding))


def _windows(rows: list[list[int]], vocabulary: Vocabulary, window: int) -> tuple[Any, Any, str | None]:
    """Joins the lines and cuts them into consecutive windows, each with the tokens that follow its own."""
    ends = (vocabulary.end, vocabulary.numbers.get("\n"), vocabulary.space)
    end = [number for number in ends if number is not None][:1]
    stream = np.fromiter(itertools.chain.from_iterable(row + end for row in rows), np.int32)
    x, y, rest = stream[:-1], stream[1:], (len(stream) - 1) % window
    if len(x) < (window if vocabulary.padding is None else 1):
        raise InputError(f"the text has {len(stream)} tokens, too few for a window of {window} and the next")
    if vocabulary.padding is None:
        x, y = (part[: len(part) - rest].reshape(-1, window) for part in (x, y))
        return x, y, f"the last {rest} tokens fill no window and are left out" if rest else None
    x, y = (
        np.pad(part, (0, -rest % window), constant_values=fill).reshape(-1, window)
        for part, fill in ((x, vocabulary.padding), (y, NO_TOKEN))
    )
    return x, y, None


def _subword_rows(
    texts: Texts, raw: np.ndarray, vocabulary: SubwordVocabulary, options: DataOptions, wanted: InputSpec
) -> tuple[np.ndarray, str | None]:
    """Encodes texts as the model's own pipeline does, with room for a typo to split a word."""
    rows = [each.ids for each in vocabulary.encode(raw)]
    sizes, length = list(map(len, rows)), wanted.length(options.length)
    if (most := vocabulary.max_length) and (options.length or 0) > most:
        raise InputError(f"--length={options.length} is more than the {most:,} tokens that the model takes")
    if not length:
        length = max(sizes) + max(max(sizes) // _ROOM, _ROOM // 2)
        length = min(length + -length % _ROOM, most or MAX_TOKENS)
    choose_length(sizes, length, options, "tokens", texts.describe_row, 4)
    if length <= (least := len(vocabulary.encode([""] if raw.ndim == 1 else [("", "")])[0])):
        raise InputError(f"a row of {length} tokens leaves no room beside the {least} special ones")
    long = [row for row, size in enumerate(sizes) if size > length]
    if wanted.meaning.answers_each_token:  # a typo would else push a judged token out of the row
        if raw.ndim > 1:
            raise InputError(f"--task={wanted.task} takes single texts, and no pairs")
        kept = max(length - length // _ROOM, least + 1)
        raw[long] = vocabulary.shorten(raw[long].tolist(), kept, options.truncate)
    for row, cut in zip(long, vocabulary.encode(raw[long], length, options.truncate), strict=True):
        rows[row] = cut.ids
    for number, row in enumerate(rows):
        if len(row) <= least:
            raise InputError(f"{texts.describe_row(number)} has no token that the tokenizer keeps")
        # The model finds its padding and a pair's second text by these tokens.
        marks = [vocabulary.padding] + [vocabulary.separator] * (row.count(vocabulary.separator) > raw.ndim)
        if held := [vocabulary.tokens[mark] for mark in marks if mark is not None and mark in row]:
            raise InputError(
                f"{texts.describe_row(number)} holds {held[0]!r}, which is a special token; remove it, and "
                "give a sentence pair as two columns, with --text_column=A,B"
            )
    x = padded(rows, vocabulary.padding, np.int32, length, options, "tokens", texts.describe_row)
    return x, f"{len(long):,} cut at the {options.truncate}" if long else None


def _whole_rows(
    texts: Texts, rows: list[list[int]], vocabulary: Vocabulary, options: DataOptions, wanted: InputSpec
) -> tuple[np.ndarray, str | None]:
    """Pads rows of words or characters."""
    if not all(rows):
        raise InputError(f"{texts.describe_row(rows.index([]))} has no token that is in the vocabulary")
    length = wanted.length(options.length)
    # Most such models answer in as many steps as they read.
    if wanted.meaning.has_end and (labels := written(texts.y)) and not length:
        answers = tokenise(labels, vocabulary, "labels", strict=False).rows
        length = max(max(map(len, rows)), max(map(len, answers)) + (vocabulary.end is not None))
    x = padded(rows, vocabulary.padding, np.int32, length, options, vocabulary.unit, texts.describe_row)
    cut = sum(len(row) > x.shape[1] for row in rows)
    return x, f"{cut:,} cut at the {options.truncate}" if cut else None


def encoded(texts: Texts, options: DataOptions, wanted: InputSpec) -> Dataset:
    """Turns texts into rows of tokens. Labels stay as they are written, but for those of `next_token`."""
    if wanted.tokens == 0 and wanted.categories is not None:
        return spell_out(texts, wanted)
    if wanted.tokens == 0:
        raise InputError(f"{texts.source or 'the data'} is text, but the model has no embedding of tokens")
    for column in (texts.inputs, texts.seconds or ()):
        if "" in column:
            raise InputError(f"{texts.describe_row(column.index(''))} has no text")
    labels, task, used = written(texts.y), wanted.task, options.only(*SETTINGS).given()
    task = task or (SEQUENCE if labels and not wanted.has_model and is_prose(labels) else None)
    if is_new := not (wanted.vocabulary or wanted.domain):
        if wanted.has_model:
            raise InputError(
                f"{texts.source or 'the data'} is text, but the model has no vocabulary; "
                "give the one that it was trained with as --domain=FILE"
            )
        shared = labels if labels and find_task(task).has_end and not options.label_vocabulary else []
        own = build_vocabulary([*texts.inputs, *shared], options.tokens, options, task)
        used |= options.only("vocabulary_size").given()
    vocabulary = known_vocabulary(options, wanted, own if is_new else None)
    assert vocabulary is not None
    wanted, raw, remark = wanted._replace(task=task), None, None
    y, lines = texts.y, None if texts.lines is None else np.asarray(texts.lines)
    if isinstance(vocabulary, SubwordVocabulary):
        pairs: Any = texts.seconds and list(zip(texts.inputs, texts.seconds, strict=True))
        raw = np.array(pairs or texts.inputs, object)
        x, lost = _subword_rows(texts, raw, vocabulary, options, wanted)
    elif texts.seconds:
        raise InputError("only a real tokenizer joins sentence pairs; give the model's as --tokenizer")
    else:
        rows, remark = tokenise(texts.inputs, vocabulary, "texts", strict=not is_new)
        if wanted.meaning.predicts_next:
            x, y, lost = _windows(rows, vocabulary, wanted.length(options.window, "window") or WINDOW)
            used = {name: used[name] for name in used.keys() - {"length", "truncate", "padding_side"}}
            lines, used = None, used | options.only("window").given()
        else:
            x, lost = _whole_rows(texts, rows, vocabulary, options, wanted)
    x.flags.writeable = False
    texts = texts._replace(options=dataclasses.replace(texts.options, **used), wanted=wanted)
    return Dataset(
        x,
        y,
        source=texts.source,
        options=texts.options,
        classes=texts.classes,
        classes_sorted=bool(texts.classes and labels),
        lines=lines,
        vocabulary=vocabulary,
        texts=texts,
        raw_texts=raw,
        remarks=tuple(filter(None, (remark, lost))),
    )
