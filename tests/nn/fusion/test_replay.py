"""A mock graph runs the captured function again into the same tensors, as a real one would."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import cutlass_conv as cc
from cutlass_conv.nn.fusion import fuse, replay
from tests.nn.fusion.support import Net, assert_same, block, images
from tests.nn.fusion.test_python import (
    on_size,
    on_values,
    with_a_counter,
    with_python_random,
    with_the_last_input,
)
from tests.nn.fusion.wirings import accumulated_into_the_input


@pytest.fixture
def captures(monkeypatch):
    replays = []

    def capture(run, stream):
        result, index = run(), len(replays)
        replays.append(0)

        def again():
            replays[index] += 1
            for old, new in zip(tree_leaves(result), tree_leaves(run()), strict=True):
                old.copy_(new)

        return again, result

    monkeypatch.setattr(replay, "stream_for", lambda tensors: "stream")
    monkeypatch.setattr(replay, "capture", capture)
    return replays


@pytest.mark.parametrize("wiring", [accumulated_into_the_input, on_size])
def test_one_capture_for_each_shape(wiring, captures):
    model = Net(wiring, inner=block())
    fused = fuse(model, images(), cuda_graph=True)
    with torch.inference_mode():
        fused(images())
    for batch in (2, 1, 2):
        assert_same(fused, model, images(batch, 8, 6, 5))
    assert captures == [3, 1]


def test_a_result_outlives_the_next_call(captures):
    model, x = block(), images()
    fused = fuse(model, x, cuda_graph=True)
    first, _ = fused(x), fused(-x)
    torch.testing.assert_close(first, model(x))
    assert captures == [2]


def test_graphs_go_when_weights_may_move_and_when_there_are_too_many(captures):
    fused, x = fuse(block(), images(), cuda_graph=True), images()
    fused(x)
    copy.deepcopy(fused)(x)
    fused.float()(x)
    fused.load_state_dict(fused.state_dict(), assign=True)
    fused(x)
    assert captures == [1] * 4
    for width in range(6, 15):
        fused(images(1, 8, 2, width))
        fused(x)
    fused(images(1, 8, 2, 6))
    assert captures[3:] == [10] + [1] * 10


def test_no_graph_outlives_the_constants_that_it_reads(captures):
    fused, x = fuse(block(), images(), cuda_graph=True), images()
    fused(x)
    fused.bn.running_mean.add_(1)
    fused(images(1, 8, 4, 4))  # which folds it again
    fused(x)
    assert captures == [1, 1, 1]


def test_tools_see_the_calls_themselves(captures):
    fused, x = fuse(block(), images(), cuda_graph=True), images()
    with cc.trace() as ran:
        fused(x)
    assert len(ran.fallbacks) == len(cc.explain(fused, x).layers) == 2
    assert not captures


def test_cpu_tensors_need_no_graph():
    model = block()
    assert_same(fuse(model, images(), cuda_graph=True), model, images())


def test_python_code_that_a_replay_would_skip_is_refused():
    with pytest.raises(ValueError, match=r"skip the Python code of \(model\)"):
        fuse(Net(on_values, inner=block()), images(), cuda_graph=True)
    for wiring in (with_python_random, with_a_counter, with_the_last_input):
        with pytest.raises(ValueError, match=r"skip the Python code of \(model\)"):
            fuse(Net(wiring, inner=block()), images(), cuda_graph=True)
    model = block()
    model.a.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"of a \(it has hooks"):
        fuse(model, images(), cuda_graph=True)


@pytest.mark.gpu
def test_a_real_graph_gives_the_same_bits():
    model, x = block().cuda().half(), images().cuda().half()
    plain, graphed = fuse(model, x), fuse(model, x, cuda_graph=True)
    inputs = [images(batch, 8, 6, 5).cuda().half() for batch in (2, 2, 3, 2)]
    with cc.strict():
        results = [graphed(each) for each in inputs]
        assert all(map(torch.equal, results, map(plain, inputs)))
    assert len(graphed._fusion.graph_cache._graphs) == 2
