"""Tagged texts as CoNLL's shared tasks wrote them: a word on each line, and a blank line after a sentence."""

import itertools
from pathlib import Path

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.files import reading
from jaxcov.core.task_names import TOKEN_CLASSES
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.readers.text import read_text, stream_lines
from jaxcov.data.settings import NO_COLUMN, DataOptions
from jaxcov.data.tables.columns import find_column
from jaxcov.data.tables.formats import is_table
from jaxcov.data.tokens.corpus import Texts

_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_PLAIN = (".txt", ".tsv", ".dat")
_HEAD_LINES, _MOST_COLUMNS = 500, 10
_UNIVERSAL = 10  # the columns of CoNLL-U, whose second is the word and whose fourth its part of speech


def _split(line: str) -> list[str]:
    """Returns a line's cells, or none for a blank line or the mark that starts a document."""
    cells = [cell.strip() for cell in line.strip().split("\t")] if "\t" in line.strip() else line.split()
    return [] if cells[:1] == ["-DOCSTART-"] else cells


def _is_comment(line: str) -> bool:
    """Tells a comment, such as "# id = 7", from the line of the word #."""
    return (
        line.startswith("# ") and "\t" not in line and ("=" in line or "newdoc" in line or "newpar" in line)
    )


def is_conll(path: Path, wanted: InputSpec) -> bool:
    """Knows such a file by its suffix or, for a model that tags words, by its lines."""
    if (suffix := path.suffix.lower()) in _SUFFIXES:
        return True
    if (
        not wanted.meaning.by_word
        or suffix in (".npz", ".npy")
        or (is_table(path.name) and suffix not in _PLAIN)
    ):
        return False
    with reading(path, "tagged texts"):
        head = [
            _split(line)
            for line in itertools.islice(stream_lines(path), _HEAD_LINES)
            if not _is_comment(line)
        ]
    rows = [cells for cells in head if cells]
    has_breaks = any(not above and below for above, below in itertools.pairwise(head[1:]))
    are_words = len(rows) > 1 and not any(" " in cells[0] for cells in rows)
    # Tags recur, and the last words of sentences seldom do.
    has_tags = (
        are_words and len({cells[-1] for cells in rows}) < len(rows) and 1 < len(rows[0]) <= _MOST_COLUMNS
    )
    is_even = sum(len(cells) == len(rows[0]) for cells in rows) > 0.9 * len(rows)
    return has_breaks and has_tags and is_even


def read_conll(path: Path, options: DataOptions, wanted: InputSpec) -> Texts:
    """Returns each sentence with spaces between its words, and likewise its tags."""
    if wanted.has_model and not (wanted.meaning.by_word or options.ignore_labels):
        raise InputError(f"{path} has a tag for each word; give --task={TOKEN_CLASSES}, or --ignore_labels")
    with reading(path, "tagged texts"):
        lines = enumerate(read_text(path).split("\n"), 1)
        rows = [(number, _split(line)) for number, line in lines if not _is_comment(line)]
        if not (first := next((cells for _, cells in rows if cells), None)):
            raise InputError("it has no words")
        for number, cells in rows:
            if len(cells) not in (0, len(first)):
                raise InputError(f"line {number} has {len(cells)} columns, but the first has {len(first)}")
        is_universal, names = len(first) == _UNIVERSAL and first[0][:1].isdigit(), [""] * len(first)
        if is_universal:  # a line such as 1-2 or 8.1 repeats or adds to the words
            rows = [(number, cells) for number, cells in rows if not cells or cells[0].isdigit()]
        word = find_column("text_column", options.text_column or ("1" if is_universal else "0"), names)
        asked = options.label_column or ("3" if is_universal else "-1" if len(first) > 1 else NO_COLUMN)
        tag = None if asked.lower() == NO_COLUMN else find_column("label_column", asked, names)
        if tag == word:
            raise InputError("--text_column and --label_column name the same column")
        if blank := [
            n for n, cells in rows if cells and not (cells[word] and cells[word if tag is None else tag])
        ]:
            raise InputError(f"line {blank[0]} lacks its word or its tag")
        sentences = [
            list(own) for is_text, own in itertools.groupby(rows, lambda row: bool(row[1])) if is_text
        ]
        if not sentences:
            raise InputError("it has no words")
    texts = [" ".join("".join(cells[word].split()) for _, cells in own) for own in sentences]
    y = (
        None
        if tag is None
        else np.array([" ".join(cells[tag] for _, cells in own) for own in sentences], object)
    )
    return Texts(texts, y, options.only("text_column", "label_column"), [own[0][0] for own in sentences])
