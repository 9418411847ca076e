"""Unedited torchvision and timm models."""

import pytest
import timm
import torch
import torchvision
from torch import nn

import cutlass_conv as cc
from cutlass_conv.nn.fusion import audit, fuse
from cutlass_conv.nn.fusion.model import is_captured
from cutlass_conv.tools import zoo
from tests.nn.fusion.support import assert_same, images, with_statistics


def build(name):
    source, _, name = name.rpartition(":")
    create = timm.create_model if source else torchvision.models.get_model
    return with_statistics(create(name, num_classes=10))


def batch_norms(model):
    return sum(isinstance(module, nn.BatchNorm2d) for module in model.modules())


def calibrated(model, x):
    """Random weights, with the statistics that their activations really have."""
    for module in with_statistics(model).modules():
        if isinstance(module, nn.BatchNorm2d):  # or the network is chaotic, and so is rounding
            module.weight.data *= 0.5
            module.bias.data += 1
    zoo.prepare(model, x)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "norms_left"),
    [
        ("resnet18", 0),
        ("mobilenet_v3_small", 0),
        ("shufflenet_v2_x0_5", 0),
        ("regnet_y_400mf", 0),
        ("squeezenet1_1", 0),
        ("densenet121", 62),
        ("timm:resnet10t", 0),
        ("timm:tf_mobilenetv3_small_075", 0),
        ("timm:tf_mixnet_s", 34),  # one after each concatenation of mixed filters
        ("timm:convnext_atto", 0),
        ("timm:ghostnet_050", 0),
        ("timm:mobilevit_xxs", 0),
        ("timm:test_nfnet", 0),
    ],
)
def test_the_rewriting_keeps_the_answer_at_other_sizes(name, norms_left):
    model = build(name)
    fused = fuse(model, images(1, 3, 64, 64))
    assert_same(fused, model, images(2, 3, 75, 97), tolerance=1e-4)
    assert fused.report.fused
    assert batch_norms(model) - fused.report.count("batch norm") == norms_left


@pytest.mark.slow
def test_a_converted_timm_model():
    model = cc.convert(build("timm:tf_mobilenetv3_small_075"), channels_last=True)
    fused = fuse(model, images(1, 3, 64, 64))
    assert_same(fused, model, images(2, 3, 33, 48))
    assert fused.report.count("batch norm") == batch_norms(model)


@pytest.mark.slow
def test_a_detector_keeps_its_python_and_fuses_the_rest():
    options = {"weights_backbone": None, "min_size": 64, "max_size": 96, "num_classes": 3}
    create = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn
    model = with_statistics(create(**options))
    fused = fuse(model, [images(3, 64, 64)])
    assert fused.report.count("batch norm") == batch_norms(model)
    assert [name for name, one in fused.named_modules() if is_captured(one)] == [
        "backbone",
        "rpn.head",
    ]
    pictures = [images(3, 70, 90), images(3, 80, 60)]
    with torch.no_grad():
        expected = model(pictures)
    assert len(expected[0]["boxes"])
    for found, wanted in zip(fused(pictures), expected, strict=True):
        # Boxes whose scores tie to rounding may come in either order.
        order = torch.cdist(
            *(torch.cat([r["boxes"], r["labels"][:, None]], 1) for r in (wanted, found))
        ).argmin(1)
        assert sorted(order.tolist()) == list(range(len(found["boxes"])))
        found = {name: values[order] for name, values in found.items()}
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)


def resnet50(x):
    model, why_random = zoo.pretrained_resnet(50)
    if why_random:
        for name, module in with_statistics(model).named_modules():
            if name.endswith("bn3"):  # as in a trained model, or rounding errors grow in each block
                module.weight.data *= 0.2
        zoo.prepare(model, x)
    return model.eval()


def test_resnet50(device):
    x = nn.functional.interpolate(zoo.photo(), 128, mode="bilinear", antialias=True)
    found = audit(resnet50(x).to(device, torch.float16), x.to(device, torch.float16))
    assert found.error < 1e-2
    assert found.output.argmax() == found.expected.argmax()
    assert 50 <= len(found.launches) <= 54
    assert not found.copies
    assert not found.passes_left
    assert set(found.torch_operators) <= {"mean", "as_strided", "addmm"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet_v2", "efficientnet_b0"])
def test_mobile_models_fuse_every_batch_norm(name, device):
    x = images(1, 3, 64, 64)
    model = calibrated(build(name), x)
    found = audit(model.to(device, torch.float16), x.to(device, torch.float16))
    assert found.report.count("batch norm") == batch_norms(model)
    # PyTorch rounds the fp32 means of each squeeze, which are one value for each channel.
    squeezes = found.report.count("moments")
    assert dict(found.passes_left) == ({"copy": squeezes} if squeezes else {})
    assert "weight" not in [made.operand for made in found.copies]
    assert found.error < 1e-2
    # The answer is far more a matter of the input than of rounding.
    with torch.no_grad():
        other = model(-x.to(device, torch.float16)).cpu()
    assert (other - found.expected).abs().max() > 10 * (found.output - found.expected).abs().max()


def test_the_audit_counts_what_is_left(device):
    parts = nn.Conv2d(8, 8, 1), nn.Flatten(), nn.BatchNorm1d(240), nn.ReLU(inplace=True)
    model = with_statistics(nn.Sequential(*parts)).to(device, torch.float16)
    found = audit(model, images().to(device, torch.float16))
    assert found.passes_left == {"batch norm": 1, "relu": 1}
    assert "1 batch norm, 1 relu" in str(found)
