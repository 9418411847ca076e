"""Two real processes over gloo. Each runs the simulator on half of the batch."""

import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel

import cutlass_conv as cc
from cutlass_conv.nn.fusion import backend, backend_report
from cutlass_conv.nn.fusion.report import Obstacle
from tests.nn.fusion.trainees import residual_network
from tests.support import integers, kernels


def model_and_batch():
    """All values are small integers, so gradients are exact however the batch is divided."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 8, 3, stride=2), nn.Conv2d(8, 8, 1))
    for parameter in model.parameters():
        parameter.data.copy_(torch.randint(-1, 2, parameter.shape))
    x = integers(4, 4, 16, 16, dtype=torch.float32)
    return model, x.contiguous(memory_format=torch.channels_last)


class SharedBatchNorm(nn.SyncBatchNorm):
    """PyTorch's own shares statistics on GPUs only. Like it, this breaks Dynamo's graph."""

    @torch.compiler.disable
    def forward(self, x):
        whole = torch.cat(all_gather(x.contiguous()))
        weights = self.running_mean, self.running_var, self.weight, self.bias
        return nn.functional.batch_norm(whole, *weights, True).chunk(2)[distributed.get_rank()]


NORMS = {"batch": nn.BatchNorm2d, "shared": SharedBatchNorm}


def network_and_batch(norm):
    torch.manual_seed(0)
    model = residual_network(norm).insert(4, nn.Dropout(1e-12))  # which only draws numbers
    return model.double(), torch.randn(8, 8, 14, 12).double()


def fused_step(name, rank):
    """Small buckets, so that Dynamo cuts the graph for each."""
    model, x = network_and_batch(NORMS[name])
    x = x.chunk(2)[rank]
    reasons = {one.why for one in backend_report(model, x).unfused}
    torch.compiler.reset()
    distributed._DEFAULT_FIRST_BUCKET_BYTES = 20_000
    with mock.patch.object(DistributedDataParallel, "_passing_sync_batchnorm_handle"):  # GPUs only
        wrapped = DistributedDataParallel(cc.convert(model), bucket_cap_mb=0.03)
    with cc.simulate(), cc.strict(), cc.trace() as ran:
        torch.compile(wrapped, backend=backend)(x).sin().sum().backward()
    return [p.grad for p in model.parameters()], list(model.buffers()), kernels(ran), reasons


def worker(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group(
        "gloo", (folder / "store").as_uri(), timedelta(minutes=20), world_size=2, rank=rank
    )
    results = {}
    for name in ("ddp", "fully_shard"):
        model, x = model_and_batch()
        cc.convert(model)
        if name == "ddp":
            wrapped = DistributedDataParallel(model)
        else:
            wrapped = fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        with (
            cc.simulate(),
            cc.strict(),
            cc.trace() as ran,
            warnings.catch_warnings(record=True) as w,
        ):
            warnings.simplefilter("always")
            (2 * wrapped(x.chunk(2)[rank]).sum()).backward()
        grads = [p.grad if name == "ddp" else p.grad.full_tensor() for p in model.parameters()]
        results[name] = grads, kernels(ran), [str(warning.message) for warning in w]
    results["fused"] = {name: fused_step(name, rank) for name in NORMS}
    torch.save(results, folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.spawn(worker, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "fully_shard"])
def test_gradients_equal_one_processs(ranks, name):
    model, x = model_and_batch()
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    for results in ranks:
        grads, names, warned = results[name]
        assert sum("wgrad" in kernel for kernel in names) == 3
        assert all(map(torch.equal, grads, expected))
        assert not [message for message in warned if "strides" in message]


@pytest.mark.slow
def test_a_fused_step_matches_float64(ranks):
    halves = []
    for rank in range(2):
        model, x = network_and_batch(nn.BatchNorm2d)
        halves.append(torch.autograd.grad(model(x.chunk(2)[rank]).sin().sum(), model.parameters()))
        _, buffers, names, reasons = ranks[rank]["fused"]["batch"]
        torch.testing.assert_close(buffers, list(model.buffers()))
        norms = sum(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
        assert names.count("merge_moments_f64") > norms / 2  # a cut may part one from its layer
        assert Obstacle.SYNCHRONIZED not in reasons
    for results in ranks:
        torch.testing.assert_close(
            results["fused"]["batch"][0], [(a + b) / 2 for a, b in zip(*halves, strict=True)]
        )


@pytest.mark.slow
def test_a_norm_that_shares_its_statistics_stays_right_and_is_reported(ranks):
    model, x = network_and_batch(nn.BatchNorm2d)
    expected = torch.autograd.grad(model(x).sin().sum() / 2, model.parameters())
    for results in ranks:
        grads, *_, reasons = results["fused"]["shared"]
        torch.testing.assert_close(grads, expected)
        assert Obstacle.SYNCHRONIZED in reasons


def test_a_1x1_weight_gradient_has_the_parameters_strides(device):
    x = integers(2, 4, 16, 16, device=device).contiguous(memory_format=torch.channels_last)
    for strides in ((4, 1, 1, 1), (4, 1, 4, 4)):
        w = integers(16, device=device).as_strided((4, 4, 1, 1), strides).requires_grad_()
        assert torch.autograd.grad(cc.conv2d(x, w).sum(), w)[0].stride() == strides
