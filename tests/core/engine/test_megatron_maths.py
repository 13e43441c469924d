"""Weight decay that spares vectors, and LoRA on fused projections, against torch's AdamW on a plain model."""

import peft
import pytest
import torch

from arctic_core import ConfigError
from tests.support import reference

ADAM = {"lr": 1e-2, "betas": (0.9, 0.999), "eps": 1e-4}
LORA = {"rank": 4, "alpha": 8, "fused": True, "init": "xavier"}


def train_plainly(model, groups, num_steps):
    optimizer = torch.optim.AdamW(groups, **ADAM)
    for step in range(num_steps):
        optimizer.zero_grad()
        reference.cross_entropy(model, reference.grouped_samples(step)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return float(norm)


def train(client, num_steps):
    for step in range(num_steps):
        client.fwd_bwd(reference.grouped_samples(step), "cross_entropy")
        norm = client.step().result().grad_norm
    return norm


@pytest.mark.parametrize("offload", [False, True])
def test_vectors_can_be_spared_from_weight_decay(offload, make_client, tiny_model):
    optimizer = ADAM | {"weight_decay": 2.0, "decay_vectors": False, "max_grad_norm": 0.1}
    client = make_client(optimizer=optimizer, sampling_gpus=0, offload_optimizer=offload)
    model = reference.load(tiny_model())
    groups = [
        {"params": [each for each in model.parameters() if each.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((1, 0.0), (2, 2.0))
    ]
    assert train(client, 2) == pytest.approx(train_plainly(model, groups, 2), rel=1e-4)
    found = reference.saved_state(client)
    for name, weight in model.named_parameters():
        torch.testing.assert_close(found[name], weight.detach(), atol=1e-4, rtol=0)


def test_fused_projections_train_as_one_matrix(make_client, tiny_model, tmp_path):
    optimizer = ADAM | {"max_grad_norm": 0.1}
    client = make_client(optimizer=optimizer, lora=LORA, sampling_gpus=0)
    client.export_hf(tmp_path, adapter_only=True).result()
    model = peft.PeftModel.from_pretrained(reference.load(tiny_model()), tmp_path, is_trainable=True)
    model = model.base_model.model
    for layer in model.model.layers:
        layer.self_attn.k_proj.lora_A = layer.self_attn.v_proj.lora_A = layer.self_attn.q_proj.lora_A
        layer.mlp.up_proj.lora_A = layer.mlp.gate_proj.lora_A
    trained = [each for each in model.parameters() if each.requires_grad]
    first = torch.cat([each.flatten() for each in trained if each.shape == (4, 32)])
    assert first.std().item() == pytest.approx((2 / (4 + 32)) ** 0.5, rel=0.1)

    expected_norm = train_plainly(model, [{"params": trained, "weight_decay": 0}], 3)
    assert train(client, 3) == pytest.approx(expected_norm, rel=1e-4)
    found = reference.saved_state(client)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight.requires_grad:
            torch.testing.assert_close(found[name], weight.detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"lora": LORA}, "lora.fused"),
        ({"optimizer": {"weight_decay": 0.1, "decay_vectors": False}}, "optimizer.decay_vectors"),
    ],
)
def test_cortex_has_neither(settings, key, make_client, cortex_server):
    with pytest.raises(ConfigError, match=key):
        make_client(**settings, **cortex_server.settings())
