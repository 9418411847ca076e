"""A new pickle holds only stable import paths and keys, so that renaming cannot break it.

Whatever is listed here is a promise: add to the lists, and serve a name that moves in `compat.py`.
"""

import io
import pickle
import pickletools
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cutlass_conv as cc
from cutlass_conv import pickling, quant
from tests.release import models, more_models
from tests.release.more_models import X
from tests.release.test_stored import FILES

GLOBALS = {
    "nn.classes": "new_converted",
    "nn.fusion.parts": "Holder",
    "nn.fusion.layer": "FusedLayer",
    "nn.fusion.model": "FusedModule FusionState new_fused",
    "nn.fusion.recorded": "RecordedModule",
    "nn.fusion.program": "Program Shortcut call_kept unpack",
    "nn.fusion.report": "FusionReport",
    "nn.fusion.runtime": "conv2d_same convolve fold is_nhwc",
    "nn.modules": "CutlassConv1d CutlassConv2d CutlassConvTranspose2d",
    "nn.pinning": "Pin PinnedCall leave_pin",
    "ops.functional": "conv1d conv2d conv_transpose2d",
    "ops.layers": "ReplacedMethod",
    "quant.conversion": "new_quantized",
    "quant.formats": "BlockFormat DynamicFixedPoint FixedPoint FloatFormat ScaledInteger",
    "quant.custom": "Function Table",
    "quant.inference.layers": "FloatConv1d FloatConv2d FloatConv3d "
    "NarrowConv1d NarrowConv2d NarrowConv3d",
    "quant.modules": "QuantConv2d QuantConvTranspose2d QuantLinear Quantizer",
    "quant.precision": "Precision",
}
KEYS = {
    "every object": "cutlass_conv version",
    "converted": "op old_strides moved layer function",
    "pin": "kernels function",
    "precision": "precision counts replica_counts known_stages agreed_stages first_scales",
    "Precision": "input weight product partial_sum accumulator output grad chunk order "
    "mask_saturated",
    "formats": "bits frac_bits rounding overflow max_overflow_rate signed step exp_bits man_bits "
    "infinities nans bias element block scale",
    "Table": "rows columns peak packed",
    "Function": "expression constants format",
    "Quantizer": "dim",
    "int8": "ranged_at border float_dtype channels_last cutlass_conv_skipped",
    "FusedModule": "_fusion report changing folds scalars program cuda_graph fused unfused kept",
    "FusedLayer": "window groups in_channels epilogue packing",
    "Program": "source modules objects structure owner module programs settings",
}
TORCH_MODULES = nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(1, 1)
TORCH_ATTRIBUTES = {"forward"}.union(*map(vars, TORCH_MODULES))


class OwnSetState(nn.Conv2d):
    def __setstate__(self, state):
        vars(self).update(state)


def with_replaced_forward():
    layer = cc.convert(nn.Conv2d(8, 8, 1).half())
    layer.forward = torch.relu
    return layer


def with_every_kind_of_stage():
    pair = quant.ScaledInteger(2, 0.75)
    table = quant.Precision(input=pair, weight=pair, product=quant.Table(torch.eye(4)))
    model = nn.Sequential(nn.ConvTranspose2d(8, 8, 1), nn.Linear(X.shape[3], 2))
    model.append(quant.Quantizer(quant.Function(lambda y: y, quant.MXFP4)))
    return cc.convert(model.half(), precision={"0": table, "1": table})


KINDS = {name: lambda make=make: make(0) for name, make in models.KINDS.items()} | {
    "mixed": more_models.mixed,
    "graphed": more_models.graphed,
    "held": lambda: cc.fuse(nn.Conv2d(8, 8, 1).half(), X),
    "recorded": lambda: torch.load(FILES / "more.models.pt", weights_only=False)["mixed"][0],
    "user op": lambda: cc.convert(nn.Conv2d(8, 8, 1).half(), op=F.conv2d),
    "replaced forward": with_replaced_forward,
    "every kind of stage": with_every_kind_of_stage,
    "own setstate": lambda: cc.convert(
        OwnSetState(8, 8, 1).half(), precision=quant.Precision(input=quant.FixedPoint(2, 0))
    ),
}


def unstable_parts(model):
    """The import paths, attribute names and sentences in its pickle that are not listed above."""
    found, names = set(), set()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return 0 if isinstance(value, torch.Tensor) else None

        def reducer_override(self, value):
            is_ours = type(value).__module__.startswith("cutlass_conv")
            if is_ours or isinstance(value, nn.Module):
                _, _, state, *_ = *value.__reduce_ex__(2), None
                names.update(state or (), (state or {}).get("cutlass_conv", ()))
            return NotImplemented

    Pickler(file := io.BytesIO(), protocol=2).dump(model)
    for opcode, argument, _ in pickletools.genops(file.getvalue()):
        if opcode.name == "GLOBAL" and argument.startswith("cutlass_conv."):
            module, name = argument.removeprefix("cutlass_conv.").split()
            if name not in GLOBALS.get(module, "").split():
                found.add(f"{module}.{name}")
        elif opcode.name == "BINUNICODE" and re.fullmatch(r"\S+( \S+){2,}", argument):
            found.add(argument)
    return found | (names - TORCH_ATTRIBUTES - set(" ".join(KEYS.values()).split()))


@pytest.mark.parametrize("name", KINDS)
def test_a_pickle_holds_nothing_private_and_loads(name):
    model = KINDS[name]()
    assert unstable_parts(model) == set()
    loaded = pickle.loads(pickle.dumps(model))
    assert torch.equal(loaded(X), model(X))
    for old, new in zip(model.modules(), loaded.modules(), strict=True):
        assert (type(old), vars(old).keys()) == (type(new), vars(new).keys())
    assert getattr(loaded, "report", None) == getattr(model, "report", None)
    assert quant.calibration_report(loaded) == quant.calibration_report(model)


def test_private_names_and_sentences_are_noticed():
    model = models.fused(0)
    model._secret = "it is a sentence", model.report.fused[0]
    expected = {"_secret", "it is a sentence", "nn.fusion.report.Fusion", "steps"}
    assert unstable_parts(model) == expected


@pytest.mark.parametrize("name", KINDS)
def test_a_later_version_is_refused(name, monkeypatch):
    model = KINDS[name]()
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "PICKLE_VERSION", 4)
        data = pickle.dumps(model)
    with pytest.raises(RuntimeError, match=r"pickled in format 4.*upgrade cutlass_conv"):
        pickle.loads(data)
