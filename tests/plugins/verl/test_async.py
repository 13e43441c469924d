"""verl's asynchronous modes: their settings, the rollout server's part, and one whole run."""

import asyncio
import pickle
import re
from types import SimpleNamespace

import pytest
import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationResolutionError
from verl.trainer.ppo.v1 import PPOTrainerSync, get_trainer_cls

from arctic_core import CheckpointError, ConfigError, Origin, Sample, StateError, UnsupportedError
from arctic_core.cli.recipes import load_recipe
from arctic_plugins.adapter.run_checkpoints import RunCheckpoints
from arctic_plugins.verl.async_trainer import AsyncTrainer
from arctic_plugins.verl.backend import ArcticBackend
from arctic_plugins.verl.checkpoints import LAYOUT
from arctic_plugins.verl.rollout_server import RolloutServer
from arctic_plugins.verl.settings import HYBRID_SWITCH, client_config
from arctic_plugins.verl.trainer import SyncTrainer
from arctic_plugins.verl.upstream import verl_folder
from tests.plugins.verl import users_loop
from tests.plugins.verl.launches import launcher_in
from tests.support import reference

MODE = "trainer.v1.trainer_mode"
COLOCATED = f"{MODE}=colocate_async"
SEPARATE = (
    *(f"{MODE}=separate_async", "trainer.v1.separate_async.parameter_sync_step=2"),
    *("data.train_batch_size=4", "actor_rollout_ref.actor.ppo_mini_batch_size=2"),
)
BEFORE_RAY_STARTS = "ray_kwargs.ray_init.configure_logging"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], SyncTrainer),
        ([f"{MODE}=sync"], SyncTrainer),
        ([COLOCATED], AsyncTrainer),
        (SEPARATE, AsyncTrainer),
    ],
)
def test_verl_is_led_to_our_trainer_although_a_recipe_sets_both_of_its_keys(overrides, expected, verl_config):
    config = verl_config(*overrides, "trainer.use_v1=true")
    OmegaConf.select(config, BEFORE_RAY_STARTS)
    assert get_trainer_cls(config.trainer.v1.trainer_mode) is expected
    assert get_trainer_cls("sync") is PPOTrainerSync


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([COLOCATED, "algorithm.adv_estimator=remax"], f"remax with {COLOCATED}"),
        ([*SEPARATE, "algorithm.adv_estimator=optimal_token_baseline"], "parameter_sync_step=2 (use 1)"),
        ([*SEPARATE, "data.train_batch_size=6"], "data.train_batch_size=6 must be that many times"),
        ([*SEPARATE, f"{HYBRID_SWITCH}=true"], "enable_switch=True (use False)"),
    ],
)
def test_what_an_asynchronous_mode_cannot_honour_is_refused(overrides, message, verl_config):
    with pytest.raises(ConfigError, match=re.escape(message)):
        client_config(verl_config(*overrides))


def test_the_experimental_trainers_are_refused_with_the_remedy():
    remedy = f"run verl.trainer.main_ppo with {MODE}=separate_async"
    with initialize_config_dir(
        str(verl_folder() / "experimental/fully_async_policy/config"), version_base=None
    ):
        config = compose("fully_async_ppo_trainer", ["+remote_backend=arctic"])
    with pytest.raises(InterpolationResolutionError, match=remedy):
        OmegaConf.select(config, BEFORE_RAY_STARTS)
    recipe = load_recipe("verl/gsm8k")
    with pytest.raises(ConfigError, match=remedy):
        recipe.framework.client_config(recipe.settings, ["async_training.staleness_threshold=0.5"])


def test_cortex_refuses_before_a_job_exists(verl_config, cortex_server):
    on_cortex = "remote_backend.backend=cortex", f"remote_backend.cortex.base_url={cortex_server.url}"
    before = len(cortex_server.board.jobs)
    with pytest.raises(UnsupportedError, match=f"{COLOCATED} needs that"):
        ArcticBackend.from_config(verl_config(COLOCATED, *on_cortex))
    assert len(cortex_server.board.jobs) == before


def test_replies_name_verls_steps_and_are_cancelled_at_the_end(verl_config):
    config = verl_config(
        COLOCATED, "actor_rollout_ref.rollout.ignore_eos=true", "data.max_response_length=900"
    )

    async def run(backend):
        server = RolloutServer(config, backend.reconnect_handle())

        async def generate(max_tokens):
            reply = await server.generate(prompt_ids=[4, 5], sampling_params={"max_tokens": max_tokens})
            return pickle.loads(pickle.dumps(reply)).extra_fields

        await server.sync_in_flight(7, 7)
        long = asyncio.create_task(generate(400))
        assert await generate(2) == {"global_steps": 7, "min_global_steps": 7, "max_global_steps": 7}
        for _ in range(3):  # all in one of verl's steps
            backend.client.fwd_bwd([Sample([4, 5, 6])], "cross_entropy")
            await backend.client.step()
        await server.sync_in_flight(8, 7)
        assert await long == {"global_steps": 8, "min_global_steps": 7, "max_global_steps": 8}

        long = asyncio.create_task(generate(900))
        assert (await generate(2))["min_global_steps"] == 8
        await server.cancel_replies()
        for call in (long, generate(2)):
            with pytest.raises(StateError, match="The run has ended"):
                await call

    backend = ArcticBackend.from_config(config)
    with backend.client:
        asyncio.run(run(backend))


