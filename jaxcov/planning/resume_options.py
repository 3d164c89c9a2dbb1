"""The settings of checkpoints, which every job that can be resumed takes."""

from dataclasses import dataclass

from jaxcov.core.options import NOT_NEGATIVE, SWITCH, Options, option


@dataclass(frozen=True)
class ResumeOptions(Options):
    """They change no result, so a run does not record them."""

    resume: bool = option(
        SWITCH, False, "Carry on the run in --out from its last checkpoint, or start it if it is new."
    )
    checkpoint_seconds: float = option(NOT_NEGATIVE, 30.0, "The least time between two checkpoints.")
