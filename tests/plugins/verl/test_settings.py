import asyncio
import pickle
import re
from fnmatch import fnmatch
from pathlib import Path

import pytest
import verl
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationResolutionError

from arctic_core import ConfigError, InputError, LoraConfig, UnsupportedError
from arctic_plugins.verl import engines, gpus
from arctic_plugins.verl.backend import ArcticBackend
from arctic_plugins.verl.launcher import _textual_keys
from arctic_plugins.verl.rollout_server import RolloutServer
from arctic_plugins.verl.settings import NO_EFFECT, SUPPORTED, VLLM_DEFAULTS, client_config
from tests.support.manual import DOCS

ACTOR_PRECISION = "actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype"
REF_PRECISION = "actor_rollout_ref.ref.fsdp_config.mixed_precision.param_dtype"


def test_verls_settings_reach_the_client(verl_config):
    config = client_config(
        verl_config(
            "actor_rollout_ref.actor.optim.betas=[0.8,0.9]",
            "+actor_rollout_ref.actor.optim.override_optimizer_config={eps:1e-6}",
            "remote_backend.comm_protocol=ray",
            "+remote_backend.cpu_threads=3",
            recipe="verl/gsm8k",
        )
    )
    assert (config.optimizer.lr, config.optimizer.betas, config.optimizer.eps) == (2e-6, (0.8, 0.9), 1e-6)
    assert (config.log_prob_gpus, config.max_seq_len, config.comm_protocol, config.cpu_threads) == (
        1,
        512,
        "ray",
        3,
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("critic.enable=true", "a critic"),
        ("actor_rollout_ref.model.lora.rank=8", "lora.rank=8 (use 0)"),
        ("+actor_rollout_ref.model.override_config.rope_theta=5", "override_config with ['rope_theta']"),
        ("actor_rollout_ref.actor.optim.optimizer=SGD", "optimizer=SGD (use AdamW)"),
        ("+actor_rollout_ref.actor.optim.override_optimizer_config={amsgrad:true}", "amsgrad"),
        ("actor_rollout_ref.rollout.temperature=0", "temperature=0"),
        ("+actor_rollout_ref.rollout.engine_kwargs.vllm.kv_cache_dtype=fp8", "kv_cache_dtype=fp8"),
        ("+remote_backend.train.deepspeed.fp16.enabled=true", "fp16.enabled=True"),
        ("+actor_rollout_ref.rollout.engine_kwargs.sglang.quantization=fp8", "sglang.quantization=fp8"),
        (f"+{ACTOR_PRECISION}=fp16", "param_dtype=fp16"),
        (f"+{REF_PRECISION}=16", "param_dtype=16"),
        ("actor_rollout_ref.actor.fsdp_config.forward_only=true", "forward_only=True"),
        ("actor_rollout_ref.rollout.name=mine", "rollout.name=mine"),
        ("algorithm.adv_estimator=gdpo", "gdpo_reward_keys"),
        ("+remote_backend.sampling_gpu=1", "Did you mean 'sampling_gpus'"),
        ("+remote_backend.optimizer.lr=1", "would contradict"),
        ("remote_backend.log_prob_gpus=0", "KL needs the reference model"),
    ],
)
def test_what_cannot_be_honoured_is_refused(override, message, verl_config):
    with pytest.raises(ConfigError, match=re.escape(message)):
        client_config(verl_config(override, recipe="verl/gsm8k"))


@pytest.mark.parametrize(
    ("override", "key", "message"),
    [
        ("critic.enable=true", "trainer.use_v1", "a critic"),
        ("trainer.v1.trainer_mode=mine", "trainer.use_v1", "use sync, colocate_async, separate_async"),
        ("trainer.use_v1=false", "trainer.v1.trainer_mode", "needs verl's V1 trainer"),
    ],
)
def test_refusals_reach_the_user_through_keys_that_verl_reads_first(override, key, message, verl_config):
    with pytest.raises(InterpolationResolutionError, match=message):
        OmegaConf.select(verl_config(override), key)


@pytest.mark.parametrize(
    ("override", "dtype", "is_named"),
    [
        (f"+{ACTOR_PRECISION}=fp32", "float32", False),
        (f"+{ACTOR_PRECISION}=32", "float32", False),
        (f"+{ACTOR_PRECISION}=bf16", "auto", False),
        (f"+{REF_PRECISION}=float32", "float32", False),
        ("actor_rollout_ref.rollout.dtype=float32", "float32", False),
        ("+actor_rollout_ref.rollout.engine_kwargs.vllm.dtype=float32", "float32", False),
        ("actor_rollout_ref.actor.fsdp_config.dtype=float32", "auto", True),
        ("actor_rollout_ref.model.lora.dropout=0.1", "auto", True),
        ("actor_rollout_ref.model.lora.merge=true", "auto", False),
    ],
)
def test_precision_comes_from_the_keys_that_verl_reads(override, dtype, is_named, verl_config, caplog):
    assert client_config(verl_config(override, recipe="verl/gsm8k")).dtype == dtype
    assert caplog.messages == [f"These have no effect: {override.partition('=')[0]}."] * is_named


