"""jaxcov detect"""

from typing import Any

from jaxcov.cli.common import Flags
from jaxcov.cli.main import DONE
from jaxcov.core.errors import InputError
from jaxcov.core.files import as_path, check_new, write_table
from jaxcov.core.terminal import Terminal, format_count
from jaxcov.jobs.detection.detector import load_detector
from jaxcov.jobs.detection.job import GROUPS, detect
from jaxcov.jobs.tracing import load_traced_inputs
from jaxcov.planning import inputs
from jaxcov.store.folder import find_free_name


def define(flags: Flags) -> None:
    flags.inputs()
    flags.text("profile", "The model's training data. By default the train split of --data.")
    flags.text("adversarial", "A run's folder, or data, in place of an --attack.")
    flags.text("detector", "A saved detector. With it, --data is scored and nothing is fitted.")
    flags.text("out", "A new folder for the detector, or with --detector a new .csv file for the scores.")
    flags.options(*GROUPS)


def _score(flags: Flags) -> None:
    settings, terminal, detector = flags.settings(), Terminal(), load_detector(flags["detector"])
    input_settings = {name for group in inputs.GROUPS for name in group.names()}
    fitting = sorted(settings.keys() - input_settings)
    if flags["adversarial"]:
        fitting.append("adversarial")
    if fitting:
        raise InputError(f"--{fitting[0]} is for fitting a detector, so it does not go with --detector")
    if flags["out"]:
        check_new(as_path(flags["out"]))
    loaded = load_traced_inputs(flags.model(), flags.required("data"), detector.abstraction, settings)
    answers, similarity, chance = detector.judge(loaded)
    names = [str(dict(enumerate(detector.classes)).get(answer, answer)) for answer in answers.tolist()]
    header = ["row", "answer", "similarity", "probability"]
    rows: Any = [
        (loaded.data.first_row + row, names[row], f"{similarity[row]:.4f}", f"{chance[row]:.4f}")
        for row in range(len(names))
    ]
    terminal.say(
        f"Likely adversarial: {(chance > 0.5).sum():,} of {format_count(len(rows), 'input')}. "
        "The most suspect:"
    )
    terminal.table(header, [rows[row] for row in (-chance).argsort(kind="stable")[:10]], 0)
    if flags["out"]:
        write_table(as_path(flags["out"]), header, rows)
        terminal.say(f"Saved in {flags['out']}")


def run(flags: Flags) -> int:
    if flags["detector"]:
        _score(flags)
    else:
        model, data, out = flags.model(), flags.required("data"), flags["out"] or find_free_name("detect")
        detect(model, data, adversarial=flags["adversarial"], out=out, verbose=True, **flags.settings())
    return DONE
