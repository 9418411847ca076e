"""Runs a kernel's PTX on the host, and checks it more strictly than a GPU would."""

from cutlass_conv.devices.simulator.device import Counters, Simulator

__all__ = ["Counters", "Simulator"]
