"""What the package raises and warns of. Bad input raises PyTorch's own exception types instead."""


class UnsupportedError(RuntimeError):
    """No kernel of ours can do the work, and handing it to PyTorch is not allowed."""


class ToolchainError(RuntimeError):
    """A compiler is missing or cannot target the architecture."""


class CompileError(RuntimeError):
    """A compiler rejected a kernel."""


class DeviceError(RuntimeError):
    """A device cannot be used, or refused a load or a launch."""


class SimulatorError(DeviceError):
    """The simulator caught a fault in a kernel, or met an instruction that it lacks."""


class FallbackWarning(UserWarning):
    """PyTorch ran a convolution that was meant for our kernels."""