def test_verls_engine_still_reads_the_precision_key_that_we_do():
    source = (Path(verl.__file__).parent / "workers/engine/fsdp/transformer_impl.py").read_text()
    read = set(re.findall(r"engine_config\.(\w+)", source))
    assert read & {"mixed_precision", "dtype"} == {"mixed_precision"}


def test_lora_and_the_keys_of_arctic_platform(verl_config, caplog):
    old = [
        "comms.protocol=ray",
        "train.determinism.seed=7",
        "train.zorro_train.enable=true",
        "colocate=false",
        "train.deepspeed.zero_optimization.offload_optimizer.device=cpu",
    ]
    lora = ["lora_rank=4", "lora_alpha=8", "target_modules=[q_proj,v_proj]"]
    config = client_config(
        verl_config(
            *(f"remote_backend.{key}" for key in old), *(f"actor_rollout_ref.model.{key}" for key in lora)
        )
    )
    assert (config.comm_protocol, config.seed, config.colocate, config.offload_optimizer) == (
        "ray",
        7,
        False,
        True,
    )
    assert config.lora == LoraConfig(rank=4, alpha=8, target_modules=("q_proj", "v_proj"))
    assert caplog.messages == ["These have no effect: remote_backend.train.zorro_train.enable."]


def test_ray_gets_enough_cpus_unless_a_cluster_is_running(verl_config, monkeypatch):
    config = verl_config("transfer_queue.backend.SimpleStorage.num_data_storage_units=200")
    assert config.ray_kwargs.ray_init.num_cpus == 203
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6379")
    assert config.ray_kwargs.ray_init.num_cpus is None


def test_verl_is_unchanged_where_the_plugin_is_not_selected():
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer")
    assert "arctic" not in OmegaConf.to_yaml(config)


def test_the_rollout_server_answers_as_verls_agent_loops_expect(verl_config):
    config = verl_config("actor_rollout_ref.rollout.ignore_eos=true")
    params = {"temperature": 1.0, "top_p": 1, "top_k": -1, "repetition_penalty": 1.0, "logprobs": True}

    async def run():
        backend = ArcticBackend.from_config(config)
        server = RolloutServer(config, backend.reconnect_handle())
        await server.set_global_steps(5)
        full = await server.generate(
            request_id="a", prompt_ids=[4, 5], sampling_params=params, image_data=None
        )
        full = pickle.loads(pickle.dumps(full))
        assert (len(full.token_ids), len(full.log_probs), full.extra_fields) == (10, 10, {"global_steps": 5})
        late = await server.generate(prompt_ids=[4] * 71, sampling_params=params | {"logprobs": False})
        late = pickle.loads(pickle.dumps(late))
        assert (len(late.token_ids), late.log_probs) == (3, None)
        with pytest.raises(InputError, match="images=true"):
            await server.generate(prompt_ids=[4], sampling_params=params, image_data=["picture"])
        for _ in range(2):
            await backend.destroy()

    asyncio.run(run())


def on(server):
    return "remote_backend.backend=cortex", f"remote_backend.cortex.base_url={server.url}"


def test_a_recipe_that_cortex_cannot_honour_is_refused_before_a_job_exists(verl_config, cortex_server):
    config = verl_config(
        "actor_rollout_ref.actor.entropy_coeff=0.01", *on(cortex_server), recipe="verl/gsm8k"
    )
    before = len(cortex_server.board.jobs)
    with pytest.raises(UnsupportedError, match="compute entropy"):
        ArcticBackend.from_config(config)
    assert len(cortex_server.board.jobs) == before


def test_kl_at_a_temperature_gets_a_second_job_on_cortex(verl_config, cortex_server):
    changes = "actor_rollout_ref.rollout.temperature=0.7", "+remote_backend.cortex.training_config.sp_size=1"
    with ArcticBackend.from_config(
        verl_config(*changes, *on(cortex_server), recipe="verl/gsm8k_cortex")
    ).client:
        trainers = [job.record["sub_jobs"][-1]["training_config"] for job in cortex_server.board.active]
    assert sorted((each["n_gpus"], each["sp_size"]) for each in trainers) == [(1, 1), (2, 1)]


def test_the_manual_says_what_becomes_of_every_key():
    entries = [
        (pattern, section.partition("\n")[0])
        for section in (DOCS / "verl-settings.md").read_text().split("\n## ")[1:]
        for cell in re.findall(r"\| (`[^| ]*`(?:, `[^| ]*`)*) (?=\|)", section)
        for pattern in re.findall("`(.*?)`", cell)
    ]

    def section_of(key):
        short = key.removeprefix("actor_rollout_ref.")
        return next((section for pattern, section in entries if fnmatch(short, pattern)), None)

    assert [key for key in _textual_keys() if not (key.endswith("_target_") or section_of(key))] == []
    assert {section_of(key) for key in SUPPORTED if not key.endswith("dtype")} == {"Refused"}
    assert {section_of(f"rollout.{key}") for key in VLLM_DEFAULTS} == {"Honoured by the backend"}
    assert {section_of(key) for key in NO_EFFECT} == {"No effect, with a notice"}
    assert {section_of(f"model.{key}") for key in engines.MODEL_SUPPORTED} == {"Refused"}
    assert {section_of(key) for key in set(gpus.KEYS) - set(gpus.UNUSED_SIZES)} == {"Honoured by the backend"}
