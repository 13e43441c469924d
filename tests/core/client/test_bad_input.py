"""Bad input gets an ArcticError that names the value and the remedy, and changes nothing."""

import math

import numpy as np
import pytest
import torch

from arctic_core import ArcticRLClientConfig, ConfigError, InputError, ModelError, PPOLoss, Sample, StateError
from tests.support import reference
from tests.support.tiny_models import VOCAB_SIZE


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampling_gpu": 1}, "Unknown key 'sampling_gpu'.*Did you mean 'sampling_gpus'"),
        (
            {"optimizer": {"weight_deca": 0}},
            "optimizer: Unknown key 'weight_deca'.*Did you mean 'weight_decay'",
        ),
        ({"optimizer": {"lr": math.nan}}, "lr=nan.*finite"),
        ({"optimizer": {"schedule": "cosine"}}, "needs total_steps"),
        ({"backend": "onprm"}, "Unknown backend 'onprm'. Did you mean 'onprem'"),
        ({"comm_protocol": "grpc"}, "Unknown comm_protocol 'grpc'. Choose from: http, inprocess, ray"),
        ({"dtype": "fp8"}, "dtype='fp8'.*'bfloat16'"),
        ({"training_gpus": -1}, "training_gpus=-1"),
        ({"training_gpus": 2, "comm_protocol": "inprocess"}, "training_gpus=2.*Use .ray."),
        ({"training_gpus": 0, "sampling_gpus": 0}, "all 0. Set at least one"),
        ({"max_seq_len": 5000}, "max_seq_len=5000 is over the 1024 positions.*Lower it"),
        ({"backend_options": {"region": "x"}}, "takes no backend_options"),
    ],
)
def test_bad_settings(settings, message, make_client):
    with pytest.raises(ConfigError, match=message):
        make_client(**settings)


def test_a_missing_model(make_client, tmp_path):
    with pytest.raises(ConfigError, match="needs 'model_name'"):
        ArcticRLClientConfig()
    for folder in (tmp_path, tmp_path / "absent"):
        with pytest.raises(ModelError, match=f"model_name='{folder}'. Give the Hugging Face id or folder"):
            make_client(folder)


def test_the_local_backend_warns_and_becomes_onprem():
    with pytest.warns(FutureWarning, match='use backend="onprem"') as caught:
        assert ArcticRLClientConfig(model_name="m", backend="local").backend == "onprem"
    assert caught[0].filename == __file__


def ppo(client, token_ids=(4, 5, 6), **changes):
    ones = [1] * len(token_ids)
    bad = Sample(token_ids, **{"advantages": ones, "old_logprobs": ones} | changes)
    return client.fwd_bwd([*reference.grouped_samples(), bad])


