"""Small decoders, vocoders and U-Nets, fused, on our kernels at two sizes."""

import copy
import warnings

import pytest
import torch

import cutlass_conv as cc
from cutlass_conv.nn.model_call import tensors_in
from tests.libraries import models
from tests.nn.fusion.test_architectures import build, calibrated
from tests.support import few_sms, kernels

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::cutlass_conv.FallbackWarning")]


def small(name):
    if name == "efficientnet":
        x = torch.randn(2, 3, 32, 32)
        return calibrated(build("efficientnet_b0").features[:3], x), x, None
    return models.small(name)


@pytest.mark.parametrize(
    ("name", "arch", "expected"),
    [
        ("image_decoder", "sm_90", {"moments", "upsampling", "shortcut"}),
        ("wan_decoder", "sm_80", {"padding", "upsampling", "add"}),
        ("hifigan", "sm_80", {"leaky_relu", "div", "tanh"}),
        ("dynunet", "sm_80", {"moments", "cat"}),
        ("unet", "sm_80", {"upsampling", "cat", "batch norm"}),
        ("split_blocks", "sm_80", {"cat", "silu", "add"}),
        ("efficientnet", "sm_80", {"moments", "sigmoid"}),
    ],
)
def test_the_error_is_within_twice_eagers(name, arch, expected):
    model, x, method = small(name)
    model = model.eval().half()
    exact = copy.deepcopy(model).double()

    def run(module, input):
        return next(tensors_in(getattr(module, method or "forward")(input))).cpu().double()

    with few_sms(4, arch=arch) as device, torch.no_grad():
        fused = cc.fuse(model.to(device), x.half().to(device), method=method)
        assert expected <= {step for one in fused.report.fused for step in one.steps}
        larger = torch.cat([x, torch.randn_like(x)], 1 if name == "hifigan" else -1)
        for input in (x.half(), larger[:1].half()):
            with cc.trace() as ran:
                found = run(fused, input.to(device))
            assert kernels(ran)
            wanted, eager = run(exact, input.double()), run(model, input.to(device))
            assert (found - wanted).norm() <= 2 * (eager - wanted).norm()


def test_the_tools_follow_a_fused_decoder():
    model, z, method = models.small("image_decoder")
    with few_sms(4, arch="sm_90") as device, torch.no_grad():
        model, z = model.eval().half().to(device), z.half().to(device)
        fused = cc.fuse(model, z, method=method)
        with cc.trace() as ran:
            fused.decode(z)
        assert set(cc.warmup(fused, z, method=method)) == set(kernels(ran))
        assert cc.explain(fused, z, method=method).launches == tuple(kernels(ran))
        comparison = cc.compare(fused, z, method=method)
    assert comparison.ok, comparison
    results = {layer.name: [one.result for one in layer.checks] for layer in comparison.layers}
    assert results["decoder.conv_in"] == ["output", "moments"]
    assert results["decoder.conv_norm_out"] == ["output"]


def test_a_fused_part_and_a_fused_whole_stand_in(tmp_path):
    transformers, image = pytest.importorskip("transformers"), pytest.importorskip("PIL.Image")
    vae, z, _ = models.small("image_decoder")
    with torch.no_grad():
        expected = vae.eval().decode(z).sample
    vae.decoder = cc.fuse(vae.decoder, z)
    vae.save_pretrained(tmp_path)
    for each in (vae, type(vae).from_pretrained(tmp_path)):
        torch.testing.assert_close(each.decode(z).sample, expected, rtol=1e-4, atol=1e-4)

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    model = transformers.ResNetForImageClassification(config).eval()
    fused = cc.fuse(model, kwargs={"pixel_values": torch.randn(1, 3, 32, 32)})
    assert (fused.config.depths, fused.device, fused.dtype) == ([1, 1], model.device, model.dtype)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 40})
        ours, theirs = (
            transformers.pipeline(
                "image-classification", one, image_processor=processor, device="cpu"
            )(image.effect_noise((48, 48), 50).convert("RGB").point(lambda _: 99))
            for one in (fused, model)
        )
    assert ours[0]["score"] == pytest.approx(theirs[0]["score"], rel=1e-4)
