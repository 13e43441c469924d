"""A user's own verl command: what selects the backend, what is checked, and where its models go."""

import re
import sys

import pyarrow
import pytest
from omegaconf import OmegaConf
from pyarrow import parquet

from arctic_core import ConfigError, Launch
from arctic_core.plugins import frameworks
from arctic_plugins.verl import gpus
from arctic_plugins.verl.commands import SELECTOR, WORKERS_PYTHON, Command
from arctic_plugins.verl.selection import Selection
from arctic_plugins.verl.settings import client_config

MAIN = "verl.trainer.main_ppo"
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
RECIPE = [
    *("algorithm.adv_estimator=grpo", "critic.enable=false", "actor_rollout_ref.model.path=/no/model"),
    *(f"{ACTOR}.use_dynamic_bsz=true", f"{ROLLOUT}.name=vllm"),
]
CORTEX = "remote_backend.backend=cortex"


def entry_point(launch):
    return next((each for each in frameworks()["verl"].entry_points if each.matches(launch)), None)


def check(*arguments, config_only=True):
    launch = Launch(MAIN, True, [*RECIPE, *arguments])
    return entry_point(launch).check(launch, config_only)


def selected(*arguments):
    with Command.parse([*RECIPE, SELECTOR, *arguments]).composed("ppo_trainer") as config:
        Selection().on_run_start(config)
    return config


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["a=1"], ["a=1", SELECTOR]),
        (["a=1", "remote_backend=arctic", "b=2"], ["a=1", "b=2", SELECTOR]),
        (["a=1", "--config-name", "arctic_ppo", "b=2"], ["--config-name=arctic_ppo", "a=1", "b=2"]),
        (["-cn", "ppo_megatron_trainer.yaml"], ["--config-name=ppo_megatron_trainer.yaml", SELECTOR]),
        ([f"{WORKERS_PYTHON}=uv -v run --frozen"], [f"{WORKERS_PYTHON}=null", SELECTOR]),
    ],
)
def test_the_command_selects_us_once(given, expected):
    for arguments in (given, expected):
        launch = Launch(MAIN, True, arguments)
        assert entry_point(launch).command(launch) == [sys.executable, "-m", MAIN, *expected]


@pytest.mark.parametrize(
    ("launch", "remedy"),
    [
        (Launch("verl.experimental.one_step_off_policy.main_ppo", True), "trainer_mode=separate_async"),
        (Launch("checkout/verl/trainer/main_ppo_v0.py", False), f"Train with {MAIN}"),
        (Launch("recipe.dapo.main_dapo", True, RECIPE), f"Run {MAIN}"),
    ],
)
def test_another_trainer_is_refused_by_name(launch, remedy):
    with pytest.raises(ConfigError, match=f"would run verl's own engines.*{remedy}"):
        entry_point(launch).command(launch)
    assert entry_point(Launch("verl/examples/data_preprocess/gsm8k.py", False, ["--local_dir=x"])) is None


def test_the_recipes_gpus_and_sizes_reach_cortex(caplog):
    sizes = {"expert_model": 4, "context": 2, "tensor_model": 2}
    config = check(
        *(
            "--config-path=config",
            "--config-name=ppo_megatron_trainer.yaml",
            f"+{CORTEX}",
            "trainer.nnodes=2",
        ),
        *(f"{ACTOR}.megatron.{name}_parallel_size={size}" for name, size in sizes.items()),
        *(f"{ROLLOUT}.tensor_model_parallel_size=4", f"{ACTOR}.megatron.optimizer_offload=true"),
    )
    assert (config.training_gpus, config.sampling_gpus, config.sampling_tp_size) == (16, 16, 4)
    assert (config.cortex.training_config, config.offload_optimizer) == ({"ep_size": 4, "sp_size": 2}, False)
    (notice,) = caplog.messages
    assert notice.endswith(f": {ACTOR}.megatron.tensor_model_parallel_size=2.")


