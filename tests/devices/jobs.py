"""Runs a job of each kind through the command line: python -m tests.devices.jobs FOLDER OUT [FLAGS]

It needs a process of its own, since JAX counts its devices once.
"""

import sys

from jaxcov.cli.main import main
from tests.runs.crashing import SEARCHES


def commands(folder):
    inputs = [f"--model={folder}/model.safetensors", f"--data={folder}/x.npy", "--rows=0:700"]
    profile = f"--profile={folder}/x.npy", "--profile_rows=700:1200"

    def criteria(*names):
        return [f"--criterion={name}" for name in names]

    def search(engine, **more):
        return ["generate", *inputs, *(f"--{k}={v}" for k, v in (SEARCHES[engine] | more).items())]

    steps = [f"--model={folder}/lstm.safetensors", f"--data={folder}/x.npy", *profile]
    return {
        "merged": ["coverage", *steps, *criteria("nc:t=0.9", "kmnc:k=500", "nbc", "bscov:k=2,m=30")],
        "ordered": ["coverage", *inputs, *criteria("tknp:k=2", "nlc")],
        "gradient": search("gradient", evaluations=1500, round_size=200),
        "fuzz": search("fuzz", evaluations=1500),
        "mutants": ["mutate", *inputs, "--operators=gf,afrm", "--mutants=20"],
    }


if __name__ == "__main__":
    folder, out, *first = sys.argv[1:]
    for name, argv in commands(folder).items():
        assert main([*argv, f"--out={out}/{name}", *first]) == 0
        first = []  # a process joins the others once
