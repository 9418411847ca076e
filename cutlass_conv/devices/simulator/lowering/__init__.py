"""What each PTX instruction means, in operations of the runtime."""

# Importing a module enters its rules in the table.
from cutlass_conv.devices.simulator.lowering import (  # noqa: F401
    arithmetic,
    bulk,
    conversion,
    matrix,
    memory,
    synchronization,
)
from cutlass_conv.devices.simulator.lowering.rules import lower

__all__ = ["lower"]