def test_the_placement_outlasts_the_keys_that_verl_places_its_helpers_by():
    config = selected("remote_backend.url=http://127.0.0.1:9", f"{ACTOR}.use_kl_loss=true")
    before = client_config(config, config_only=True)
    assert (before.training_gpus, before.log_prob_gpus, before.sampling_tp_size, before.colocate) == (
        8,
        8,
        2,
        True,
    )
    for _ in range(2):
        gpus.leave_one_forwarder(config)
    assert (config.trainer.n_gpus_per_node, client_config(config, config_only=True)) == (1, before)

    config.remote_backend.sampling_gpus = 4
    assert client_config(config, config_only=True).colocate is None


def test_separate_async_samples_on_the_rollouts_own_gpus():
    config = check(
        *("remote_backend.url=http://127.0.0.1:9", "trainer.v1.trainer_mode=separate_async"),
        *(f"{ROLLOUT}.nnodes=1", f"{ROLLOUT}.n_gpus_per_node=2"),
    )
    assert (config.training_gpus, config.sampling_gpus, config.colocate) == (8, 2, False)


def test_our_defaults_yield_to_the_command_line(monkeypatch):
    monkeypatch.delenv("UV_RUN_RECURSION_DEPTH", raising=False)
    stated = {
        "+trainer.use_legacy_worker_impl": "disable",
        "+ray_kwargs.ray_init.include_dashboard": True,
        "+ray_kwargs.ray_init.ignore_reinit_error": True,
        f"+{ROLLOUT}.agent.agent_loop_manager_class": "mine.Manager",
        "+data.task": "mine",
        "reward.num_workers": 8,
    }
    own = [f"{key}={value}" for key, value in stated.items()]
    config = selected(*own, f"{WORKERS_PYTHON}='uv run'", "custom_reward_function.path=old.py")
    assert {key: OmegaConf.select(config, key.lstrip("+")) for key in stated} == stated
    assert (config.data.dataloader_num_workers, OmegaConf.select(config, WORKERS_PYTHON)) == (0, None)
    assert config.reward.custom_reward_function.path == "old.py"


@pytest.mark.parametrize(
    ("parent", "option"), [("ppo_trainer", "--config-dir"), ("arctic_ppo", "--config-path")]
)
def test_our_defaults_yield_to_the_recipes_own_file(parent, option, tmp_path):
    own = {
        "hydra": {"searchpath": ["pkg://verl.trainer.config"]},
        "defaults": [parent, "_self_"],
        "trainer": {"n_gpus_per_node": 4},
        "remote_backend": {"backend": "cortex"},
    }
    OmegaConf.save(own, tmp_path / "mine.yaml")
    config = check(option, str(tmp_path), "--config-name", "mine")
    assert (config.backend, config.training_gpus) == ("cortex", 4)


def test_lora_needs_neither_vllm_nor_its_adapter_to_be_checked():
    model = "actor_rollout_ref.model"
    assert check(f"{model}.lora_rank=8", f"{model}.lora_adapter_path=/no/adapter", CORTEX).lora


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"{ACTOR}.use_dynamic_bsz=false", "[actor] Please set at least one"),
        (f"+{ROLLOUT}.colour=red", "colour"),
        ("algorithm.adv_estimator=gpro", "gpro"),
        ("trainer.total_epoch=1", "Did you mean 'trainer.total_epochs'"),
        ("data.video_key=clips", "video, as data.video_key shows"),
    ],
)
def test_the_check_stops_what_the_launch_would(override, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        check(override, CORTEX)


def test_the_data_itself_says_whether_it_has_video(tmp_path):
    file = tmp_path / "tinyllava.parquet"
    arguments = f"data.train_files={file}", f"data.val_files={file}", CORTEX
    parquet.write_table(pyarrow.table({"prompt": ["a"], "videos": [None]}), file)
    check(*arguments, config_only=False)
    parquet.write_table(pyarrow.table({"prompt": ["a"], "videos": [["clip.mp4"]]}), file)
    with pytest.raises(ConfigError, match="the column 'videos'"):
        check(*arguments, config_only=False)
