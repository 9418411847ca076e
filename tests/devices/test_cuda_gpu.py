"""What only a real GPU can show: streams, graphs and several devices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cutlass_conv as cc
from cutlass_conv.devices.cuda import CudaDevice, driver_version
from tests.devices.layer import assert_exact, operands, step
from tests.standin.probe import IM2COL, STATIC_SHARED, TILED, load_probe, probe_launch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error::cutlass_conv.errors.FallbackWarning"),
]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def run_probe(device, maps=(), **changes):
    values = torch.arange(128, dtype=torch.int32, device="cuda:0")
    out = torch.zeros(132, dtype=torch.int32, device="cuda:0")
    run = load_probe(device).prepare(probe_launch(maps, **changes))
    run((values.data_ptr(), out.data_ptr()), torch.cuda.current_stream().cuda_stream)
    return values, out


def assert_probe_ran(values, out):
    assert torch.equal(out[4:], values.view(2, 64).flip(1).flatten() + 7)


def test_the_device_is_the_one_that_torch_sees():
    info, seen = CudaDevice(0).info, torch.cuda.get_device_properties(0)
    assert (info.name, info.sm_count) == (seen.name, seen.multi_processor_count)
    assert info.arch.shared_per_block == seen.shared_memory_per_block_optin
    assert float(driver_version()) >= 12


def test_a_block_may_have_all_the_shared_memory():
    device = CudaDevice(0)
    most = device.info.arch.shared_per_block - STATIC_SHARED
    assert_probe_ran(*run_probe(device, shared_bytes=most))


def test_a_cluster_launch_with_tensor_maps():
    device = CudaDevice(0)
    if device.info.arch.number < 90:
        pytest.skip("needs sm_90 or later")
    maps = [device.encode(TILED), device.encode(IM2COL)]
    assert_probe_ran(*run_probe(device, maps, cluster=(2, 1, 1)))


def test_a_kernel_may_first_load_during_capture():
    device, graph = CudaDevice(0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensors = run_probe(device)
    graph.replay()
    assert_probe_ran(*tensors)


def test_work_waits_its_turn_on_a_side_stream():
    tensors, fresh = operands(device="cuda"), operands(seed=1, device="cuda")
    step(tensors)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cc.strict():
        # A kernel on any other stream would run during the sleep, and read the old values.
        torch.cuda._sleep(200_000_000)
        for tensor, values in zip(tensors, fresh, strict=True):
            tensor.copy_(values)
        results = step(tensors)
    torch.cuda.synchronize()
    assert_exact(results, fresh)


def test_a_captured_step_replays_on_new_values():
    tensors, graph = operands(device="cuda"), torch.cuda.CUDAGraph()
    step(tensors)
    with cc.strict(), torch.cuda.graph(graph):
        results = step(tensors)
    for seed in (1, 2):
        for tensor, values in zip(tensors, operands(seed), strict=True):
            tensor.copy_(values)
        graph.replay()
        assert_exact(results, tensors)


def test_a_fresh_thread_gets_a_context():
    tensors = operands(device="cuda")
    with ThreadPoolExecutor(1) as pool:
        assert_exact(pool.submit(step, tensors).result(), tensors)


@two_gpus
def test_a_tensor_on_another_gpu_runs_there_and_leaves_the_current_one():
    tensors = operands(device="cuda:1")
    with torch.cuda.device(0), cc.strict():
        results = step(tensors)
        assert torch.cuda.current_device() == 0
    assert {result.device.index for result in results} == {1}
    assert_exact(results, tensors)


@two_gpus
def test_data_parallel():
    tensors = input, weight, bias, gradient = operands(device="cuda:0")
    layer = cc.CutlassConv2d(16, 24, (3, 2), padding=1, device="cuda:0", dtype=torch.half)
    layer.load_state_dict({"weight": weight, "bias": bias})
    input = input.detach().requires_grad_()
    output = torch.nn.DataParallel(layer, device_ids=[0, 1])(input)
    output.backward(gradient)
    assert_exact([output, input.grad, layer.weight.grad, layer.bias.grad], tensors)
