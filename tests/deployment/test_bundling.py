"""What goes into a bundle, and how it is written."""

import errno
import json
import shutil

import pytest
import torch
from torch import nn

import cutlass_conv as cc
from cutlass_conv import cli
from cutlass_conv.dispatch import choice
from cutlass_conv.generator.arch import ARCHS
from cutlass_conv.generator.bundle import Bundle, Prebuilt
from cutlass_conv.problem import Pass
from cutlass_conv.tools.building import generation
from cutlass_conv.tools.building.bundling import kernels_for, problems_of, write_bundle
from tests.deployment.serving import EXAMPLE, model

LAYERS = {
    "stem": lambda: nn.Conv2d(3, 64, 7, 2, 3),
    "dense": lambda: nn.Conv2d(64, 128, 3, 1, 1, bias=False),
    "strided": lambda: nn.Conv2d(64, 20, 3, 2, 1),
    "dilated": lambda: nn.Conv2d(16, 16, 3, 2, 2, 2),
    "grouped": lambda: nn.Conv2d(48, 48, 3, 1, 1, groups=6),
    "depthwise": lambda: nn.Conv2d(32, 32, 5, 2, 2, groups=32),
    "transposed": lambda: nn.ConvTranspose2d(32, 16, 4, 2, 1),
}


def kernels_of(model, inputs, arch, *passes):
    return kernels_for(problems_of(model, inputs, arch, *passes), arch)


def names(specs):
    return frozenset(spec.name for spec in specs)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_80", torch.float32), ("sm_90", torch.float16)], ids=["tf32", "fp16"]
)
def test_one_example_is_enough_for_any_size_and_layout(layer, arch, dtype, monkeypatch):
    conv = cc.convert(LAYERS[layer]().to("meta", dtype), channels_last=True)

    def x(n, h, w, layout=torch.channels_last):
        shape = n, conv.in_channels, h, w
        return torch.empty(shape, dtype=dtype, device="meta", memory_format=layout).requires_grad_()

    held = names(kernels_of(conv, [x(8, 28, 28)], ARCHS[arch]))
    monkeypatch.setattr(choice, "prebuilt_kernels", lambda _: Prebuilt(held, True))
    for other in (x(0, 5, 5), x(1, 1, 1), x(3, 2, 9, torch.contiguous_format), x(1, 3, 600_000)):
        explanation = cc.explain(conv, other, arch=arch)
        assert not explanation.fallbacks
        assert set(explanation.launches) <= held


def test_the_forward_pass_is_kept_and_gradients_are_chosen():
    def kinds(passes):
        conv, x = nn.ConvTranspose2d(8, 8, 3).half(), torch.ones(1, 8, 4, 4).half().requires_grad_()
        specs = kernels_of(conv, [x], ARCHS["sm_80"], passes)
        return {spec.kind for spec in specs if spec.family == "mma"}

    assert kinds([]) == {Pass.DGRAD}
    assert kinds([Pass.WGRAD]) == {Pass.DGRAD, Pass.WGRAD}


@pytest.fixture
def asked(monkeypatch):
    """Runs `generate` with no compiling, and gives the names for each architecture."""
    found = {}

    def record(wanted, *_):
        found.update({arch.name: names(specs) for arch, specs in wanted.items()})
        return []

    def run(words):
        with pytest.raises(SystemExit) as ended:
            cli.main(["generate", *words.split()])
        return dict(found) if ended.value.code == 0 else None

    monkeypatch.setattr(generation, "bundle_all", record)
    return run


def test_the_command_plans_for_each_architecture_type_and_form(asked, tmp_path):
    common = f"--bundle {tmp_path} --batch 2 --size 32"
    found = asked(f"{common} --model squeezenet1_1 --arch sm_80 --arch sm_90 --pass fprop --fused")
    assert any(name.startswith("wgmma_fprop_f16") for name in found["sm_90"])
    assert all(
        name.startswith(("mma_fprop_f16", "copy_b", "pointwise_f16_max")) for name in found["sm_80"]
    )
    found = asked(f"{common} --model test_efficientnet --arch sm_80 --dtype bf16 --dtype tf32")
    assert {"depthwise_wgrad_bf16", "depthwise_dgrad_f32", "reduce_f32_to_bf16"} <= found["sm_80"]
    assert any(name.startswith("mma_dgrad_tf32") for name in found["sm_80"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model resnet81", "timm has no model called 'resnet81'"),
        ("--model timm:hf-hub:someone/resnet18", "timm has no model called"),
        ("--model alexnet --size 4", "alexnet cannot take an input of [1, 3, 4, 4]"),
        ("--batch 4", "add --model"),
        ("--emit a --bundle b", "choose one"),
    ],
)
def test_the_command_refuses(asked, capsys, words, message):
    assert asked(f"--arch sm_80 {words}") is None
    assert message in capsys.readouterr().err


def write(folder, **options):
    with torch.no_grad():
        call = model(), torch.empty(EXAMPLE).half()
        return write_bundle(folder, call, **{"archs": "sm_80", "simulator": False} | options)


def test_a_bundle_that_is_in_use_and_unusable_can_be_made_again(in_use, monkeypatch):
    (in_use / "bundle.json").write_text(json.dumps({"format": 99}))
    (in_use / "notes.txt").write_text("mine")
    with pytest.raises(cc.ToolchainError, match=r"cannot be made here.*COMPILE=0"):
        write(in_use)
    monkeypatch.delenv("CUTLASS_CONV_COMPILE")
    made = write(in_use)
    assert set(Bundle(in_use).kernels(ARCHS["sm_80"])) == {one.name for one in made}
    assert {path.name for path in in_use.iterdir()} == {"bundle.json", "kernels", "notes.txt"}
    assert not (in_use / "kernels/simulator.so").exists()


def test_a_full_disk_leaves_the_old_bundle(tmp_path, monkeypatch):
    def full(source, target):
        target.write_text("cut")
        raise OSError(errno.ENOSPC, "No space left on device")

    write(tmp_path)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    monkeypatch.setattr(shutil, "copyfile", full)
    with pytest.raises(OSError, match="No space"):
        write(tmp_path)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_bad_arguments(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="kernels is not part of a bundle"):
        write(tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        write(tmp_path / "file")
    with pytest.raises(ValueError, match="needs an architecture"):
        write(tmp_path / "new", archs=[])
    with pytest.raises(TypeError, match=r"\(model, x\)"):
        write_bundle(tmp_path / "new", model(), torch.empty(EXAMPLE))
    with pytest.raises(cc.UnsupportedError, match="calls no convolution"):
        write_bundle(tmp_path / "new", (nn.ReLU(), torch.empty(EXAMPLE)))
    assert not (tmp_path / "new").exists()
