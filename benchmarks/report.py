"""Writes docs/figures.md: all that can be shown of speed with no GPU. `make report` runs it."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import cutlass_conv as cc
from benchmarks import epilogue_instructions, quantized_models, training_step, whole_models
from benchmarks.stock import baseline
from cutlass_conv.nn.fusion import audit
from cutlass_conv.problem import Pass
from cutlass_conv.tools import zoo
from cutlass_conv.tools.profiling.profile import LaunchProfile, limiter_shares

CHECKOUT = Path(__file__).parent.parent
# Batch, the input's side, C, K, the filter's side, stride and groups.
SINGLE_LAYERS = (
    (128, 224, 3, 64, 7, 2, 1),
    (128, 56, 64, 64, 3, 1, 1),
    (128, 7, 512, 512, 3, 1, 1),
    (1, 7, 512, 512, 3, 1, 1),
    (1, 1024, 128, 128, 3, 1, 1),
    *((8, 128, c, c, 3, 1, 1) for c in (96, 192, 320, 384)),
    *((128, 56, 96, 96, taps, 1, 96) for taps in (3, 7)),
)


def row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def heading(*names: str) -> str:
    return row(*names) + "\n" + "|---" * len(names) + "|"


def training() -> Iterator[str]:
    yield "## A training step\n"
    yield "ResNet-50 at batch 128 in fp16 and channels-last, forward and backward, counted by"
    yield "`explain` for an H100. A pass reads or writes the output of every convolution once."
    yield "Residual adds are left out of the passes, and the goal for those is 6. Each operand"
    yield "counts once, which flatters eager: a batch norm that reads twice adds up to 3 more.\n"
    yield heading("Step", "GB", "GB outside convolutions", "Passes outside convolutions")
    yield from (row(*cells) for cells in training_step.rows())


def fused_models() -> Iterator[str]:
    yield "## Fused models\n"
    yield "Counted in the simulator as sm_90, in fp16, on the demo's photo. The error is the"
    yield "largest difference from PyTorch's float64 result, over the largest output.\n"
    yield heading(
        "Model", "Batch norms fused", "Launches", "Copies", "Passes left to PyTorch", "Error"
    )
    resnet, why_random = zoo.pretrained_resnet(50)
    if why_random:
        raise SystemExit(f"The report needs pretrained weights: {why_random}.")
    models = {"ResNet-50, pretrained": resnet.eval()}
    for label, name in (("MobileNetV2", "mobilenet_v2"), ("EfficientNet-B0", "efficientnet_b0")):
        torch.manual_seed(0)
        model = models[f"{label}, random weights"] = zoo.named_model(name)
        for norm in batch_norms(model):  # keeps each ReLU's input off zero, where rounding flips it
            norm.weight.data *= 0.3
            norm.bias.data += 0.5
        zoo.prepare(model, zoo.photo())
    for label, model in models.items():
        with cc.simulate("sm_90"):
            found = audit(model.half(), zoo.photo().half())
        fused = f"{found.report.count('batch norm')} of {len(batch_norms(model))}"
        left = ", ".join(f"{n} {name}" for name, n in found.passes_left.items()) or "none"
        yield row(label, fused, len(found.launches), len(found.copies), left, f"{found.error:.1e}")
    yield "\nThe passes looked for are batch norm, add, activations, convolution and copies."
    yield "EfficientNet's copies by PyTorch round each squeeze's means, one for each channel."


def int8_and_fp8() -> Iterator[str]:
    yield "## int8 and fp8\n"
    yield "Fused for an H100. Launches and bytes are counted, and times modelled, by `explain` at"
    yield "batch 128. The label is the simulator's for the demo's photo, after calibrating on the"
    yield "photo's two mirror images. The weights are timm's `a1_in1k`. In int8 with no options,"
    yield "ResNet-50's label is [a near tie](int8-fp8.md#accuracy).\n"
    yield heading("Model", "Type", "Launches", "GB", "µs", "Top label")
    yield from (row(*cells) for cells in quantized_models.rows())


def bytes_of_whole_models() -> Iterator[str]:
    yield "## Bytes of whole models\n"
    yield "Counted by `explain` for an H100, in fp16: each operand and result of each launch, once."
    yield "The decoders' attention is left out. Each cell has eager PyTorch, and then `fuse`."
    yield "Between is the share of the activations' bytes that move outside convolutions.\n"
    yield heading("Model", "GB", "Between", "TFLOP in convolutions")
    yield from (row(*cells) for cells in whole_models.rows())


def batch_norms(model: torch.nn.Module) -> list[torch.nn.BatchNorm2d]:
    return [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]


def launches_of(
    model: torch.nn.Module, batch: int, side: int = 224, channels: int = 3
) -> Sequence[LaunchProfile]:
    x = torch.empty(batch, side, side, channels, dtype=torch.half, device="meta")
    return cc.profile(model.half(), x.permute(0, 3, 1, 2), arch="sm_90").launches


def profiles() -> Iterator[str]:
    yield "## Profiles\n"
    yield "[`profile`](profiling.md) for an H100, on our launches for each model, passes and copies"
    yield "included, in fp16 and channels-last. Bytes are counted, and times are modelled. The goal"
    yield "for each pass of ResNet-50 is 1.3 times its floor.\n"
    yield heading("Model", "Batch", "L2 GB", "µs", "Floor, µs", "Over the floor", "Limited most by")

    def summary(label: str, batch: int, launches: Sequence[LaunchProfile]) -> str:
        seconds = sum(one.seconds for one in launches)
        floor = sum(one.floor_seconds for one in launches)
        l2 = f"{sum(one.counts.l2_bytes for one in launches) / 1e9:.2f}"
        times = f"{seconds * 1e6:,.0f}", f"{floor * 1e6:,.0f}", f"{seconds / floor:.2f}x"
        return row(label, batch, l2, *times, limiter_shares(launches, 3))

    for label, name, batches in (
        ("ResNet-50", "resnet50", (128, 1)),
        ("MobileNetV2", "mobilenet_v2", (128,)),
        ("EfficientNet-B0", "efficientnet_b0", (128,)),
    ):
        fused = cc.fuse(zoo.named_model(name).eval(), torch.zeros(1, 3, 224, 224))
        with torch.no_grad():
            for batch in batches:
                yield summary(f"{label}, fused", batch, launches_of(fused, batch))
    step = launches_of(cc.convert(zoo.named_model("resnet50", "meta"), channels_last=True), 128)
    for kind in Pass:
        own = [one for one in step if one.name == kind.value]
        yield summary(f"ResNet-50, {kind.value}", 128, own)


def single_layers() -> Iterator[str]:
    yield "## Single layers\n"
    yield "fprop for an H100, in fp16 and channels-last, with no bias. Useful is the share of the"
    yield "tensor cores' MACs that the layer needs, or for a depthwise one the share of all"
    yield "instructions that are its FMAs. Times are modelled, and the rest is counted.\n"
    yield heading("Layer", "Input", "Kernel", "Blocks", "L2 MB", "Useful", "µs", "Limiter")
    for batch, side, c, k, taps, stride, groups in SINGLE_LAYERS:
        layer = torch.nn.Conv2d(c, k, taps, stride, taps // 2, groups=groups, bias=False)
        (one,) = launches_of(
            cc.convert(layer, channels_last=True).requires_grad_(False), batch, side, c
        )
        counts, macs = one.counts, batch * (side // stride) ** 2 * layer.weight.numel()
        useful = macs / (counts.tensor_macs or 32 * sum(counts.instructions.values()))
        label = f"{c} to {k}, {taps}x{taps}" + ", depthwise" * (groups > 1)
        numbers = (
            counts.blocks,
            f"{counts.l2_bytes / 1e6:,.0f}",
            f"{useful:.0%}",
            f"{one.seconds * 1e6:.1f}",
        )
        yield row(label, f"{batch}x{side}x{side}", f"`{one.kernel}`", *numbers, one.limiter)


def nchw() -> Iterator[str]:
    yield "## ResNet-50 in NCHW\n"
    yield "The forward pass of a plain `convert` at batch 128, in fp16, by `explain`.\n"
    yield heading("GPU", "GB copied (counted)", "µs (modelled)", "µs in channels-last (modelled)")
    x = torch.empty(128, 3, 224, 224, dtype=torch.half, device="meta")
    for arch in ("sm_90", "sm_80"):
        models = (
            cc.convert(zoo.named_model("resnet50", "meta").half(), channels_last=last)
            for last in (False, True)
        )
        with torch.no_grad():
            plain, moved = (cc.explain(model, x, arch=arch) for model in models)
        copied = sum(copy.bytes for copy in plain.copies) / 1e9
        times = (f"{one.seconds * 1e6:,.0f}" for one in (plain, moved))
        yield row(plain.device.name, f"{copied:.2f}", *times)


def stock() -> Iterator[str]:
    yield "## Beside NVIDIA's kernels\n"
    yield "ResNet-50 at batch 128 for an H100, in fp16 and channels-last. Each cell has CUTLASS's"
    yield "unmodified sm_90 kernel, and then ours with any copies and sums. Theirs is the best of"
    yield "64x256, 128x128 and 64x64, with four stages, in clusters of two. It is given an early"
    yield "launch and a padded image for nothing. It has no strided dgrad. It also has no path"
    yield "for few channels and no split-K, which cuDNN has, so the stem and wgrad flatter us."
    yield "Times are modelled, and the rest is counted.\n"
    yield from baseline.table()


def epilogues() -> Iterator[str]:
    yield "## Epilogues\n"
    yield "SASS instructions in fp16 for sm_90, counted by `benchmarks/epilogue_instructions.py`"
    yield "along the longest path that an aligned layer can take. The goals for `wgmma` are 400,"
    yield "700 and 1,100.\n"
    yield from epilogue_instructions.table()


def output_of(module: str) -> str:
    command = [sys.executable, "-m", module]  # the stand-in driver needs its own process
    return subprocess.run(command, cwd=CHECKOUT, check=True, capture_output=True, text=True).stdout


def new_sizes() -> Iterator[str]:
    yield "## Host time of a new image size\n"
    yield output_of("benchmarks.new_sizes")
    yield "That is planning and binding a whole training step. The goal is 40 ms."


def host_time() -> Iterator[str]:
    yield "## Host time of a warm call\n"
    yield output_of("benchmarks.host_time")
    yield "The goal for `conv2d` is 2.5 times the first row or less."


def main() -> None:
    lines = ["# Figures\n", "`make report` writes this page. Nothing on it was measured on a GPU."]
    for section in (
        bytes_of_whole_models,
        training,
        fused_models,
        int8_and_fp8,
        profiles,
        single_layers,
        nchw,
        stock,
        epilogues,
        host_time,
        new_sizes,
    ):
        lines += ["", *section()]
    (CHECKOUT / "docs" / "figures.md").write_text(text := "\n".join(lines) + "\n")
    print(text)


if __name__ == "__main__":
    main()
