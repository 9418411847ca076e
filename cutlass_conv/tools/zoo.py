"""Models and a photo for the command line. All of it needs the `demo` extra."""

from __future__ import annotations

import difflib
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_PATIENCE_SECONDS = 5


class MissingExtraError(ImportError):
    """A package of the `demo` extra is not installed."""


def _extra(module: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this command needs {error.name or module}: pip install '.[demo]' in the clone"
        ) from error


def named_model(name: str, device: str = "cpu") -> nn.Module:
    """One of torchvision's classifiers or segmentation models, with random weights."""
    models = _extra("torchvision.models")
    classifiers, segmenters = models.list_models(models), models.list_models(models.segmentation)
    if name not in classifiers + segmenters:
        close = difflib.get_close_matches(name, classifiers + segmenters) or ["resnet18"]
        raise ValueError(
            f"torchvision has no classifier or segmentation model called {name!r}: "
            f"try {', '.join(close)}"
        )
    options: dict[str, Any] = {"weights_backbone": None} if name in segmenters else {}
    if name in ("googlenet", "inception_v3"):
        options["init_weights"] = False  # they warn unless they are told
    with _OnMeta() if device == "meta" else torch.device(device):
        return models.get_model(name, weights=None, **options).to(device)


class _OnMeta(TorchFunctionMode):
    """Parameters start as `torch.empty`. RegNet reads the values of its other tensors."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs | {"device": "meta"} if func is torch.empty else kwargs))


def prepare(model: nn.Module, x: Tensor) -> None:
    """Put a random model in eval mode, with batch-norm statistics that keep it within fp16."""
    model.eval()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d) and not x.is_meta:
            layer.train().momentum = 1.0
    try:
        with torch.no_grad():
            # The last layers may see one pixel of each image, which is too few for a variance.
            model(torch.cat([x, torch.randn_like(x[:1].expand(3, -1, -1, -1))]))
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"the model cannot take an input of {list(x.shape)}: {error}") from error
    model.eval()


def pretrained_resnet(depth: int = 18) -> tuple[nn.Module, str | None]:
    """The model, and why its weights are random if they are."""
    model = named_model(f"resnet{depth}")
    weights = f"timm/resnet{depth}.a1_in1k", "model.safetensors"
    hub, safetensors = _extra("huggingface_hub"), _extra("safetensors.torch")
    try:
        if not isinstance(path := hub.try_to_load_from_cache(*weights), str):
            # A download retries for minutes, so one short request goes first.
            hub.get_hf_file_metadata(hub.hf_hub_url(*weights), timeout=_PATIENCE_SECONDS)
            path = hub.hf_hub_download(*weights)
    except Exception as error:  # the hub's HTTP client, and so its errors, change between releases
        return model, f"{weights[0]} could not be downloaded ({type(error).__name__})"
    model.load_state_dict(safetensors.load_file(path))
    return model, None


def photo() -> Tensor:
    """matplotlib's portrait of Grace Hopper, as a batch of one for an ImageNet classifier."""
    path = _extra("matplotlib.cbook").get_sample_data("grace_hopper.jpg", asfileobj=False)
    # As the pretrained weights were evaluated.
    bicubic = _extra("torchvision.transforms").InterpolationMode.BICUBIC
    preprocess = _imagenet().transforms(resize_size=235, interpolation=bicubic)
    with _extra("PIL.Image").open(path) as image:
        return preprocess(image.convert("RGB")).unsqueeze(0)


def labels() -> list[str]:
    return _imagenet().meta["categories"]


def _imagenet() -> Any:
    """Only a description: nothing is downloaded for it."""
    return _extra("torchvision.models").ResNet18_Weights.IMAGENET1K_V1
