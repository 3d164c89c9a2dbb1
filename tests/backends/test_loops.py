import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxcov.backends import loops
from jaxcov.backends.execution import Execution, ExecutionOptions
from jaxcov.backends.loops import DeviceLoop, HostLoop
from jaxcov.backends.streaming import Pass, Stream
from tests.backends.toy_engine import Collatz, drive

ENGINE = Collatz(200, slots=5, shards=3)


def count_steps(number):
    return 0 if number == 1 else 1 + count_steps(3 * number + 1 if number % 2 else number // 2)


@pytest.fixture(scope="module")
def ended():
    with HostLoop(ENGINE, ENGINE.init()) as loop:
        return drive(loop)


def test_every_number_ends_once_with_its_steps(ended):
    assert sorted(ended) == [[number, count_steps(number)] for number in range(1, 201)]


def test_the_device_loop_ends_them_in_the_same_order_without_a_hidden_transfer(ended):
    with DeviceLoop(ENGINE, ENGINE.init()) as loop, jax.transfer_guard("disallow"):
        assert drive(loop) == ended


def test_the_pure_step_reaches_the_state_of_the_loops():
    state, step = ENGINE.init(), jax.jit(Collatz.step)
    while ENGINE.can_continue(state.shared):
        state = step(ENGINE, state)
    for kind in (HostLoop, DeviceLoop):
        with kind(ENGINE, ENGINE.init()) as loop:
            while not loop.run():
                pass
            np.testing.assert_equal(jax.tree.leaves(loop.snapshot()), jax.device_get(jax.tree.leaves(state)))


def test_a_loop_carries_on_from_a_snapshot_wherever_the_clock_paused_it(ended, monkeypatch):
    monkeypatch.setattr(loops, "_HOST_CALL_SECONDS", 1e-4)
    turns = set()

    def restart(loop):
        with loop:
            state = loop.snapshot()
        turns.add(int(state.turn))
        loop.restore(state)
        return loop

    monkeypatch.setattr(loops, "wait", lambda futures, _, wait=loops.wait: wait(futures))
    assert drive(HostLoop(ENGINE, ENGINE.init()), restart) == ended
    assert turns == {0, 1, 2}


def test_four_devices_give_what_one_gives(ended):
    program = (
        "from tests.backends.toy_engine import *; from jaxcov.backends.loops import DeviceLoop;"
        "engine = Collatz(200, slots=5, shards=3); print(drive(DeviceLoop(engine, engine.init())))"
    )
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, check=True)
    assert json.loads(done.stdout) == ended


@pytest.mark.parametrize(
    ("given", "under_way", "sizes"),
    [
        ({"shards": 4}, None, (96, 4)),
        ({"shards": 4}, 80, (20, 4)),
        ({}, 1, (1, 1)),
        ({"batch_size": 32}, 70, (32, 2)),
        ({"batch_size": 32, "shards": 8}, 70, (32, 8)),
    ],
)
def test_sizes_that_are_not_given_keep_to_the_limit(given, under_way, sizes):
    assert ExecutionOptions(**given).resolve(96, under_way)[1:3] == sizes


class RunningSum(Pass):
    def observe(self, batch):
        return batch["x"].sum(axis=1)

    def absorb(self, carry, observed, valid):
        sums = carry + (observed * valid).cumsum()
        return sums[-1], sums


@pytest.mark.parametrize("loop", ["host", "device"])
@pytest.mark.parametrize("rows", [0, 1, 24, 1001])
def test_a_stream_takes_every_row_once_and_in_order(loop, rows):
    x = np.random.default_rng(0).integers(100, size=(rows, 3), dtype=np.int32)
    stream = Stream(RunningSum(), {"x": x}, Execution(loop, 6, 3), 20, np.int32(5))
    next(stream.run(lambda rows: {"x": np.ones((100, 3), np.int32)[rows]}, 100))  # and left there
    stream.carry = np.int32(5)
    sums = stream.collect(lambda rows: {"x": x[rows]}, rows)
    np.testing.assert_equal(sums, 5 + x.sum(axis=1).cumsum())
    assert stream.window == 36 and stream.carry == 5 + x.sum()
