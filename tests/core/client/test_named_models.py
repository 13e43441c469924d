"""Models beside the policy, against transformers' own classes run one row at a time."""

import dataclasses

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from arctic_core import (
    ArcticRLClientConfig,
    ConfigError,
    InputError,
    Loss,
    ModelError,
    StateError,
    UnsupportedError,
    create_arctic_rl_client,
)
from tests.support import reference

pytestmark = pytest.mark.usefixtures("quick_polls")

SAMPLES = [
    dataclasses.replace(sample, columns={"returns": np.linspace(-1, 1, len(sample))})
    for sample in reference.grouped_samples()
]
CRITIC = {"critic": {"head": "value", "trained": True}}


class ValueLoss(Loss):
    name = "value"

    @property
    def required_fields(self):
        return ("returns",)

    @property
    def required_outputs(self):
        return ("values",)

    def token_terms(self, inputs):
        return (inputs["values"] - inputs["returns"]).square(), {}


def value_function(samples, values):
    pairs = zip(samples, values, strict=True)
    return torch.cat([(own - row.columns["returns"])[row.loss_mask] for row, own in pairs]).square().mean()


def naive_values(critic):
    """A token's value is that of the state before it."""
    rows = [critic(torch.tensor(sample.token_ids.tolist())[None]).logits[0, :, 0] for sample in SAMPLES]
    return [
        row.roll(1) * torch.tensor(sample.loss_mask.tolist())
        for row, sample in zip(rows, SAMPLES, strict=True)
    ]


def assert_close(found, expected):
    np.testing.assert_allclose(np.concatenate(found), torch.cat(expected).detach(), atol=2e-5)


def check_critic(critic, folder):
    naive = AutoModelForTokenClassification.from_pretrained(
        critic.export_hf(folder).result().path, attn_implementation="eager"
    ).eval()
    assert_close(critic.fwd_no_grad(SAMPLES).result().outputs["values"], naive_values(naive))
    loss = value_function(SAMPLES, naive_values(naive))
    expected = reference.gradient_of(loss, naive)
    for kind in (ValueLoss(), value_function):
        assert critic.fwd_bwd(SAMPLES, kind).result().loss == pytest.approx(loss.item(), rel=1e-5)
        reference.assert_same_gradient(reference.take_gradient(critic), expected)


@pytest.fixture(params=["inprocess", "own_server"])
def where(request):
    return request.getfixturevalue("own_server").settings() if request.param == "own_server" else {}


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2"])
def test_a_critic_has_transformers_values_and_gradient(architecture, make_client, tiny_model, tmp_path):
    critic = make_client(tiny_model(architecture), sampling_gpus=0, models=CRITIC).model("critic")
    assert critic.capabilities.shares_prompts
    check_critic(critic, tmp_path / "critic")


def test_a_critic_trains_on_our_server(own_server, make_client, tmp_path):
    check_critic(make_client(models=CRITIC, **own_server.settings()).model("critic"), tmp_path / "critic")


def test_a_critic_with_an_adapter_and_no_bias_exports_what_it_has_learnt(where, make_client, tmp_path):
    own = {"lora": {"rank": 2}, "head_bias": False, "head_init_std": 0}
    critic = make_client(models={"critic": CRITIC["critic"] | own}, **where).model("critic")
    assert not np.concatenate(critic.fwd_no_grad(SAMPLES).result().outputs["values"]).any()
    for step in range(2):  # an export leaves the model as it was
        critic.fwd_bwd(SAMPLES, ValueLoss())
        assert critic.step().result().grad_norm > 0
        exported = critic.export_hf(tmp_path / str(step)).result().path
    naive = AutoModelForTokenClassification.from_pretrained(exported).eval()
    assert naive.score.weight.any()
    assert not naive.score.bias.any()
    assert_close(critic.fwd_no_grad(SAMPLES).result().outputs["values"], naive_values(naive))
    with pytest.raises(InputError, match="would lack the value head"):
        critic.export_hf(tmp_path / "adapter", adapter_only=True)


def test_each_model_steps_saves_and_fails_by_itself(where, make_client, tmp_path):
    client = make_client(models=CRITIC, keep_checkpoints=1, **where)
    critic, policy = client.model("critic"), reference.saved_state(client)
    client.fwd_bwd(SAMPLES, lambda *_: 1 / 0)
    critic.fwd_bwd(SAMPLES, ValueLoss())
    assert critic.step().result().global_step == 1
    with pytest.raises(StateError, match="earlier fwd_bwd failed"):
        client.step().result()
    reference.assert_same_state(reference.saved_state(client), policy)

    saved, trained = critic.save_checkpoint().result(), reference.saved_state(critic)
    assert saved.path.startswith(str(tmp_path / "checkpoints" / "critic"))
    client.save_checkpoint().result()
    client.shutdown()
    later = make_client(models=CRITIC, **where)
    assert [each.load_checkpoint().result().global_step for each in (later, later.model("critic"))] == [0, 1]
    reference.assert_same_state(reference.saved_state(later.model("critic")), trained)
    with create_arctic_rl_client(later.reconnect_config()) as attached:
        reference.assert_same_state(reference.saved_state(attached.model("critic")), trained)


