import os
import signal
import subprocess
import sys

import distributed
import numpy as np
import pytest

import jaxcov
from jaxcov.jobs.sweep.cluster import local_cluster
from tests.toys import echo_model

pytestmark = pytest.mark.skipif(
    os.environ.get("JAXCOV_SLOW") != "1", reason="starts many workers; set JAXCOV_SLOW=1"
)


def test_a_run_that_kills_every_worker_takes_no_other_with_it(tmp_path):
    class Fatal(distributed.WorkerPlugin):
        def setup(self, worker):
            from jaxcov.jobs.coverage_job import CoverageJob

            def start(survey, usual=CoverageJob.start):
                if "nc_raw:t=0.5" in survey.criteria:
                    os.kill(os.getpid(), signal.SIGKILL)
                return usual(survey)

            CoverageJob.start = start

    base = {"model": echo_model(4), "data": np.float32([[0.1, 0.3, 0.6, 0.9]]), "layers": "d0"}
    grid = {"criterion": ["nc_raw:t=0.2", "nc_raw:t=0.5", "nc_raw:t=0.8"]}
    with local_cluster(1, 0) as cluster, distributed.Client(cluster) as client:
        client.register_plugin(Fatal())
        first, fatal, last = jaxcov.sweep(base, grid, command="coverage", out=tmp_path, cluster=client).points
    assert (first.estimates["coverage"].mean, last.estimates["coverage"].mean) == (0.75, 0.25)
    assert "worker died" in fatal.errors[0]


def test_ctrl_c_stops_a_local_cluster_and_a_rerun_carries_on(digit_models, tmp_path, cli):
    models = "".join(f"--model={file}\n" for file in digit_models)
    (tmp_path / "base").write_text(models + "--data=digits\n--rows=0:60\n--step=0.001\n--steps=1000\n")
    flags = [
        "sweep",
        f"--base={tmp_path / 'base'}",
        "--repeats=6",
        "--cluster=local",
        f"--out={tmp_path / 's'}",
    ]
    command = [sys.executable, "-m", "jaxcov", *flags, "--workers=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        next(line for line in process.stdout if line.startswith("1/6"))
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        process.communicate()
    assert process.returncode == 130 and "unfinished" in (tmp_path / "s/runs.csv").read_text()
    status, out, _ = cli(*flags)
    assert (
        status == 0
        and "finished earlier" in out
        and "unfinished" not in (tmp_path / "s/runs.csv").read_text()
    )
