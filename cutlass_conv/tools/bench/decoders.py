"""The suite of image and video decoders: `fuse`, against eager and compiled."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from cutlass_conv.nn.fusion import fuse
from cutlass_conv.tools.bench import models
from cutlass_conv.tools.bench.contest import STORAGE, Case, Contest, cudnn_settings, normal
from cutlass_conv.tools.bench.inference import FUSED
from cutlass_conv.tools.bench.networks import Decoder
from cutlass_conv.tools.bench.results import Label
from cutlass_conv.tools.bench.selection import DTYPES, Selection
from cutlass_conv.tools.bench.timing import Call


def cases(selection: Selection) -> Iterator[Case]:
    contestants = FUSED, *models.baselines(selection, "decoders")
    for layout, one in product(selection.layouts, selection.decoders):
        label = Label("decoders", one.name, one.name, "inference", 1, layout, selection.dtype)
        yield DecoderCase(label, contestants, one)


@dataclass(frozen=True)
class DecoderCase(Case):
    decoder: Decoder

    def obstacle(self) -> str | None:
        return None if find_spec("diffusers") else "decoders need diffusers: pip install diffusers"

    def stage(self, device: torch.device) -> Contest:
        return DecoderContest(self.label, self.decoder, device)

    def fake_run(self) -> None:
        contest = self.stage(torch.device("meta"))
        contest.call(FUSED)(*contest.operands)

    def setup_seconds(self, contestant: str) -> float:
        return 180.0 if contestant == models.COMPILE else 20.0 * (contestant == FUSED)


class Decoding(nn.Module):
    def __init__(self, autoencoder: Any) -> None:
        super().__init__()
        self.autoencoder = autoencoder

    def forward(self, latents: Tensor) -> Tensor:
        return self.autoencoder.decode(latents).sample


class DecoderContest(models.ModelContest):
    """Weights and activations are all in the chosen type. The layout is that of the weights."""

    def __init__(self, label: Label, decoder: Decoder, device: torch.device) -> None:
        self.label, self.dtype = label, DTYPES[label.dtype]
        with torch.random.fork_rng([]), torch.device("meta" if device.type == "meta" else "cpu"):
            torch.default_generator.manual_seed(0)
            self.model = Decoding(decoder.build()).eval().to(device, STORAGE[self.dtype])
        for weight in self.model.parameters() if label.layout == "nhwc" else ():
            if weight.dim() > 3:
                weight.data = weight.data.movedim(1, -1).contiguous().movedim(-1, 1)
        self.operands = (normal(*decoder.latents, seed=1, device=device).to(STORAGE[self.dtype]),)

    def call(self, contestant: str) -> Call:
        if contestant == FUSED:
            return models.inference(fuse(self.model, *self.operands))
        return models.inference(self.entrant(contestant))

    def reference(self) -> Tensor:
        """From fp32, since float64 would take minutes at these sizes."""
        with cudnn_settings(allow_tf32=False):
            model = copy.deepcopy(self.model).float()
            return models.inference(model)(self.operands[0].float()).double()
