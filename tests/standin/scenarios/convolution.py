"""Convolutions on CPU tensors, sent through the planner and the CUDA device to the stand-in."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import cutlass_conv as cc
from cutlass_conv.devices.base import Device
from cutlass_conv.devices.cuda import CudaDevice
from cutlass_conv.devices.simulator import Simulator
from cutlass_conv.ops.context import bind
from tests.devices.layer import assert_exact, operands, step
from tests.standin.driver import CAPTURABLE
from tests.standin.relay import RelayDevice
from tests.support import integers

pytestmark = pytest.mark.filterwarnings("error")


class Watched(Device):
    """Notes each launch that a device is asked for, and its addresses."""

    def __init__(self, device):
        self.device, self.info, self.sent = device, device.info, []

    def encode(self, tensor_map):
        return self.device.encode(tensor_map)

    def load(self, build):
        kernel = self.device.load(build)

        def prepare(launch):
            run = kernel.prepare(launch)

            def noted(bases, stream):
                self.sent.append((build.name, launch, tuple(bases)))
                run(bases, stream)

            return noted

        return SimpleNamespace(build=build, prepare=prepare)


def test_the_driver_receives_what_the_simulator_would_and_the_results_are_exact(driver):
    tensors = operands()
    gpu = Watched(RelayDevice(driver, 0))
    simulator = Watched(Simulator(gpu.info.arch))
    for device in (gpu, simulator):
        with bind(device, lambda: 0), cc.strict():
            assert_exact(step(tensors), tensors)
    assert len(driver.launches) >= 4
    for got, (*_, bases), (name, launch, _) in zip(
        driver.launches, gpu.sent, simulator.sent, strict=True
    ):
        assert (got.kernel, got.grid, got.cluster) == (name, launch.grid, launch.cluster)
        assert (got.threads, got.shared_bytes) == (launch.threads, launch.shared_bytes)
        assert got.params == launch.params_at(bases)


def test_forward_and_backward_each_use_the_stream_of_the_moment(driver):
    *leaves, gradient = operands()
    leaves = [leaf.requires_grad_() for leaf in leaves]
    first, second = driver.stream(0), driver.stream(0)
    stream = None
    with bind(CudaDevice(0), lambda: stream):
        for forward, backward in [(0, first), (first, second), (second, 0)]:
            stream = forward
            output = cc.conv2d(*leaves, padding=1)
            assert {got.stream for got in driver.launches} == {forward}
            driver.calls.clear()
            stream = backward
            output.backward(gradient)
            assert {got.stream for got in driver.launches} == {backward}
            driver.calls.clear()


def test_backward_on_a_fresh_thread_gets_its_forwards_context(driver):
    tensors = operands()
    leaves = [leaf.detach().requires_grad_() for leaf in tensors[:3]]
    with driver.use(0), bind(RelayDevice(driver, 0), lambda: 0):
        output = cc.conv2d(*leaves, padding=1)
    driver.calls.clear()
    with ThreadPoolExecutor(1) as pool:
        gradients = pool.submit(torch.autograd.grad, output, leaves, tensors[3]).result()
        assert pool.submit(lambda: driver.current).result() == -1
    assert_exact([output, *gradients], tensors)
    assert {got.context for got in driver.launches} == {0}
    assert threading.get_ident() not in {got.thread for got in driver.launches}


def test_a_step_can_be_captured_cold_and_a_warm_one_only_launches(driver):
    stream = driver.stream(0)
    with bind(CudaDevice(0), lambda: stream), cc.strict(), driver.capture():
        step(operands())
        cold = [got.kernel for got in driver.launches]
        assert len(driver.named("cuModuleLoadData")) == len(set(cold)) > 0
        driver.calls.clear()
        step(operands(seed=1))
    assert [got.kernel for got in driver.launches] == cold
    assert {call.name for call in driver.calls} <= CAPTURABLE


def test_two_gpus_on_four_threads_keep_their_own_modules_and_streams(driver):
    # Alike, so that nothing but the device tells their plans apart.
    driver.set_gpu(1, 80)
    devices = [RelayDevice(driver, index) for index in (0, 1)]
    start = threading.Barrier(4)

    def replica(number):
        index, tensors = number % 2, operands(seed=number)
        stream = driver.stream(index)
        with bind(devices[index], lambda: stream), cc.strict():
            start.wait(60)
            for _ in range(2):
                assert_exact(step(tensors), tensors)
        return threading.get_ident(), index, stream

    with ThreadPoolExecutor(4) as pool:
        expected = set(pool.map(replica, range(4)))
    assert {(got.thread, got.context, got.stream) for got in driver.launches} == expected
    loaded = [(call.context, call.kernel) for call in driver.named("cuModuleGetFunction")]
    assert sorted(loaded) == sorted({(got.context, got.kernel) for got in driver.launches})


def test_replicas_of_one_module_run_on_two_gpus_at_once(driver):
    """`DataParallel` needs CUDA tensors, so this takes its steps: replicate, apply, reduce."""
    layer = cc.CutlassConv2d(8, 16, 3, bias=False).half()
    layer.weight.data, batch = integers(16, 8, 3, 3), integers(4, 8, 5, 6)
    devices = [RelayDevice(driver, index) for index in (0, 1)]

    def apply(index):
        replica = layer._replicate_for_data_parallel()
        replica.weight, replica.bias = layer.weight.clone(), None
        with bind(devices[index]), cc.strict():
            return replica(batch.chunk(2)[index])

    with ThreadPoolExecutor(2) as pool:
        torch.cat(list(pool.map(apply, (0, 1)))).sum().backward()
    expected = torch.nn.grad.conv2d_weight(batch.float(), (16, 8, 3, 3), torch.ones(4, 16, 3, 4))
    assert torch.equal(layer.weight.grad, expected.half())
    for kind in ("fprop", "wgrad"):
        assert sorted(got.context for got in driver.launches if kind in got.kernel) == [0, 1]


def test_any_failed_launch_raises_and_pytorch_does_not_step_in(driver):
    tensors = operands()
    with bind(RelayDevice(driver, 0), lambda: 0), cc.trace() as seen:
        step(tensors)
        for place in range(len(driver.launches)):
            driver.fail("cuLaunchKernelEx", "CUDA_ERROR_LAUNCH_FAILED", after=place)
            with pytest.raises(cc.DeviceError, match=r"cuda:0.*CUDA_ERROR_LAUNCH_FAILED"):
                step(tensors)
        assert_exact(step(tensors), tensors)
    assert seen.launches
    assert not seen.fallbacks


def test_a_failed_load_raises_and_is_tried_again(driver):
    tensors = operands()
    driver.fail("cuModuleLoadData", "CUDA_ERROR_OUT_OF_MEMORY")
    with bind(RelayDevice(driver, 0), lambda: 0):
        with pytest.raises(cc.DeviceError, match=r"CUDA_ERROR_OUT_OF_MEMORY.*empty_cache"):
            step(tensors)
        with cc.strict():
            assert_exact(step(tensors), tensors)
