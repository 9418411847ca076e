from cutlass_conv.generator.arch import Arch
from cutlass_conv.generator.spec import KernelSpec
from cutlass_conv.problem import DType, Pass


def hopper_kernels(arch: Arch, dtype: DType, kind: Pass) -> tuple[KernelSpec, ...]:
    return ()
