"""The suite of training steps: forward under autocast, cross-entropy, backward, and SGD.

Dropout is off and the learning rate is 0, so that every step does the work that was verified.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cutlass_conv.generator.spec import KernelSpec
from cutlass_conv.nn.fusion import backend
from cutlass_conv.tools.bench import models
from cutlass_conv.tools.bench.contest import STORAGE, Case, Contest, cudnn_settings, normal
from cutlass_conv.tools.bench.inference import FUSED
from cutlass_conv.tools.bench.networks import Network
from cutlass_conv.tools.bench.results import OURS, Label
from cutlass_conv.tools.bench.selection import Selection
from cutlass_conv.tools.bench.timing import Call
from cutlass_conv.tools.comparing.comparison import compare
from cutlass_conv.tools.inspecting.explanation import explain

# For each image. It is fixed, since `GradScaler` waits for the GPU and so cannot be captured.
_LOSS_SCALE = 8
_LEAST_LIMIT = 0.02  # of a gradient's error, by its norm


def cases(selection: Selection) -> Iterator[Case]:
    for label, network in models.labelled(selection, "training"):
        ours = (FUSED, OURS) if "training" in selection.compiled else (OURS,)
        yield TrainingCase(label, (*ours, *models.baselines(selection, "training")), network)


@dataclass(frozen=True)
class TrainingCase(models.ModelCase):
    def stage(self, device: torch.device) -> Contest:
        return TrainingContest(self.label, self.network, device)

    def fake_run(self) -> None:
        self.fake_run_pass("fprop")
        self.fake_run_backward()

    def other_kernels(self) -> Iterator[KernelSpec]:
        if FUSED in self.contestants:
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
            contest = TrainingContest(self.label, self.network, device)
            with torch.enable_grad():
                passes = explain(contest.trainee(FUSED), contest.images).passes
            yield from (step.kernel for one in passes for step in one.steps)

    def setup_seconds(self, contestant: str) -> float:
        return {models.COMPILE: 150.0, FUSED: 40.0}.get(contestant, 0.0)


class TrainingContest(models.ModelContest):
    def __init__(self, label: Label, network: Network, device: torch.device) -> None:
        super().__init__(label, network, device)
        self.operands = (self.images,)
        with cudnn_settings(enabled=False):
            _, classes, *pixels = models.inference(self.model)(self.images[:1]).shape
        noise = normal(label.batch, *pixels, seed=5, device=device)
        self.classes = (noise.abs() * 1e5).long() % classes
        for module in self.model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.train(not module.is_pooled)

    def call(self, contestant: str) -> Call:
        trainee = self.trainee(contestant)
        optimizer = torch.optim.SGD(trainee.parameters(), lr=0, momentum=0.9)

        def step(x: Tensor) -> Tensor:
            output = trainee.output(x)
            trainee.loss(output).backward()
            optimizer.step()
            optimizer.zero_grad()
            return output.detach()

        return torch.enable_grad()(step)

    def objection(self, contestant: str) -> str | None:
        """Gradients are judged by layer: end to end, the ReLUs that flip would hide a fault."""
        if contestant == FUSED:
            return self._gradient_objection()
        if contestant != OURS:
            return None
        with cudnn_settings(enabled=False):
            report = compare(self.trainee(contestant), self.images, backward=True)
        wrong = (check for layer in report.layers for check in layer.checks if not check.ok)
        return next((f"{c.site}, {c.result}: {c.problem}" for c in wrong), None)

    def _gradient_objection(self) -> str | None:
        """A fused step has no layers to judge. It may stray a few times as far as eager."""
        with cudnn_settings(allow_tf32=False):
            exact = _Trainee(self.entrant("cudnn"), self.classes, torch.float32).gradients(
                self.images
            )
        ours, theirs = (self.trainee(one).gradients(self.images) for one in (FUSED, "cudnn"))
        for (name, wanted), *found in zip(
            exact.items(), ours.values(), theirs.values(), strict=True
        ):
            own, eager = ((one - wanted).norm() for one in found)
            if not own <= 4 * eager + _LEAST_LIMIT * wanted.norm():
                return f"the gradient of {name} is off by {own / wanted.norm():.1e}"
        return None

    def trainee(self, contestant: str) -> _Trainee:
        model = self.entrant(OURS if contestant == FUSED else contestant)
        if contestant == FUSED:
            model = cast(
                nn.Module, torch.compile(model, backend=backend, fullgraph=True, dynamic=False)
            )
        return _Trainee(model, self.classes, STORAGE[self.dtype])


class _Trainee(nn.Module):
    def __init__(self, model: nn.Module, classes: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.classes, self.dtype = model, classes, dtype

    def output(self, x: Tensor) -> Tensor:
        is_mixed = self.dtype is not torch.float32
        dtype = self.dtype if is_mixed else None
        with torch.autocast(x.device.type, dtype, enabled=is_mixed, cache_enabled=False):
            return models.output_of(self.model, x)

    def loss(self, output: Tensor) -> Tensor:
        return F.cross_entropy(output.float(), self.classes) * (_LOSS_SCALE * len(output))

    @torch.enable_grad()
    def gradients(self, x: Tensor) -> dict[str, Tensor]:
        weights = dict(self.model.named_parameters())
        found = torch.autograd.grad(self(x), list(weights.values()), materialize_grads=True)
        return dict(zip(weights, found, strict=True))

    def forward(self, x: Tensor) -> Tensor:
        return self.loss(self.output(x))
