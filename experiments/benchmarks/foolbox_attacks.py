"""Foolbox's PGD and BIM on three public models: python -m experiments.benchmarks.foolbox_attacks

It prints one JSON line for each, with the seconds and the seeds that still fail after rounding to 8 bits.
"""

import json
import time
from typing import Any

import foolbox  # type: ignore[import-not-found, unused-ignore]
import torch
from torch import Tensor

from experiments.benchmarks.torch_nets import Net
from experiments.benchmarks.workloads import load_test
from experiments.benchmarks.yardstick import Bench, to_8bit


class _Logits(torch.nn.Module):
    def __init__(self, net: Net) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x).logits


def _attack(method: Any, net: Net, x: Tensor, y: Tensor, linf: int, batch: int) -> dict[str, float]:
    """Attacks the rows that are classified correctly. `x` is in [0, 1], and `linf` in grey levels."""
    model = _Logits(net).eval()
    right = model(x).argmax(1) == y
    x, y, wrapped = x[right], y[right], foolbox.PyTorchModel(model, (0, 1), device="cpu")
    start = time.perf_counter()
    pairs = zip(x.split(batch), y.split(batch), strict=True)
    found = [method(wrapped, *pair, epsilons=linf / 255)[1] for pair in pairs]
    seconds = time.perf_counter() - start
    failing = int((model(to_8bit(torch.cat(found))).argmax(1) != y).sum())
    return {"seeds": len(x), "failing_seeds": failing, "seconds": round(seconds, 2)}


def main() -> None:
    bench = Bench()
    digits, (photos, kinds) = (
        bench.load_test_digits(1000),
        map(bench.upload, load_test(bench.files.cifar, 128)),
    )
    lstm, resnet = bench.load_lstm(), bench.load_net(bench.files.resnet20)
    cases: dict[str, tuple[Any, ...]] = {
        "lenet5": (bench.load_net(bench.files.lenet5), *digits, 25, 256),
        "lstm": (lambda x: lstm(x[..., 0]), *digits, 13, 256),
        "resnet20": (lambda x: resnet(bench.standardize(255 * x)), photos / 255, kinds.long(), 1, 32),
    }
    for name, case in cases.items():
        for method in (foolbox.attacks.LinfPGD(), foolbox.attacks.LinfBasicIterativeAttack()):
            print(json.dumps({"model": name, "attack": type(method).__name__, **_attack(method, *case)}))


if __name__ == "__main__":
    main()
