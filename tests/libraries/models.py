"""Image, video, volume and audio models, most from their own libraries, with random weights.

Each function gives a model, its input, and the method to call.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional as F


def full_size(name):
    diffusers, monai, transformers = _libraries()
    if name == "wan_decoder":
        return diffusers.AutoencoderKLWan(), torch.empty(1, 16, 2, 60, 104), "decode"
    if name == "cogvideox_decoder":
        return diffusers.AutoencoderKLCogVideoX(), torch.empty(1, 16, 2, 60, 90), "decode"
    if name == "dynunet":
        model = monai.networks.nets.DynUNet(3, 1, 3, [3] * 5, [1, 2, 2, 2, 2], [2] * 4)
        return model, torch.empty(2, 1, 128, 128, 128), None
    if name == "hifigan":
        model = transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig())
        return model, torch.empty(1, 512, 80), None
    with torch.device("cpu"):  # its padding is computed from tensors
        model = transformers.EncodecModel(transformers.EncodecConfig())
        return model.decoder, torch.zeros(1, 128, 8), None


def _block(c, k, activation, taps=3):
    return nn.Sequential(nn.Conv2d(c, k, taps, padding=taps // 2), nn.BatchNorm2d(k), activation())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle = _block(8, 8, nn.ReLU), _block(8, 16, nn.ReLU)
        self.up = _block(24, 8, nn.ReLU)

    def forward(self, x):
        skip = self.down(x)
        low = self.middle(F.max_pool2d(skip, 2))
        return self.up(torch.cat([F.interpolate(low, skip.shape[2:]), skip], 1))


class SplitBlocks(nn.Module):
    """What detectors are made of: a split, a residual after the activation, pools, and cats."""

    def __init__(self):
        super().__init__()
        self.first, self.inner = _block(8, 16, nn.SiLU, 1), _block(8, 8, nn.SiLU)
        self.last, self.head = _block(24, 8, nn.SiLU, 1), _block(16, 8, nn.SiLU, 1)

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        y = self.last(torch.cat([*parts, parts[1] + self.inner(parts[1])], 1))
        return self.head(torch.cat([y, F.max_pool2d(y, 5, 1, 2)], 1))


def small(name):
    diffusers, monai, transformers = _libraries()
    if name in ("unet", "split_blocks"):
        return UNet() if name == "unet" else SplitBlocks(), torch.randn(2, 8, 10, 12), None
    if name == "image_decoder":
        kinds = {
            "down_block_types": ["DownEncoderBlock2D"] * 2,
            "up_block_types": ["UpDecoderBlock2D"] * 2,
        }
        model = diffusers.AutoencoderKL(block_out_channels=(16, 32), norm_num_groups=4, **kinds)
        return model, torch.randn(2, 4, 5, 6), "decode"
    if name == "wan_decoder":
        model = diffusers.AutoencoderKLWan(
            base_dim=8, z_dim=4, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[True]
        )
        return model, torch.randn(1, 4, 2, 4, 5), "decode"
    if name == "dynunet":
        levels = [3, 3, 3], [1, 2, (1, 2, 2)], [2, (1, 2, 2)], [8, 16, 24]
        model = monai.networks.nets.DynUNet(3, 1, 3, *levels, res_block=True)
        return model, torch.randn(2, 1, 4, 8, 12), None
    if name == "hifigan":
        config = transformers.SpeechT5HifiGanConfig(
            model_in_dim=16,
            upsample_initial_channel=32,
            upsample_rates=[4, 2],
            upsample_kernel_sizes=[8, 4],
            resblock_kernel_sizes=[3, 11],
            resblock_dilation_sizes=[[1, 3]] * 2,
            initializer_range=0.1,
        )
        return transformers.SpeechT5HifiGan(config), torch.randn(2, 12, 16), None
    if name == "encodec_decoder":
        config = transformers.EncodecConfig(hidden_size=16, num_filters=8, upsampling_ratios=[5, 2])
        return transformers.EncodecModel(config).decoder, torch.randn(2, 16, 9), None
    video = pytest.importorskip("torchvision.models.video")
    return video.r3d_18(), torch.randn(1, 3, 4, 16, 16), None


def _libraries():
    return map(pytest.importorskip, ("diffusers", "monai", "transformers"))