BAD_CALLS = [
    (
        lambda c: ppo(c, advantages=[1, 2]),
        "advantages has 2 entries but token_ids has 3. Give one entry per token",
    ),
    (lambda c: ppo(c, loss_mask=[0, 1]), "loss_mask has 2 entries"),
    (lambda c: ppo(c, loss_mask=[1, 1, 1]), r"loss_mask\[0\] is 1.*Set it to 0"),
    (lambda c: ppo(c, loss_mask=[0, 0.5, 1]), r"loss_mask\[1\] is 0.5.*Use weights="),
    (lambda c: ppo(c, advantages=[0, 1, math.nan]), r"advantages\[2\] is nan.*Give a finite value"),
    (lambda c: ppo(c, old_logprobs=[0, 1e300, 0]), r"old_logprobs\[1\] is inf"),
    (lambda c: ppo(c, advantages=0.5), "advantages must be a flat sequence of numbers, got 0.5"),
    (
        lambda c: ppo(c, [4, VOCAB_SIZE]),
        rf"samples\[6\] has token id {VOCAB_SIZE} at position 1.*own tokenizer",
    ),
    (lambda c: ppo(c, [4, -100]), "token id -100"),
    (lambda c: ppo(c, [4, 5.5]), "integer token ids"),
    (lambda c: ppo(c, [[4, 5], [6]]), "flat sequence"),
    (lambda c: ppo(c, [4] * 65), "65 tokens, over max_seq_len=64. Shorten it or raise max_seq_len"),
    (lambda c: c.fwd_bwd(Sample([4, 5])), "Wrap it in a list"),
    (lambda c: c.fwd_bwd([{"token_ids": [4]}]), r"samples\[0\] is a dict"),
    (
        lambda c: c.fwd_bwd([], loss="dpo"),
        "Unknown loss 'dpo'. Choose from: cross_entropy, ppo. .*a function",
    ),
    (lambda c: c.fwd_bwd([Sample([4, 5])], loss="linear_outputs"), "Pass the function itself"),
    (lambda c: c.generate([[4]], {"logprobs": 5}), "logprobs=5 is not a setting.*Leave it out"),
    (lambda c: c.fwd_bwd([], loss=PPOLoss), "such as PPOLoss()"),
    (lambda c: c.fwd_bwd([], loss=PPOLoss(clip_hi=1)), "Did you mean 'clip_high'"),
    (lambda c: c.fwd_no_grad([], temperature=0), "temperature=0 must be above 0"),
    (lambda c: c.step(learning_rate=math.inf), "learning_rate=inf"),
    (lambda c: c.generate(["hello"]), r"prompts\[0\] is text.*Tokenize it"),
    (lambda c: c.generate([4, 5]), r"prompts\[0\] must be a flat sequence"),
    (lambda c: c.generate([[]]), r"prompts\[0\] is empty"),
    (lambda c: c.generate([[4], [999]]), r"prompts\[1\] has token id 999"),
    (lambda c: c.generate([[4] * 60], {"max_tokens": 5}), "over max_seq_len=64.*lower max_tokens"),
    (lambda c: c.generate([[4]], {"max_token": 5}), "Did you mean 'max_tokens'"),
    (lambda c: c.generate([[4]], {"top_p": 0}), "top_p=0"),
    (lambda c: c.generate([[4]], {"n": 10**9}), "n=1000000000"),
    (lambda c: c.generate([[4]], {"min_tokens": 5, "max_tokens": 2}), "min_tokens=5 is over max_tokens=2"),
    (lambda c: c.generate([[4]], {"stop_token_ids": [999]}), r"stop_token_ids \[999\]"),
    (lambda c: c.save_checkpoint(""), "must name a folder"),
]


def test_bad_calls_leave_the_client_usable_with_its_state_intact(make_client):
    client, untouched = make_client(max_seq_len=64), make_client()
    client.fwd_bwd(reference.grouped_samples())
    for call, message in BAD_CALLS:
        with pytest.raises(InputError, match=message):
            call(client)
    assert client.step().result() == reference.train(untouched, 1)
    reference.assert_same_state(reference.saved_state(client), reference.saved_state(untouched))
    assert (
        client.generate([[4]], {"max_tokens": 9}).result()
        == untouched.generate([[4]], {"max_tokens": 9}).result()
    )


@pytest.mark.parametrize(
    ("role", "call"),
    [
        ("log_prob", lambda c: c.fwd_no_grad([], reference_model=True)),
        ("log_prob", lambda c: c.log_probs([[4]], [[5]])),
        ("log_prob", lambda c: c.sleep_log_prob()),
        ("sampling", lambda c: c.generate([[4]])),
        ("sampling", lambda c: c.sync_weights()),
        ("training", lambda c: c.fwd_bwd([])),
        ("training", lambda c: c.save_checkpoint()),
    ],
)
def test_an_op_on_a_role_with_no_job(role, call, make_client):
    client = make_client(**{f"{role}_gpus": 0})
    with pytest.raises(StateError, match=f"needs a {role} job.*Create the client with {role}_gpus=1"):
        call(client)
    assert (client.generate([[4]], {"max_tokens": 2}) if role == "training" else client.fwd_bwd([])).result()


def test_tensors_and_arrays_of_any_numeric_type_are_accepted():
    advantages = torch.tensor([0, 0.5], dtype=torch.bfloat16, requires_grad=True)
    sample = Sample(torch.tensor([4, 5], dtype=torch.int32), np.array([0.0, 1.0]), advantages, (0, -1))
    assert [sample.token_ids.tolist(), sample.loss_mask.tolist()] == [[4, 5], [False, True]]
    assert [sample.advantages.tolist(), sample.old_logprobs.tolist()] == [[0, 0.5], [0, -1]]
