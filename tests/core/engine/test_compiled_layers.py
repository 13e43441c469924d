"""Compiled decoder layers: the same results, from few graphs, beside everything else that wraps a layer."""

from functools import partial

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from arctic_core.engine.loading.lora import adapter_off
from arctic_core.engine.model.compiled_layers import compile_layers
from arctic_core.engine.model.saved_tensors import recomputing
from arctic_core.engine.model.tree_attention import TreeAttention
from tests.core.engine import packed_rows
from tests.support import reference

pytestmark = packed_rows.COMPILER_WARNINGS

# Before and after attention, in the layer and in its attention module.
GRAPHS_PER_LAYER = 4


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def row_of(length):
    return [np.array(reference.tokens(np.random.default_rng(length), length))]


def loss_of(model, length):
    return packed_rows.shared_distributions(model, row_of(length), TreeAttention)[:, 5].sum()


def with_adapter(model):
    torch.manual_seed(0)
    peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    )
    model.enable_input_require_grads()  # or the first layer would take graphs of its own, and time
    return model


def checkpointed(forward, *arguments, **keywords):
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)


def with_cheap_activations_dropped(forward, *arguments, **keywords):
    with recomputing():
        return forward(*arguments, **keywords)


def test_layers_with_windows_and_experts_share_a_few_graphs_for_all_token_counts(tiny_model):
    folder, counter, counts = tiny_model("gpt_oss", num_hidden_layers=6), CompileCounter(), set()
    model, naive = packed_rows.load(folder), reference.load(folder)
    compile_layers(model, counter)
    for length in (32, 8, 4, 2, 1, 48, 77, 130):  # the first is the model's width
        packed_rows.assert_matches_reference(model, naive, row_of(length), TreeAttention)
        counts.add(counter.frame_count)
    assert counts == {counter.frame_count}
    assert GRAPHS_PER_LAYER <= counter.frame_count <= 2 * GRAPHS_PER_LAYER  # for two kinds of layer


def test_passes_of_two_sizes_go_backward_together_under_recomputation(tiny_model):
    counter = CompileCounterWithBackend("aot_eager")  # which saves activations as Inductor would
    model, plain = packed_rows.load(tiny_model()), packed_rows.load(tiny_model())
    undo = compile_layers(model, counter)
    for layer, wrap in zip(model.model.layers, (checkpointed, with_cheap_activations_dropped), strict=True):
        layer.forward = partial(wrap, layer.forward)
    found, expected = (
        reference.gradient_of(loss_of(each, 32) + loss_of(each, 11), each) for each in (model, plain)
    )
    reference.assert_same_gradient(found, expected)
    assert counter.frame_count == GRAPHS_PER_LAYER

    undo()
    with torch.no_grad():  # which would need new graphs
        assert torch.equal(loss_of(model, 9), loss_of(plain, 9))
    assert counter.frame_count == GRAPHS_PER_LAYER


def test_sharded_layers_follow_their_adapter_on_and_off(tiny_model, mesh):
    counter = CompileCounter()
    model, plain = (with_adapter(packed_rows.load(tiny_model())) for _ in range(2))
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    compile_layers(model, counter)
    for length in (12, 19):
        losses = [loss_of(each, length) for each in (model, plain)]
        found, expected = map(reference.gradient_of, losses, (model, plain))
        reference.assert_same_gradient({name: each.to_local() for name, each in found.items()}, expected)
        with adapter_off(model), adapter_off(plain):
            without = loss_of(model, length)
            torch.testing.assert_close(without, loss_of(plain, length))
        assert not torch.allclose(without, losses[0])
    assert GRAPHS_PER_LAYER < counter.frame_count <= 2 * GRAPHS_PER_LAYER


def test_undoing_leaves_no_trace(tiny_model):
    model = packed_rows.load(tiny_model("gpt_oss"))
    earlier = model.model.layers[0].forward = partial(model.model.layers[0].forward)
    compile_layers(model, "eager")()
    assert [vars(part)["forward"] for part in model.modules() if "forward" in vars(part)] == [earlier]
