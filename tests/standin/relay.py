"""A CUDA device whose launches also happen: the simulator runs what the stand-in received."""

import struct
from dataclasses import fields, replace
from functools import cache

from cutlass_conv.devices.base import TENSOR_MAP_BYTES, Device, Kernel, TensorMap
from cutlass_conv.devices.cuda import CudaDevice
from cutlass_conv.devices.simulator import Simulator


def received_map(call):
    """The arguments of a recorded call to an encoder."""
    return TensorMap(**{f.name: getattr(call, f.name, None) for f in fields(TensorMap)})


class RelayDevice(Device):
    """Only the list of buffers, which no driver sees, reaches the simulator by another way."""

    def __init__(self, driver, index):
        self.driver, self.cuda = driver, CudaDevice(index)
        self.info = self.cuda.info
        self.simulator = Simulator(self.info.arch, sm_count=self.info.sm_count)
        self._encoded = {}

    def load(self, build):
        return _RelayKernel(self, build)

    def encode(self, tensor_map):
        encoded = self.cuda.encode(tensor_map)
        self._encoded[self.driver.last_call.serial] = received_map(self.driver.last_call)
        return encoded

    def for_simulator(self, params, tensor_maps):
        """The parameters, with each of the stand-in's tensor maps in the simulator's form."""
        params = bytearray(params)
        for at in tensor_maps:
            address, _, serial = struct.unpack_from("3Q", params, at.position)
            encoded = self.simulator.encode(replace(self._encoded[serial], address=address))
            params[at.position : at.position + TENSOR_MAP_BYTES] = encoded
        return bytes(params)


class _RelayKernel(Kernel):
    def __init__(self, device, build):
        self.build, self._device, self._kernel = build, device, device.cuda.load(build)
        self._simulated = cache(lambda: device.simulator.load(build))

    def prepare(self, launch):
        send = self._kernel.prepare(launch)

        def run(bases, stream):
            send(bases, stream)
            got = self._device.driver.last_call
            received = replace(
                launch,
                grid=got.grid,
                cluster=got.cluster,
                threads=got.threads,
                shared_bytes=got.shared_bytes,
                params=self._device.for_simulator(got.params, launch.tensor_maps),
                pointers=(),
                tensor_maps=(),
            )
            self._simulated().prepare(received)(bases, 0)

        return run
