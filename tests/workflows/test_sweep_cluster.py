import os
import signal
import socket
from collections import Counter

import dask
import distributed
import jax
import numpy as np
import psutil
import pytest

import jaxcov
from jaxcov.backends.kernel_cache import get_cache_settings
from jaxcov.jobs.sweep.cluster import _divide_machine, local_cluster
from tests.toys import threshold_model


def faults(log):
    """Defined in here, so that it travels to the workers by value."""

    class Faults(distributed.WorkerPlugin):
        def setup(self, worker):
            from jaxcov.jobs.recorder import Recorder

            usual = Recorder.add

            def add(recorder, *arguments):
                seed, rounds = recorder.plan.options.seed, len(recorder.timeline)
                if (seed, rounds) in ((0, 2), (1, 0), (2, 0)):
                    with log.open("a") as file:
                        file.write(f"{seed}\n")
                    first = log.read_text().split().count(str(seed)) == 1
                    if seed == 0 and first:
                        os.kill(os.getpid(), signal.SIGKILL)
                    if seed == 1 and first:
                        raise RuntimeError("a passing fault")
                    if seed == 2:
                        raise jaxcov.InputError("bad input")
                return usual(recorder, *arguments)

            Recorder.add = add

    return Faults()


def listening():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {
        c.laddr for process in family for c in process.net_connections() if c.status == psutil.CONN_LISTEN
    }


@pytest.fixture
def cache_outside_the_environment():
    """As a command sets it, so that a worker cannot inherit it."""
    name = "jax_persistent_cache_min_compile_time_secs"
    before = getattr(jax.config, name)
    jax.config.update(name, 0.125)
    yield
    jax.config.update(name, before)


@pytest.mark.integration
@pytest.mark.usefixtures("cache_outside_the_environment")
def test_a_worker_is_killed_midway_and_nothing_is_lost(tmp_path):
    models = [threshold_model([1, 1, 1, 1], level) for level in (1.9, 2.3)]
    x = np.random.default_rng(0).uniform(size=(24, 4)).astype(np.float32)
    settings = {"step": 0.05, "steps": 4, "lambda1": 1, "round_size": 4}
    truth = {seed: jaxcov.generate("deepxplore", models, x, seed=seed, **settings) for seed in (0, 1, 3)}
    before, environment = listening(), dict(os.environ)
    with local_cluster(2, 2) as cluster, distributed.Client(cluster) as client:
        client.register_plugin(faults(tmp_path / "log"))
        workers = client.scheduler_info()["workers"]
        assert list(client.run(get_cache_settings).values()) == [get_cache_settings()] * 2
        addresses = {cluster.scheduler_address, *workers, *(each["nanny"] for each in workers.values())}
        assert {f"tcp://{ip}:{port}" for ip, port in listening() - before} == addresses
        assert len(addresses) == 5 and all(each.startswith("tcp://127.0.0.1:") for each in addresses)
        base = {"model": models, "data": x, "checkpoint_seconds": 0, **settings}
        result = jaxcov.sweep(base, repeats=4, out=tmp_path / "s", cluster=cluster.scheduler_address)
        assert set(workers) - set(client.nthreads())
    outcomes = result.at().outcomes
    assert [outcome.error for outcome in outcomes] == [None, None, "bad input", None]
    assert Counter((tmp_path / "log").read_text().split()) == {"0": 2, "1": 2, "2": 1}
    for seed, run in truth.items():
        assert run.summary["findings"]
        np.testing.assert_array_equal(outcomes[seed].run.findings["x"], run.findings["x"])
        assert outcomes[seed].values["evaluations"] == run.summary["evaluations"]
    assert dict(os.environ) == environment


@pytest.mark.integration
def test_a_scheduler_out_of_reach_is_bad_input(cli, tmp_path):
    jaxcov.save_model(threshold_model([1, 1], 1), model := tmp_path / "m.safetensors")
    np.save(data := tmp_path / "x.npy", np.eye(2, dtype=np.float32))
    (tmp_path / "base").write_text(f"--model={model}\n--data={data}\n")
    with socket.socket() as deaf, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        deaf.bind(("127.0.0.1", 0))
        flags = f"--cluster=127.0.0.1:{deaf.getsockname()[1]}", f"--out={tmp_path / 's'}"
        status, out, errors = cli("sweep", "--command=coverage", f"--base={tmp_path / 'base'}", *flags)
    assert status == 2 and "cannot reach a Dask scheduler" in errors and "Saved" not in out


def test_each_local_worker_sees_one_of_the_visible_gpus(monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    monkeypatch.setattr("jax.local_device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    assert [env["CUDA_VISIBLE_DEVICES"] for env, _ in _divide_machine(None)] == ["5", "3"]
    with pytest.raises(jaxcov.InputError, match="there are 2"):
        _divide_machine(3)