def test_an_error_saves_every_trained_model(make_client, tmp_path):
    client = make_client(models=CRITIC)
    client.model("critic").fwd_bwd(SAMPLES, ValueLoss())
    client.model("critic").step().result()
    with pytest.raises(ZeroDivisionError), client:
        raise ZeroDivisionError
    assert len(list(tmp_path.glob("checkpoints/critic/step_1-rescued-*"))) == 1


@pytest.mark.parametrize("backend", ["inprocess", "own_server", "cortex_server"])
def test_a_teacher_and_a_reference_of_their_own(backend, request, make_client, tiny_model):
    where = {} if backend == "inprocess" else request.getfixturevalue(backend).settings()
    folders = {"teacher": tiny_model("gemma2"), "reference": tiny_model("gpt2")}
    client = make_client(models={name: {"model_name": each} for name, each in folders.items()}, **where)
    found = {
        "teacher": client.model("teacher").fwd_no_grad(SAMPLES),
        "reference": client.fwd_no_grad(SAMPLES, reference_model=True),
    }
    for name, scores in found.items():
        naive = reference.load(folders[name])
        expected = [reference.logprobs(naive, row.token_ids.tolist()) * row.loss_mask for row in SAMPLES]
        assert_close(scores.result().logprobs, expected)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_saved_classifier_gives_its_reward_at_the_last_token(
    architecture, make_client, tiny_model, tmp_path
):
    naive = AutoModelForSequenceClassification.from_pretrained(tiny_model(architecture), num_labels=1).eval()
    naive.score.weight.data.normal_(generator=torch.Generator().manual_seed(0))
    naive.save_pretrained(tmp_path / "judge")
    client = make_client(
        sampling_gpus=0, models={"judge": {"model_name": tmp_path / "judge", "head": "reward"}}
    )
    rewards = client.model("judge").fwd_no_grad(SAMPLES).result().outputs["rewards"]
    expected = [naive(torch.tensor(row.token_ids.tolist())[None]).logits[0] for row in SAMPLES]
    assert_close([row[-1:] for row in rewards], expected)


@pytest.mark.parametrize("stored_as", ["value_head", "v_head.summary"])
def test_a_head_that_another_trainer_saved_is_used(stored_as, make_client, tiny_model, tmp_path):
    reference.load(tiny_model()).save_pretrained(tmp_path / "critic")
    tensors = load_file(file := tmp_path / "critic" / "model.safetensors")
    head = {
        f"{stored_as}.weight": torch.zeros(1, len(tensors["model.norm.weight"])),
        f"{stored_as}.bias": torch.ones(1),
    }
    save_file(tensors | head, file, {"format": "pt"})
    critic = make_client(tmp_path / "critic", head="value", sampling_gpus=0)
    values = critic.fwd_no_grad(SAMPLES).result().outputs["values"]
    assert_close(values, [torch.tensor(row.loss_mask.tolist()).float() for row in SAMPLES])


def test_a_frozen_model_gets_no_random_head(make_client):
    with pytest.raises(ModelError, match="has no reward head"):
        make_client(models={"judge": {"head": "reward"}})


def test_cortex_refuses_a_critic_before_any_job_exists(cortex_server, make_client):
    before = len(cortex_server.board.jobs)
    with pytest.raises(UnsupportedError, match="value or reward head"):
        make_client(models=CRITIC, **cortex_server.settings())
    assert len(cortex_server.board.jobs) == before


def test_what_a_model_cannot_do_is_refused_at_the_call(make_client):
    client = make_client(sampling_gpus=0, models=CRITIC | {"teacher": {}})
    for error, message, call in [
        (InputError, "Did you mean 'critic'", lambda: client.model("crittic")),
        (StateError, "'teacher' is frozen", lambda: client.model("teacher").fwd_bwd(SAMPLES)),
        (InputError, r"head='value' has \['values'\]", lambda: client.model("critic").fwd_bwd(SAMPLES)),
        (InputError, "head='lm' has", lambda: client.fwd_bwd(SAMPLES, ValueLoss())),
        (InputError, "no temperature", lambda: client.model("critic").fwd_no_grad(SAMPLES, 0.5)),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"models": {"../up": {}}}, "a model's name"),
        ({"models": {"training": {}}}, "a model's name"),
        ({"models": {"teacher": {"optimizer": {"lr": 1}}}}, "trained=True"),
        ({"models": {"reference": {}}, "log_prob_gpus": 1}, "Keep one"),
        (
            {"models": {"critic": CRITIC["critic"] | {"lora": {"rank": 2, "adapter_path": "a"}}}},
            "nor have lora",
        ),
        ({"head": "value"}, "neither sample"),
    ],
)
def test_settings_that_do_not_fit_together_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        ArcticRLClientConfig(model_name="m", **settings)
