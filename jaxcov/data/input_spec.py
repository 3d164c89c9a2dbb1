"""What the readers know of the model that the data is for."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jaxcov.core.errors import InputError
from jaxcov.core.task import TaskTraits, find_task
from jaxcov.data.settings import DataOptions, Hint
from jaxcov.data.tokens.vocabulary import Vocabulary


class InputSpec(NamedTuple):
    shape: Hint = None
    task: str | None = None
    vocabulary: Vocabulary | None = None
    output_vocabulary: Vocabulary | None = None
    sample_rate: int | None = None
    domain: Path | None = None  # lists tokens, if the data is text or sound
    has_model: bool = False  # then a vocabulary that is built from the data would be the wrong one
    tokens: int | None = None  # how many its embedding has: 0 without one, None if that is not known
    outputs: int | None = None  # likewise the tokens that it scores at each step
    padding: float | None = None  # that its mask looks for
    stepwise: bool = False  # it may take sequences, so that rows may differ in length
    classes: tuple[str, ...] | None = None  # the names of its classes, by class number
    class_count: int | None = None  # 0 for a regression, and 1 for one output that may or may not be a logit
    features: tuple[str, ...] | None = None  # the names of its input's columns
    seeks_labels: bool = True  # false if the labels come from elsewhere, or the job can do without them
    inputs: tuple[str, ...] = ()  # the names of its inputs, if it names them
    varied: tuple[str, ...] = ()  # those among several that `x` is to hold; by default the first
    output_shape: tuple[int, ...] | None = None
    # None unless it takes strings and missing values as they are. Then it is as `BlackBox.categories`.
    categories: Mapping[str, tuple[str, ...] | None] | None = None

    @property
    def meaning(self) -> TaskTraits:
        """The task, of which nothing holds if it is not known yet."""
        return find_task(self.task)

    def length(self, asked: int | None, flag: str = "length") -> int | None:
        """Returns the length of a text or a sound, if the model or the user fixes it."""
        sizes = [size for size in self.shape or () if size != 1]
        fixed = sizes[0] if len(sizes) == 1 else None
        if asked and fixed and asked != fixed:
            raise InputError(f"--{flag}={asked} does not suit the model, whose inputs have length {fixed}")
        return asked or fixed

    def rate(self, options: DataOptions) -> int | None:
        if self.sample_rate and options.sample_rate not in (None, self.sample_rate):
            raise InputError(
                f"--sample_rate={options.sample_rate} is not the model's rate, {self.sample_rate} Hz"
            )
        return self.sample_rate or options.sample_rate
