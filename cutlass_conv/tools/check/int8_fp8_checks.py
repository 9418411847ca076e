"""Running one int8 or fp8 kernel in every way that it can be launched, on sums that are exact."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.dispatch import records
from cutlass_conv.generator.arch import Arch
from cutlass_conv.generator.spec import KernelSpec
from cutlass_conv.kernels import registry
from cutlass_conv.kernels.common.cases import Case
from cutlass_conv.kernels.common.functor import EpilogueSpec
from cutlass_conv.kernels.int8_fp8.epilogue import functor_of
from cutlass_conv.kernels.movement.spec import CopySpec
from cutlass_conv.ops.context import override, strict, trace
from cutlass_conv.ops.operator import Call
from cutlass_conv.planning.request import Options, Task
from cutlass_conv.problem import DType, Pass, output_extent
from cutlass_conv.quant.inference import QUANTIZED_CONVOLUTION_STEP as STEP
from cutlass_conv.quant.inference.encoding import ENCODINGS, Encoding, pack

_CASES = registry.FAMILIES["int8_fp8"].cases
_RESIDUAL_BLOCK = "1;fma t0 t1 y;relu v0;mul v1 t2;return v2"
# The general build has a path for each size of element, with its channels last or not.
_FLOATS = (torch.float16, True), (torch.bfloat16, False), (torch.float32, True)


def is_int8_fp8(spec: KernelSpec) -> bool:
    return spec.family == "int8_fp8" or spec == CopySpec(1)


def int8_fp8_examples(arch: Arch) -> list[KernelSpec]:
    """Builds that stand for the steps of fused graphs: a residual block's last, in each type."""
    found = list[KernelSpec]()
    for encoding in ENCODINGS:
        for spec in registry.catalogue(arch, [encoding.kernel_type], [Pass.FPROP], [2])[:1]:
            assert isinstance(spec, EpilogueSpec)
            task = _task(_residual_block(_CASES[0], encoding, torch.device("cpu")), arch)
            found.append(replace(spec, functor=functor_of(task)))
    return found


def int8_fp8_failures(
    spec: KernelSpec, device: torch.device, info: DeviceInfo, few_sms: int
) -> Iterator[list[str]]:
    """For each call that launches the kernel, a line if its result is wrong."""
    for case, call in _calls(spec, device):
        for options in _ways(spec, _task(call, info.arch), info, few_sms):
            with override(options), strict(), trace() as ran:
                plan = STEP.plan(info, *call)
                if isinstance(plan, str) or spec.name not in (one.name for one in plan.kernels):
                    continue
                call.out.fill_(-99)
                STEP.op(*call)
            wanted = STEP.reference(call)[0].to(call.out.dtype)
            wrong = int((call.out.float() != wanted.float()).sum())
            routes = "".join(f", by {name}" for _, name in options.routes)
            line = f"{wrong} values of {call.out.dtype} are wrong, for {case}{routes}"
            yield [f"{line}, on a grid of {ran.launches[-1].grid}"] * bool(wrong)


def _ways(spec: KernelSpec, task: Task, info: DeviceInfo, few_sms: int) -> Iterator[Options]:
    if not isinstance(spec, EpilogueSpec):
        yield Options()
        return
    for sm_count in (info.sm_count, few_sms):
        for route in registry.routes(task, replace(info, sm_count=sm_count)):
            if route.kernel == spec.general:
                chosen = frozenset({(records.task_key(task), route.name)})
                yield Options(routes=chosen, sm_count=sm_count)


def _task(call: Call, arch: Arch) -> Task:
    return STEP.tasks(arch, call, ())[0]


def _calls(spec: KernelSpec, device: torch.device) -> Iterator[tuple[Case, Call]]:
    dtype = getattr(spec, "dtype", DType.S8)
    encoding = next(one for one in ENCODINGS if one.kernel_type is dtype)
    if not isinstance(spec, EpilogueSpec):
        # One convolution kernel will do for a quantization or a copy: that of the narrow layers.
        case = replace(_CASES[0], weight=(24, *_CASES[0].weight[1:]))
        for like in _FLOATS if spec.family == "int8_fp8" else [(encoding.dtype, False)]:
            yield case, (call := _plain(case, encoding, device, like, _FLOATS[0]))
            yield case, call._replace(input_offset=torch.tensor(1.5, device=device))
    elif spec.functor:
        yield from ((case, _residual_block(case, encoding, device)) for case in _CASES)
    else:
        for case, like in product(_CASES, _FLOATS):
            yield case, _plain(case, encoding, device, _FLOATS[0], like)


def _residual_block(case: Case, encoding: Encoding, device: torch.device) -> Call:
    call = _plain(case, encoding, device, (encoding.dtype, True), (encoding.dtype, True))
    residual = _integers(call.out.shape, encoding.dtype, True, device, reach=100)
    half, two = torch.tensor([0.5, 2], device=device)
    return call._replace(expression=_RESIDUAL_BLOCK, operand0=residual, operand1=half, operand2=two)


def _plain(
    case: Case,
    encoding: Encoding,
    device: torch.device,
    input: tuple[torch.dtype, bool],
    output: tuple[torch.dtype, bool],
) -> Call:
    """`input` and `output` are a type, and whether the channels are last."""
    k, _, *taps = case.weight
    window = zip(case.input[2:], taps, case.stride, case.padding, case.dilation, strict=True)
    sides = [output_extent(size, r, stride, 2 * pad, step) for size, r, stride, pad, step in window]
    weight = _integers(case.weight, encoding.dtype, True, device).view(encoding.storage)
    vector = _integers((1, k), torch.float32, True, device)[0]
    given = {
        "input": _integers(case.input, *input, device),
        "codes": pack(weight, case.groups),
        "input_scale": torch.tensor(0.5, device=device),
        "scale": vector.exp2(),
        "bias": vector.flip(0),
        "out": _integers((case.input[0], k, *sides), *output, device),
        **{name: list(getattr(case, name)) for name in ("stride", "padding", "dilation")},
        "extra_padding": [0] * case.rank,
        "groups": case.groups,
        "activation": "none",
        "negative_slope": 0.0,
        "expression": "",
        "constants": [],
        "target": "",
    }
    return STEP.named(*map(given.get, STEP.named._fields))


def _integers(
    shape: tuple[int, ...], dtype: torch.dtype, is_last: bool, device: torch.device, reach: int = 2
) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    size = shape[0], *shape[2:], shape[1]
    values = torch.randint(-reach, reach + 1, size, generator=generator).movedim(-1, 1)
    return (values if is_last else values.contiguous()).to(device, dtype)
