"""DeepMutation++'s operators on recurrent weights, states and gates (Hu et al., ASE 2019)."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxcov.core.terminal import format_count
from jaxcov.graph.graph import Graph
from jaxcov.graph.ops import Recurrent, ThroughPadding
from jaxcov.graph.ops.faulty import ROUNDING, SCALE, STATE, WHEN, Faulty, FaultyThroughPadding
from jaxcov.graph.ops.recurrent import BLOCKS
from jaxcov.mutation.operators.change import Change, Maker, MutationTarget, Random
from jaxcov.mutation.operators.weights import Edit, Values

_FAULTY: dict[type, type[Faulty]] = {Recurrent: Faulty, ThroughPadding: FaultyThroughPadding}
_VERBS = {"clear": "clears", "reset": "resets", "fuzz": "fuzzes", "round": "rounds", "sign": "quantises"}
_NO_LAYER = "no recurrent layer"
_PLACES, _SOURCES = 10, 4  # along an input of any length: for a fault, and for the state that is put back


def _layers(target: MutationTarget) -> dict[str, tuple[Recurrent, int]]:
    """Returns each direction of each recurrent layer that may change, with its number of steps."""
    return {
        node.owner: (node.op, target.graph.shapes[node.inputs[0]][0])
        for node in target.graph.recurrent.values()
        if isinstance(node.op, Recurrent) and type(node.op) in _FAULTY and target.open_to_change(node.owner)
    }


def _gates(op: Recurrent) -> str:
    return "" if op.cell == "simple" else BLOCKS[op.cell]


def on_weights(how: str, target: MutationTarget) -> Maker:
    """Turns drawn weights w of one gate, or of all gates, into w·(1 + ε), w rounded, or sign(w)."""
    layers, options = _layers(target), target.options
    sites = [(layer, gate) for layer, (op, _) in layers.items() for gate in [None, *_gates(op)]]
    turn = target.in_turn(sites, _NO_LAYER)

    def make(key: int, rng: Random) -> Change:
        def new(w: Values) -> Values:
            if how == "fuzz":
                return w * (1 + rng.normal(0, options.relative_sigma, len(w)))
            return w.round(options.decimals) if how == "round" else np.sign(w)

        (layer, gate), edit = turn(key), Edit(target)
        parts, blocks = [edit(layer), edit(layer, "recurrent_kernel")], BLOCKS[layers[layer][0].cell]
        if gate:
            parts = [np.split(part, len(blocks), axis=1)[blocks.index(gate)] for part in parts]
        count = edit.replace_some(parts, rng, new)
        where = f"gate {gate} of {layer}" if gate else layer
        return edit.finish(f"{_VERBS[how]} {format_count(count, 'weight')} of {where}")

    return make


def _with_fault(graph: Graph, layer: str) -> Graph:
    own = (node for node in graph.nodes if node.owner == layer)
    return graph.with_ops({node.name: _FAULTY[type(node.op)](**dataclasses.asdict(node.op)) for node in own})


def _earliest_step(part: str, how: str) -> int:
    """Returns the first step that a fault can affect.

    At step 0 the state is blank, and so is what gates f and r act on.
    """
    return 2 if how == "reset" else int(part in (STATE, "f", "r"))


def _draw_moment(
    op: Recurrent, steps: int, earliest: int, resets: bool, rng: Random
) -> tuple[list[float], str]:
    """Draws a fault's `WHEN`, and describes it. With a mask, every input has a length of its own."""
    places = _PLACES if op.masked else steps - earliest
    at = rng.randint(places)
    sources = _SOURCES if op.masked else earliest + at - 1
    before = rng.randint(sources) if resets else -1
    place, source = (at + 0.5) / places, (before + 0.5) / sources if resets else -1
    if op.masked:
        step, earlier = f"the step {place:.0%} of the way", f"{source:.1%} of the way to it"
    else:
        step, earlier = f"step {earliest + at}", f"step {1 + before}"
    return [earliest, place, source], f"{step} to that at {earlier}" if resets else step


def on_steps(gates: bool, how: str, target: MutationTarget, *, always: bool = False) -> Maker:
    """Clears, fuzzes or rounds the state or one gate at one step, or `always`; or puts an earlier state back.

    A state is multiplied by one 1 + ε, and a gate by one for each unit.
    """
    layers, options = _layers(target), target.options
    sites = [
        (layer, part)
        for layer, (op, steps) in layers.items()
        for part in (_gates(op) if gates else STATE)
        if steps > _earliest_step(part, how)
    ]
    missing = "no LSTM or GRU" if gates else "no recurrent layer of enough steps"
    turn = target.in_turn(sites, missing if layers else _NO_LAYER)
    graph = functools.cache(functools.partial(_with_fault, target.graph))

    def make(key: int, rng: Random) -> Change:
        layer, part = turn(key)
        op, steps = layers[layer]
        targets = STATE + BLOCKS[op.cell]
        scale, rounding = np.ones((len(targets), op.units), np.float32), np.zeros(len(targets), np.float32)
        if how == "round":
            rounding[targets.index(part)] = 10**options.decimals
        elif how != "reset":
            noise = rng.normal(0, options.relative_sigma, op.units if gates else 1)
            scale[targets.index(part)] = 0 if how == "clear" else 1 + noise
        when, moment = (
            ([-1.0] * 3, "every step")
            if always
            else _draw_moment(op, steps, _earliest_step(part, how), how == "reset", rng)
        )
        fault: Any = {SCALE: scale, ROUNDING: rounding, WHEN: np.array(when, np.float32)}
        return Change(
            f"{_VERBS[how]} {f'gate {part}' if gates else 'the state'} of {layer} at {moment}",
            {layer: fault},
            graph(layer),
        )

    return make
