"""What a job on Cortex is created with: its model, its settings, its starting weights and its reference."""

import json

import numpy as np
import pytest

from arctic_core import (
    ArcticRLClientConfig,
    CheckpointError,
    ConfigError,
    Feature,
    ModelError,
    StateError,
    create_arctic_rl_client,
)
from arctic_core.server.job_config import JobSpec, plan_engines
from arctic_core.transports.http.job.job_spec import ModelFacts, job_body
from tests.support import reference
from tests.support.servers import PREFIX, serving

pytestmark = pytest.mark.usefixtures("quick_polls")

SAMPLES = reference.grouped_samples()
WEIGHTS_ALONE = {"training_config": {"load_optimizer_states": False}}


@pytest.fixture
def remote(make_client, cortex_server):
    def start(cortex=None, **settings):
        return make_client(
            backend="cortex", cortex={"base_url": cortex_server.url} | (cortex or {}), **settings
        )

    return start


@pytest.fixture
def blocks(tmp_path, cortex_server):
    """The sampler's and the trainer's blocks for a model of that shape, which the stand-in must accept."""

    def build(architecture, gigabytes=1, **settings):
        (tmp_path / "config.json").write_text(json.dumps(architecture))
        index = {"metadata": {"total_size": gigabytes * 10**9}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        config = ArcticRLClientConfig(model_name=tmp_path, backend="cortex", **settings)
        body = job_body(config, ModelFacts.read(config))
        assert plan_engines("job", JobSpec.parse(body), cortex_server.board.options)
        sampler, trainer = body["sub_job_configs"]
        return sampler["inference_config"], trainer["training_config"]

    return build


def scores(client, **options):
    return np.concatenate(client.fwd_no_grad(SAMPLES, **options).result().logprobs)


def test_a_model_that_is_not_listed_is_refused_before_a_job(make_client, tiny_model, tmp_path):
    with serving(tmp_path / "data", cortex_only=True, models=("Qwen/Qwen3-1.7B", tiny_model())) as server:
        with pytest.raises(ModelError, match=r"does not offer .*Did you mean 'Qwen/Qwen3-1\.7B'"):
            make_client("qwen/qwen3-1.7b", **server.settings())
        with pytest.raises(ModelError, match="source_checkpoint_info"):
            make_client(tmp_path, **server.settings())
        assert not server.board.jobs
        make_client(**server.settings()).shutdown()


def test_the_stand_in_refuses_a_chosen_job_id(cortex_server):
    refused = cortex_server.api.post(PREFIX, json={"job_id": "mine", "sub_job_configs": []})
    assert (refused.status_code, "Leave job_id out" in refused.text) == (400, True)


def test_experts_wide_heads_and_large_samplers_get_their_settings(blocks):
    moe = {"text_config": {"model_type": "qwen3_5_moe_text", "num_experts": 12}}
    sampler, trainer = blocks(moe, 230, training_gpus=8, sampling_gpus=8, max_seq_len=9000)
    assert sampler["vllm_config"]["tensor_parallel_size"] == 4
    assert (trainer["model_provider"], trainer["ep_size"]) == ("prime_rl", 4)
    assert trainer["prime_rl"] == {"fused_cross_entropy": False, "seq_len": 9000}
    with pytest.raises(ConfigError, match="takes 4 GPUs, and sampling_gpus=2"):
        blocks(moe, 230, sampling_gpus=2)
    with pytest.raises(ConfigError, match="reaches only attention"):
        blocks(moe, lora={"rank": 4})

    assert blocks({"head_dim": 256, "global_head_dim": 512})[1]["attn_implementation"] == "sdpa"
    sampler, trainer = blocks({"head_dim": 128}, 60)
    assert not {"tensor_parallel_size", "attn_implementation", "ep_size"} & {
        *sampler["vllm_config"],
        *trainer,
    }


def test_the_users_keys_are_passed_through_and_win(blocks):
    offload = {"offload_optimizer": {"device": "cpu"}}
    passed = {
        "training_config": {
            "model_provider": "arctic",
            "ep_size": 2,
            "ds_config": {"zero_optimization": offload},
        },
        "inference_config": {"model_options": {"lm_head": {"fp32": True}}},
        "vllm_config": {"tensor_parallel_size": 2, "max_num_seqs": 7},
    }
    sampler, trainer = blocks({"num_experts": 8}, 230, training_gpus=8, sampling_gpus=2, cortex=passed)
    assert (trainer["model_provider"], trainer["ep_size"]) == ("prime_rl", 2)
    assert trainer["ds_config"]["zero_optimization"] == {"stage": 2, **offload}
    assert sampler["model_options"] == {"lm_head": {"fp32": True}}
    assert sampler["vllm_config"] == passed["vllm_config"] | {"logprobs_mode": "processed_logprobs"}


@pytest.mark.parametrize(
    ("cortex", "message"),
    [
        ({"training_config": {"optimizer": {"lr": 1}}}, "training_config.optimizer=.*set optimizer instead"),
        ({"training_config": {"ds_config": {"gradient_accumulation_steps": 4}}}, "scales the gradient"),
        ({"training_config": {"ds_config": {"zero_optimization": {"stage": 3}}}}, "has 0 to 2"),
        ({"training_config": {"model_options": {"lm_head.cross_entropy": "liger"}}}, "fused cross-entropy"),
        ({"training_config": {"sp_size": 2}}, "sp_size=2 must divide 1 GPUs"),
        ({"inference_config": {"max_seq_len": 9}}, "set max_seq_len instead"),
        ({"vllm_config": {"logprobs_mode": "raw_logprobs"}}, "not be those of the sampling"),
        ({"vllm_config": {"clear_cache_on_weight_sync": False}}, "old weights' cache"),
        ({"source_checkpoint_info": {"checkpoint_id": "cp_1"}}, "either checkpoint_id and source_job_id"),
    ],
)
def test_a_key_that_would_undo_the_maths_is_refused_before_a_job(cortex, message, remote, cortex_server):
    before = len(cortex_server.board.jobs)
    with pytest.raises(ConfigError, match=message):
        remote(cortex)
    assert len(cortex_server.board.jobs) == before


def test_a_second_job_is_the_reference_at_any_temperature(remote, make_client, cortex_server):
    client = remote(log_prob_gpus=1, requires=[Feature.REFERENCE_TEMPERATURE])
    expected = scores(make_client(), temperature=0.7)
    reference.train(client, 1)
    assert len(cortex_server.board.active) == 2
    with create_arctic_rl_client(client.reconnect_config()) as attached:
        for each in (client, attached):
            np.testing.assert_allclose(
                scores(each, temperature=0.7, reference_model=True), expected, atol=1e-5
            )
    assert not np.allclose(scores(client, temperature=0.7), expected, atol=1e-2)
    client.shutdown()
    assert not cortex_server.board.active


def test_every_role_starts_from_a_named_checkpoint(remote, cortex_server, tmp_path):
    first = remote({"experiment_name": "mine"})
    reference.train(first, 2)
    first.save_checkpoint(tmp_path / "saved").result()
    pointer = json.loads((tmp_path / "saved" / "arctic_remote_checkpoint.json").read_text())
    assert cortex_server.board.get(pointer["job_id"]).record["experiment_name"] == "mine"
    source = {"checkpoint_id": pointer["checkpoint_id"], "source_job_id": pointer["job_id"]}
    second = remote({"source_checkpoint_info": source}, log_prob_gpus=2)
    for options in ({}, {"reference_model": True}):
        np.testing.assert_allclose(scores(second, **options), scores(first), atol=1e-5)
    first.sync_weights()
    replies = [each.generate([[4, 5]], {"seed": 1, "max_tokens": 6}).result()[0] for each in (first, second)]
    assert replies[0].logprobs == pytest.approx(replies[1].logprobs, abs=1e-5)
    assert reference.train(second, 1).global_step == 3


def test_a_resume_on_other_gpus_needs_a_fresh_optimizer_and_keeps_its_step(remote, make_client):
    first = remote(training_gpus=2)
    reference.train(first, 2)
    saved = first.save_checkpoint().result()
    with pytest.raises(CheckpointError, match=r"saved on 2 training GPUs.*load_optimizer_states=false"):
        remote().load_checkpoint(saved.path).result()

    second = remote(WEIGHTS_ALONE)
    assert second.load_checkpoint(saved.path).result() == saved
    np.testing.assert_allclose(scores(second), scores(first), atol=1e-5)
    assert reference.train(second, 1).global_step == 3
    third = remote()
    assert third.load_checkpoint(second.save_checkpoint().result().path).result().global_step == 3
    assert reference.train(third, 1).global_step == 4

    assert second.load_checkpoint(saved.path, weights_only=True).result().global_step == 0
    assert reference.train(second, 1).global_step == 1
    second.fwd_bwd(SAMPLES)
    second.fwd_bwd(SAMPLES, lambda *_: 1 / 0)
    with pytest.raises(StateError, match="without losing the optimizer"):
        second.step().result()
