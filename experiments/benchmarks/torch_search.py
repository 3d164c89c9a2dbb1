"""DeepXplore as a skilled PyTorch user would batch it: finished and stalled seeds are dropped."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from experiments.benchmarks.torch_nets import Net, torch_net
from jaxcov.core.task_names import CLASSES
from jaxcov.planning.plan import Plan


class TorchSearch:
    def __init__(self, plan: Plan) -> None:
        self.settings, self.classes = plan.settings, plan.task == CLASSES
        self.nets: Sequence[Net] = [torch_net(subject) for subject in plan.search.subjects]
        domain = plan.search.domain
        self.seeds = torch.tensor(domain.view(plan.data.take(slice(None)))).view(-1, *domain.shape)
        self.span = domain.span
        self.low, self.high, self.scale = (
            torch.tensor(np.float32(v)) for v in (domain.low, domain.high, domain.scale)
        )
        self.integer, self.can_grow, self.can_shrink = map(
            torch.tensor, (domain.integer, domain.can_grow, domain.can_shrink)
        )

    def _direction(self, g: Tensor) -> Tensor:
        kind, size = self.settings["constraint"], self.settings.get("patch_size", ())
        if kind == "tabular":
            return g * torch.where(g > 0, self.can_grow, self.can_shrink) * self.scale
        if kind == "light":
            return g.mean((1, 2, 3), keepdim=True)
        corner = self.settings.get("patch_corner") or [
            torch.randint(n - side + 1, (len(g), 1, 1, 1)) for n, side in zip(g.shape[1:3], size, strict=True)
        ]
        rows, columns = (
            torch.arange(g.shape[1])[:, None, None] - corner[0],
            torch.arange(g.shape[2])[:, None] - corner[1],
        )
        inside = ((rows >= 0) & (rows < size[0])) & ((columns >= 0) & (columns < size[1]))
        return (
            g * inside
            if kind == "occl"
            else -(inside & ((g * inside).sum((1, 2, 3), keepdim=True) < 0)).float()
        )

    def _move(self, seed: Tensor, change: Tensor, g: Tensor) -> Tensor:
        g = g * self.span
        g = g / (g.square().mean(tuple(range(1, g.ndim)), keepdim=True).sqrt() + 1e-5)
        reach = self.settings["linf"] * self.scale
        change = (change + self.settings["step"] * self._direction(g)).clamp(-reach, reach)
        if self.settings["constraint"] == "light":
            return change
        return change.clamp((self.low - seed) * self.scale, (self.high - seed) * self.scale)

    def _agree(self, outputs: Tensor) -> Tensor:
        if self.classes:
            votes = outputs.argmax(2)
            return (votes == votes[0]).all(0)
        low, high = outputs[..., 0].aminmax(dim=0)
        return (high - low <= self.settings["max_gap"]) | (low * high > 0)

    def _batch(self, seed: Tensor) -> tuple[int, int]:
        found = evaluations = 0
        change, picks, fixed = (
            torch.zeros_like(seed),
            torch.rand(len(seed), len(self.nets)),
            self.settings.get("target"),
        )
        target = (
            torch.randint(len(self.nets), (len(seed),)) if fixed is None else torch.full((len(seed),), fixed)
        )
        for step in range(self.settings["steps"] + 1):
            snapped = (
                change.round()
                if self.integer.all()
                else torch.where(self.integer, change.round(), change) / self.scale
            )
            x = (seed + snapped).clamp(self.low, self.high).requires_grad_()
            passes = [net(x) for net in self.nets]
            agree = self._agree(torch.stack([each.output for each in passes]).detach())
            if step == 0:
                label = passes[0].logits.argmax(1, keepdim=True)
            found, evaluations = found + (int((~agree).sum()) if step else 0), evaluations + len(x)
            if step == self.settings["steps"] or not agree.any():
                break
            goal = torch.zeros(())
            for i, each in enumerate(passes):
                z, a = each.logits, torch.cat(each.neurons(), 1)
                goal = (
                    goal
                    + (
                        torch.where(target == i, -self.settings["lambda1"], 1) * z.gather(1, label)[:, 0]
                    ).sum()
                )
                goal = (
                    goal
                    + self.settings["lambda2"] * a.gather(1, (picks[:, i, None] * a.shape[1]).long()).sum()
                )
            moved = self._move(seed, change, torch.autograd.grad(goal, x)[0])
            if self.settings["constraint"] != "blackout":
                agree &= (moved != change).flatten(1).any(1)
            seed, change, picks, target, label = (rows[agree] for rows in (seed, moved, picks, target, label))
            if not len(seed):
                break
        return found, evaluations

    def timed(self, batch: int) -> dict[str, Any]:
        torch.manual_seed(0)
        start = time.perf_counter()
        found, evaluations = map(sum, zip(*map(self._batch, self.seeds.split(batch)), strict=True))
        return {
            "rate": len(self.seeds) / (time.perf_counter() - start),
            "found": found,
            "evaluations": evaluations,
            "batch": batch,
        }
