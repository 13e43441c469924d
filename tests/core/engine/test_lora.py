"""LoRA on every backend, against peft on the naive reference model."""

import numpy as np
import peft
import pytest
import torch

from arctic_core import CheckpointError, ConfigError, InputError, UnsupportedError
from tests.support import reference

LORA = {"rank": 4, "alpha": 8}
SAMPLES = reference.grouped_samples(5)


@pytest.fixture(params=["inprocess", "own_server", "cortex_server"])
def backend(request, quick_polls):
    return {} if request.param == "inprocess" else request.getfixturevalue(request.param).settings()


def with_adapter(client, folder, base):
    client.export_hf(folder, adapter_only=True).result()
    return peft.PeftModel.from_pretrained(reference.load(base), folder, is_trainable=True).base_model.model


def assert_scores(found, model):
    for row, sample in zip(found.result().logprobs, SAMPLES, strict=True):
        expected = reference.logprobs(model, sample.token_ids).detach().numpy() * sample.loss_mask
        np.testing.assert_allclose(row, expected, atol=1e-4)


def test_gradient_sync_reference_and_exports_equal_pefts(backend, make_client, tiny_model, tmp_path):
    client = make_client(lora=LORA, log_prob_gpus=1, **backend)
    reference.train(client, 2)  # until the second factor has left zero, the first has no gradient
    model = with_adapter(client, tmp_path / "adapter", tiny_model())
    assert_scores(client.fwd_no_grad(SAMPLES, reference_model=True), reference.load(tiny_model()))
    assert_scores(client.fwd_no_grad(SAMPLES), model)

    client.fwd_bwd(SAMPLES, "cross_entropy")
    expected = reference.gradient_of(reference.cross_entropy(model, SAMPLES), model)
    reference.assert_same_gradient(reference.take_gradient(client), expected)
    assert all(".lora_" in name for name in reference.saved_state(client))

    client.sync_weights()
    (reply,) = client.generate([[5, 6, 7]], {"max_tokens": 8}).result()
    np.testing.assert_allclose(reply.logprobs, reference.reply_logprobs(model, [5, 6, 7], reply), atol=1e-4)

    client.export_hf(tmp_path / "merged").result()
    assert not list((tmp_path / "merged").glob("adapter*"))
    assert_scores(client.fwd_no_grad(SAMPLES), reference.load(tmp_path / "merged"))


def test_a_resumed_adapter_continues_as_the_unbroken_one_on_any_backend(backend, make_client):
    unbroken, first, second = make_client(lora=LORA), *(make_client(lora=LORA, **backend) for _ in range(2))
    reference.train(unbroken, 3)
    reference.train(first, 2)
    second.load_checkpoint(first.save_checkpoint().result().path)
    reference.train(second, 1, first=2)
    torch.testing.assert_close(*map(reference.saved_state, (unbroken, second)), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("targets", ["all-linear", ["lm_head"]])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_transposed_layers_and_a_tied_head_merge_exactly(targets, make_client, tiny_model, tmp_path):
    client = make_client(tiny_model("gpt2"), lora=LORA | {"target_modules": targets})
    reference.train(client, 2)
    assert client.capabilities.shares_prompts
    client.export_hf(tmp_path / "merged").result()
    assert_scores(client.fwd_no_grad(SAMPLES), reference.load(tmp_path / "merged"))


def test_training_can_start_from_a_saved_adapter(make_client, tiny_model, tmp_path):
    first = make_client(lora=LORA)
    reference.train(first, 2)
    model = with_adapter(first, tmp_path / "adapter", tiny_model())
    second = make_client(lora=LORA | {"adapter_path": tmp_path / "adapter"}, dtype="float32")
    assert_scores(second.fwd_no_grad(SAMPLES), model)
    assert second.weight_norm().result().in_sync
    with pytest.raises(ConfigError, match="does not have rank=2"):
        make_client(lora={"rank": 2, "adapter_path": tmp_path / "adapter"})


def test_under_bfloat16_the_adapter_stays_fp32(make_client):
    client = make_client(lora=LORA, dtype="bfloat16")
    assert reference.train(client, 2).grad_norm > 0
    client.sync_weights()
    assert client.weight_norm().result().in_sync
    assert {tensor.dtype for tensor in reference.saved_state(client).values()} == {torch.float32}


def test_what_does_not_fit_is_refused(make_client, cortex_server, own_server, tmp_path):
    with pytest.raises(ConfigError, match=r"\['v_porj'\], which match no layer"):
        make_client(lora=LORA | {"target_modules": ["q_proj", "v_porj"]})
    with pytest.raises(InputError, match="needs a client with lora"):
        make_client().export_hf(tmp_path / "out", adapter_only=True)
    saved = make_client(lora=LORA).save_checkpoint().result().path
    for lora, message in (
        (LORA | {"alpha": 9}, "has alpha=8"),
        ({"rank": 2}, "wrong shape"),
        (None, "missing"),
    ):
        with pytest.raises(CheckpointError, match=message):
            make_client(lora=lora).load_checkpoint(saved).result()
    with pytest.raises(ConfigError, match=r"lora\.init='gaussian'"):
        make_client(lora=LORA | {"init": "gaussian"}, **cortex_server.settings())
    with pytest.raises(ConfigError, match=r"cannot read lora\.adapter_path"):
        make_client(lora=LORA | {"adapter_path": tmp_path}, **own_server.settings())


def test_adam_settings_of_one_step(backend, make_client):
    changes = {"betas": (0.5, 0.6), "eps": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.1}
    client, configured = make_client(**backend), make_client(optimizer=changes)
    if "cortex" in backend:
        with pytest.raises(UnsupportedError, match="other Adam settings"):
            client.step(optimizer=changes)
        return
    for each in (client, configured, client, configured):
        each.fwd_bwd(SAMPLES)
        each.step(1e-2, optimizer=changes).result()
    torch.testing.assert_close(*map(reference.saved_state, (client, configured)))
