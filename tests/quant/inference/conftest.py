import pytest
import torch

import cutlass_conv as cc
from cutlass_conv.ops.context import binding_for
from tests.quant.inference.oracle import FP8, INT8


@pytest.fixture(params=[INT8, FP8], ids=["int8", "fp8"])
def dtype(request, device):
    """Each type, on a device that has it."""
    if request.param is INT8:
        yield INT8
    elif device.type == "cpu":
        with cc.simulate("sm_89"):
            yield FP8
    elif binding_for(torch.empty(0, device=device)).device.info.arch.number >= 89:
        yield FP8
    else:
        pytest.skip("this GPU has no fp8")