def test_a_checkpoints_queue_is_verified_and_pruned(verl_config, tmp_path):
    origin = Origin.of(client_config(verl_config()))
    run = RunCheckpoints(LAYOUT, tmp_path, origin, True, saves=True)
    for step in (1, 2):
        with run.saving(step, 1, lambda older: None) as folder:
            (folder / "transfer_queue/units").mkdir(parents=True)
            (folder / "transfer_queue/units/0.pkl").write_text("rollouts")
            (tmp_path / LAYOUT.latest_file).write_text(str(step))
    run.close()
    assert list(tmp_path.glob("global_step_*")) == [folder]
    (folder / "transfer_queue/units/0.pkl").unlink()
    with pytest.raises(CheckpointError, match=r"transfer_queue/units/0\.pkl is missing or damaged"):
        RunCheckpoints(LAYOUT, tmp_path, origin, True, saves=True)


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """Three steps of two updates. One prompt fails, one outlasts the first sync, and one outlasts the run."""
    folder = tmp_path_factory.mktemp("async")
    (folder / "loops.yaml").write_text(f"- {{name: stragglers, _target_: {users_loop.__name__}.Stragglers}}")
    (folder / "held_out.jsonl").write_text('{"question": "Held out?", "answer": "#### 1"}')
    result, metrics = launcher_in(folder, tiny_model, num_problems=24)(
        *(*SEPARATE, "trainer.use_v1=true", "trainer.total_training_steps=3", "trainer.test_freq=2"),
        *("trainer.v1.sampler.max_off_policy_threshold=2", "trainer.v1.sampler.max_off_policy_strategy=wait"),
        *("data.shuffle=false", "data.max_response_length=420", "data.val_files=held_out.jsonl"),
        "actor_rollout_ref.rollout.agent.agent_loop_config_path=loops.yaml",
        "actor_rollout_ref.rollout.agent.default_agent_loop=stragglers",
        "actor_rollout_ref.actor.checkpoint.save_contents=[model,optimizer,extra,hf_model]",
        f"trainer.checkpoint_callback_class={users_loop.__name__}.KeepRows",
        *("trainer.max_actor_ckpt_to_keep=null", "algorithm.rollout_correction.rollout_is=token"),
    )
    assert result.returncode == 0
    exports = [folder / f"run/global_step_{step}/actor/huggingface" for step in (1, 2)]
    return SimpleNamespace(
        folder=folder,
        output=result.stdout,
        metrics=metrics,
        models=[reference.load(path) for path in (tiny_model(), *exports)],
        rows={step: pickle.loads((folder / f"rows-{step}.pickle").read_bytes()) for step in (1, 2, 3)},
    )


@torch.no_grad()
def agreement(model, row, name):
    """For each token of the reply, whether that column has its log-prob under this model."""
    expected = reference.logprobs(model, row["input_ids"].tolist())[-len(row[name]) :]
    return (row[name] - expected).abs() < 2e-5


def test_each_token_has_the_log_prob_of_the_weights_that_its_rollout_names(run):
    num_spanning = 0
    for row in (row for rows in run.rows.values() for row in rows):
        first, last = (
            agreement(run.models[row[f"{end}_global_steps"]], row, "rollout_log_probs")
            for end in ("min", "max")
        )
        num_by_first = int(first.cumprod(0).sum())
        assert num_by_first > 0
        assert last[num_by_first:].all()
        num_spanning += num_by_first < len(first)
    assert num_spanning > 0


def test_every_mini_batch_is_anchored_to_the_weights_that_its_step_began_with(run):
    for step, rows in run.rows.items():
        assert len(rows) == 4 * 4
        assert all(agreement(run.models[step - 1], row, "old_log_probs").all() for row in rows)
        assert run.metrics[step]["actor/grad_norm"] > 0
    assert not all(agreement(run.models[1], row, "old_log_probs").all() for row in run.rows[1])


def test_verls_off_policy_metrics_see_the_stale_rollouts(run):
    names = "trajectory_spans/max", "trajectory_staleness_worst/max"
    found = {step: [run.metrics[step][f"training/off_policy/{name}"] for name in names] for step in (1, 2)}
    assert found == {1: [1, 0], 2: [2, 1]}
    assert run.metrics[2]["rollout_corr/rollout_is_max"] > 1.001


def test_a_failed_prompt_is_replaced_and_counted(run):
    totals = [
        sum(run.metrics[step].get(f"training/rollout_failure/{name}", 0) for step in run.rows)
        for name in ("evicted_samples", "lost", "retries")
    ]
    assert totals == [1, 4, 8]


def test_validation_and_the_end_do_not_wait_for_a_running_rollout(run):
    assert [step for step, found in run.metrics.items() if "validation/rollout_failure/lost" in found] == [
        0,
        2,
        3,
    ]
    assert (run.folder / "cancelled").exists()
    assert "The run has ended" not in run.output
