"""Builds that take a second, for processes that need no torch. As a script, it makes some.

`python -m tests.deployment.building COUNT [NVCC]` waits for a line of input, and then prints the
checksum of each cubin.
"""

import signal
import sys
from dataclasses import dataclass
from pathlib import Path

from cutlass_conv.generator import toolchain
from cutlass_conv.generator.arch import ARCHS
from cutlass_conv.generator.build import build
from cutlass_conv.generator.bundle import file_digest
from cutlass_conv.generator.progress import in_parallel
from cutlass_conv.generator.spec import KernelSpec


@dataclass(frozen=True)
class Small(KernelSpec):
    name: str = "small0"
    family = "small"
    threads = 32

    def source(self):
        entry = f'extern "C" __global__ void {self.name}(P a) {{ *a.p = 1; }}'
        return f"struct P {{ int* p; }};\n{entry}\n"


def cubin_digest(spec=None):
    return file_digest(build(spec or Small(), ARCHS["sm_80"]).cubin)


def main(count, nvcc=None):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    if nvcc:
        fake = toolchain.Compiler(Path(nvcc), toolchain.find_nvcc().version)
        toolchain.find_nvcc = lambda _: fake
    print("ready", flush=True)
    sys.stdin.readline()
    print(*in_parallel(cubin_digest, [Small(f"small{i}") for i in range(int(count))], jobs=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
