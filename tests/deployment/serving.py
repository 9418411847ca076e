"""A server with no compiler. As a script, it prints the kernels that it launched, as JSON."""

import json
import os
import sys
from pathlib import Path

# The bundle is made for the first. At the second, a free planner takes a wider tile.
EXAMPLE, UNSEEN = (1, 3, 16, 16), (54, 3, 16, 16)


def model():
    """Its weights are small integers, so that every sum is exact."""
    import torch
    from torch import nn

    import cutlass_conv as cc

    layers = nn.Sequential(nn.Conv2d(3, 64, 1), nn.Conv2d(64, 128, 3, padding=1))
    for parameter in layers.parameters():
        parameter.data = torch.randint(-1, 2, parameter.shape).half()
    return cc.convert(layers, channels_last=True)


def remove_compilers():
    from cutlass_conv.generator import toolchain

    def refuse(event, args):
        assert event != "subprocess.Popen", args

    toolchain._nvcc_candidates = tuple
    toolchain.shutil.which = lambda *_: None
    sys.modules["cutlass_library"] = None
    sys.addaudithook(refuse)


def launched(network, shape):
    import torch
    from torch.nn import functional as F

    import cutlass_conv as cc

    expected = x = torch.randint(-1, 2, shape).half()
    for layer in network:
        weight, bias = layer.weight.float(), layer.bias.float()
        expected = F.conv2d(expected.float(), weight, bias, padding=layer.padding)
    with cc.strict(), cc.trace() as ran:
        assert torch.equal(network(x), expected.half())
    return sorted({str(launch.ptx) for launch in ran.launches})


def main(cache):
    from tests.standin.driver import Driver

    driver = Driver()  # the last thing that needs a compiler, and before torch looks for a driver

    import pytest
    import torch

    import cutlass_conv as cc
    from cutlass_conv.devices.cuda import CudaDevice
    from cutlass_conv.ops.context import bind
    from tests.standin.relay import RelayDevice

    torch.manual_seed(0)
    torch.set_num_threads(1)
    network = model().requires_grad_(False)
    os.environ["CUTLASS_CONV_CACHE"] = cache
    remove_compilers()

    with cc.simulate("sm_80"):
        found = {"simulator": launched(network, EXAMPLE)}
    with bind(RelayDevice(driver, 0)):
        found["cuda"] = launched(network, UNSEEN)
    found["received"] = sorted({launch.kernel for launch in driver.launches})
    maps = Path("/proc/self/maps").read_text().splitlines()
    libraries = {line.split(maxsplit=5)[-1] for line in maps}
    found["libraries"] = [path for path in libraries if path.endswith(("/host.so", "simulator.so"))]

    driver.reset(version=12080)
    with pytest.raises(cc.DeviceError, match=r"CUDA 12\.8.*for the bundle.*Update the driver"):
        CudaDevice(0)
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
