from dataclasses import replace

import pytest
import torch
from torch import nn

import cutlass_conv as cc
from cutlass_conv.tools.bench import models
from cutlass_conv.tools.bench.harness import cases_of
from cutlass_conv.tools.bench.networks import NETWORKS, Layer
from cutlass_conv.tools.bench.selection import Selection, select
from tests.libraries.models import full_size


@pytest.mark.parametrize("name", [name for name, network in NETWORKS.items() if network.build])
def test_the_table_is_torchvisions(name):
    network, seen = NETWORKS[name], {}

    def note(conv, inputs, output):
        sides = inputs[0].shape[2:], conv.kernel_size, conv.stride, conv.padding, conv.dilation
        assert all(rows == columns for rows, columns in sides)
        layer = Layer(conv.in_channels, conv.out_channels, *(s[0] for s in sides), conv.groups)
        seen[layer] = output.numel() * conv.weight[0].numel()

    with torch.device("meta"):
        model, size = network.build().eval(), network.layers[0].size
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                module.register_forward_hook(note)
        model(torch.empty(2, 3, size, size))
    assert [(layer, layer.macs(2)) for layer in network.layers] == list(seen.items())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wan_decoder", "dynunet", "hifigan"])
def test_the_layers_of_other_ranks_are_their_libraries(name):
    with torch.device("meta"):
        model, x, method = full_size(name)
    cc.convert(model)
    with torch.no_grad():
        calls = [one.call["arguments"] for one in cc.explain(model, x, method=method).passes]
    keys = "stride", "padding", "dilation"
    real = {
        (*c["input"]["size"][1:], *c["weight"]["size"], *(c[key][0] for key in keys)) for c in calls
    }
    listed = {(*one.input, *one.weight, *one[4:7]) for one in NETWORKS[name].layers}
    assert listed <= real


def test_a_full_run_has_each_distinct_layer_once_under_a_name_of_its_own():
    layers = {layer for network in NETWORKS.values() for layer in network.layers}
    assert len({str(layer) for layer in layers}) == len(layers)
    labels = [case.label for case in cases_of(Selection())]
    # Two batches and two layouts, but Wan's layers have one batch. Transposed ones do not fuse.
    passes = {layer: 3 if layer.transposed else 4 for layer in layers}
    each = 2 * sum(passes.values()) - sum(map(passes.get, NETWORKS["wan_decoder"].layers))
    assert len(set(labels)) == len(labels) == 2 * (each + 2 * 2 * 6) + 2 * 2 + 2 * 2  # decoders
    assert labels[0].networks == "resnet50 resnext50"


def test_quick_covers_the_targets_first_and_gives_way_to_options():
    cases = cases_of(select(quick=True))
    assert [case.label.suite for case in cases[:70]] == ["layers"] * 69 + ["inference"]
    assert cases[69].contestants == ("cutlass_fused", "cutlass", "cudnn", "compile")
    assert cases[-1].contestants == ("cutlass", "cudnn")
    other = select(quick=True, networks=["vgg16,deeplabv3"], compile=False, minutes=2)
    assert [network.name for network in other.networks] == ["vgg16", "deeplabv3"]
    assert (other.compiled, other.seconds, other.batches) == ((), 120, (128,))


@pytest.mark.parametrize("name", ["mobilenet_v2", "convnext_tiny"])
def test_a_models_output_shows_a_fault_in_one_layer(name):
    """As torchvision initialises these two, no layer has an effect that fp16 could see."""
    network, cpu = NETWORKS[name], torch.device("cpu")
    network = replace(network, layers=(network.layers[0]._replace(size=64),))
    model, x = models.sound_model(network, cpu), models.images(network, 1, cpu, seed=1)
    before = models.inference(model)(x)
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    convolutions[len(convolutions) // 2].weight.data.neg_()
    assert before.std() > 0.01
    assert (models.inference(model)(x) - before).norm() > 0.02 * before.norm()
