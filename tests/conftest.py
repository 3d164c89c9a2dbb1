import gc
import json
import os
import signal

os.environ["KERAS_BACKEND"] = "jax"
os.environ["OMP_NUM_THREADS"] = "1"  # the workers fill the cores already, and idle threads spin

import jax
import numpy as np
import pytest

import jaxcov
from experiments.assets import ASSETS
from jaxcov.backends.compiling import kernel, make_room
from jaxcov.cli.main import main

# Tiny models take far longer to optimise than to run. XLA's older emitters, which JAX 0.11 no longer has,
# compile in half the time.
_EMITTERS = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}
os.environ["XLA_FLAGS"] = " ".join(
    ["--xla_cpu_parallel_codegen_split_count=1", *(f"--{name}=false" for name in _EMITTERS)]
)


@pytest.fixture(scope="session", autouse=True)
def _quick_compiling(tmp_path_factory, worker_id):
    """The workers and the processes that they start share one cache, which is not the user's."""
    base = tmp_path_factory.getbasetemp()
    settings = {
        "jax_compilation_cache_dir": str((base if worker_id == "master" else base.parent) / "kernels"),
        "jax_persistent_cache_min_compile_time_secs": 0.03,  # storing a smaller one costs as much
        "jax_disable_most_optimizations": True,
    }
    for name, value in settings.items():
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)


@pytest.fixture(scope="session", autouse=True)
def _rare_garbage_collection():
    """Tracing makes many small objects, and each full collection would walk all the imported frameworks."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A shell's background job ignores Ctrl-C, which some tests press."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module")
def optimised():
    """Compiles jaxcov's kernels as users get them, for a module that is about them or runs large models."""
    jit = jax.jit

    def jit_with_emitters(function, **settings):
        if "compiler_options" in settings:
            settings["compiler_options"] = settings["compiler_options"] | _EMITTERS
        return jit(function, **settings)

    def switch(optimise):
        jax.config.update("jax_disable_most_optimizations", not optimise)
        kernel.cache_clear()
        jax.clear_caches()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "jit", jit_with_emitters)
        switch(optimise=True)
        yield
    switch(optimise=False)


@pytest.fixture(scope="module", autouse=True)
def _room_for_kernels():
    make_room()


@pytest.fixture(scope="session")
def assets():
    if not ASSETS.is_dir():
        pytest.skip(f"no public data or models at {ASSETS}; set JAXCOV_ASSETS")
    return ASSETS


@pytest.fixture(scope="session")
def reference(assets):
    return lambda name: json.loads((assets / "reference" / f"{name}.json").read_text())


@pytest.fixture(scope="session")
def mnist(assets):
    with np.load(assets / "data/mnist.npz") as file:
        return file["x_test"], file["y_test"]


@pytest.fixture(scope="session")
def digit_models(tmp_path_factory):
    """Files of two small networks trained on the digits."""
    folder = tmp_path_factory.mktemp("models")
    for name in ("lenet1", "lenet4"):
        jaxcov.train(name, "digits", epochs=12, learning_rate=5e-3, out=folder / f"{name}.safetensors")
    return [folder / "lenet1.safetensors", folder / "lenet4.safetensors"]


@pytest.fixture(scope="session")
def digits():
    return jaxcov.load_data("digits")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its exit status, output and errors."""

    def run(*argv):
        status = main([str(argument) for argument in argv])
        return status, *capsys.readouterr()

    return run
