"""Writes findings in forms that people can take in: pictures, marked text and sound files."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

import numpy as np

from jaxcov.core.domain import AUDIO, TEXT
from jaxcov.core.terminal import Terminal
from jaxcov.data.readers.sound import write_wav
from jaxcov.planning.inputs import Inputs
from jaxcov.planning.plan import Plan
from jaxcov.planning.quality import spelt
from jaxcov.reporting.listing import LISTING, Listed, diff_texts, mark_changes, mark_diff, write_listing
from jaxcov.reporting.sheet import MOST_FINDINGS, write_sheet
from jaxcov.search.array_oracles import DifferentArrays
from jaxcov.search.confirmation import NOT_FINITE
from jaxcov.store.folder import ROWS, SHEET, Part
from jaxcov.tasks.arrays import ArrayTask, ExpectedAnswer, JudgedAnswer

_MOST_TEXTS, _PRINTED_TEXTS, _PRINTED_LETTERS = 200, 3, 400


def overview(plan: Plan) -> tuple[str, int]:
    """Returns the name of the file that shows a run's findings, and from how many seeds it shows them."""
    if plan.data.form:
        return ROWS, MOST_FINDINGS
    return (LISTING, _MOST_TEXTS) if plan.search.domain.kind == TEXT else (SHEET, MOST_FINDINGS)


def read_answers(inputs: Inputs, findings: Part, index: int) -> list[JudgedAnswer]:
    """Returns each model's answer to a finding of an `ArrayTask`."""
    expected = ExpectedAnswer(findings["expected"][index], findings["baseline"][index], inputs.calibration)
    row = int(findings["seed_row"][index]) - inputs.data.first_row
    if findings["kind"][index] == DifferentArrays.kind:  # so the others were held to the first model's answer
        first = findings["got"][index][:1]
        held = cast(ArrayTask, inputs.meaning).hold_to(first, expected._replace(baseline=np.zeros(1)), False)
        expected = expected._replace(answer=np.asarray(held.answer)[0], baseline=np.asarray(held.baseline)[0])
    return [JudgedAnswer(got, expected, inputs.data, row) for got in findings["got"][index]]


def name_after_first(expected: str) -> str:
    """Rewords an answer that a task has named after the seed, for a comparison of models."""
    return re.sub("^the seed's", "the first model's", expected)


def describe_answers(inputs: Inputs, findings: Part, index: int) -> list[str]:
    """Returns a finding's expected answer followed by each model's, as text."""
    expected, got = findings["expected"][index], findings["got"][index]
    if isinstance(own := inputs.meaning, ArrayTask):
        pairs = [own.describe_finding(judged) for judged in read_answers(inputs, findings, index)]
        if findings["kind"][index] == DifferentArrays.kind:
            return [name_after_first(pairs[1][0]), "the reference", *(said for _, said in pairs[1:])]
        return [pairs[0][0], *(said for _, said in pairs)]
    if inputs.meaning.predicts_next:
        return [f"perplexity {value:.4g}" for value in (findings["baseline"][index], *got)]
    if inputs.subjects[0].decoder:
        return [spelt(inputs, tokens) for tokens in (expected, *got)]
    task = inputs.subjects[0].meaning
    return [task.describe(answer, inputs.data.classes or ()) for answer in (expected, *got)]


def _list_findings(plan: Plan, parts: Iterable[Part], sounds: Path | None = None) -> Iterator[Listed]:
    """Yields the entries of a listing. For sound it also writes each finding and seed into `sounds`."""
    domain, rate, count = plan.search.domain, plan.data.sample_rate or 0, 0
    for part in parts:
        seeds = plan.data.take(part["seed_row"] - plan.data.first_row)
        for index, (row, seed, x) in enumerate(zip(part["seed_row"].tolist(), seeds, part["x"], strict=True)):
            if sounds and domain.kind == AUDIO:
                names, count = (f"seed_{row}.wav", f"finding_{count}.wav"), count + 1
                for name, samples in zip(names, (seed, x), strict=True):
                    if not (sounds / name).exists():
                        write_wav(sounds / name, samples, rate)
                text = " becomes ".join(names)
            elif "text" in part:
                text = mark_diff(diff_texts(part["seed_text"][index], part["text"][index]))
            else:
                text = mark_changes(seed, x, plan.models[0].vocabulary, domain.padding)
            expected, *got = describe_answers(plan, part, index)
            note = str(part["detail"][index]) if "slips" in part and "text" not in part else ""
            note = "an output is not finite" if part["kind"][index] == NOT_FINITE else note
            yield Listed(row, text, expected, dict(zip(plan.names, got, strict=True)), note)


def show_findings(folder: Path, plan: Plan, findings: Part) -> None:
    if plan.search.domain.kind == TEXT:
        write_listing(folder / LISTING, _list_findings(plan, [findings]))
    else:
        write_sheet(folder / SHEET, plan, findings, lambda index: describe_answers(plan, findings, index))


def print_texts(terminal: Terminal, plan: Plan, parts: Iterable[Part]) -> None:
    """Prints the first short findings, if they have raw texts."""
    listed = _list_findings(plan, itertools.takewhile(lambda part: "text" in part, parts))
    short = (row for row in itertools.islice(listed, _MOST_TEXTS) if len(row.text) <= _PRINTED_LETTERS)
    for row in itertools.islice(short, _PRINTED_TEXTS):
        terminal.table(
            ["", ""], [(f"row {row.seed_row}", row.text), ("expected", row.expected), *row.got.items()], 2
        )
        terminal.say()


def export_findings(folder: Path, plan: Plan, parts: Iterable[Part]) -> None:
    write_listing(folder / LISTING, _list_findings(plan, parts, folder))
