"""All that the adapter takes from verl's private side, under public names.

Each mixin goes before verl's class and turns its private methods into hooks. This module imports no verl, so
that the launcher and every worker process can afford it.
"""

import importlib.util
from functools import partial
from pathlib import Path
from typing import Any

# Every key of verl's config with its default, under verl's folder.
DEFAULTS_FILE = "trainer/config/_generated_ppo_trainer.yaml"
# With these in a batch, each prompt gets one greedy rollout.
GREEDY = {"__rollout_n__": 1, "__do_sample__": False}
# TransferQueue's controller, the forwarder, and room for the actors that need a CPU only to start.
RAY_CPUS_BESIDE_STORAGE = 3

_Mixin: Any = object


def verl_folder() -> Path | None:
    verl = importlib.util.find_spec("verl")
    return Path(verl.origin).parent if verl and verl.origin else None


def has_remote_backend() -> bool:
    """Whether this verl has a trainer of its own for remote backends."""
    return bool((folder := verl_folder()) and (folder / "remote_backend").is_dir())


class TrainerHooks(_Mixin):
    """A hook that does the work of a private method gets that method as its first argument."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.backend: Any = getattr(self, "_backend", None)  # verl's remote-backend trainer has started it

        def wait_for_next_poll(partition_id: str, last_debug_time: float) -> float:
            self.wait_for_rollouts(partition_id)
            return last_debug_time

        self.replay_buffer._wait_for_next_poll = wait_for_next_poll

    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        self.before_workers_start()

    def _submit_batch_to_rollout(self, batch: Any) -> Any:
        return self.submit_prompts(super()._submit_batch_to_rollout, batch)

    def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
        return self.compute_advantage(super()._compute_advantage, batch, metrics)

    def _update_critic(self, *arguments: Any, **keywords: Any) -> Any:
        is_warming_up = self.global_steps < self.config.trainer.critic_warmup  # no actor's update follows
        update = partial(super()._update_critic, *arguments, **keywords)
        return self.update_model(update, ends_batch=is_warming_up)

    def _update_actor(self, *arguments: Any, **keywords: Any) -> Any:
        return self.update_model(partial(super()._update_actor, *arguments, **keywords), ends_batch=True)

    def _save_checkpoint(self) -> None:
        self.save_checkpoint(super()._save_checkpoint)

    def _load_checkpoint(self) -> None:
        self.load_checkpoint(super()._load_checkpoint)

    def _val_metrics_update(self, *arguments: Any, **keywords: Any) -> Any:
        _, _, values_by_name, *_ = arguments
        compute = partial(super()._val_metrics_update, *arguments, **keywords)
        return self.validation_metrics(compute, values_by_name["reward"])

    def _compute_metrics(self, batch: Any, metrics: dict[str, Any], timing_raw: Any, **keywords: Any) -> None:
        super()._compute_metrics(batch, metrics, timing_raw, **keywords)
        self.on_step_metrics(metrics, timing_raw)

    def save_now(self) -> None:
        self._save_checkpoint()


class AsyncTrainerHooks(_Mixin):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.sample_now, self.replay_buffer.sample = self.replay_buffer.sample, self.sample_batch

    def _balance_batch(self, batch: Any, metrics: dict[str, Any]) -> Any:
        return self.prepare_batch(partial(super()._balance_batch, batch, metrics), batch)

    def _compute_old_log_prob(self, batch: Any, metrics: dict[str, Any]) -> Any:
        return self.prepare_batch(partial(super()._compute_old_log_prob, batch, metrics), batch)

    def score_now(self, batch: Any, metrics: dict[str, Any]) -> Any:
        """Balancing adds the padding rows, which need log-probs too."""
        return super()._compute_old_log_prob(super()._balance_batch(batch, metrics), metrics)


class AgentLoopHooks(_Mixin):
    async def _run_agent_loop(self, sampling_params: Any, trajectory: Any, **row: Any) -> Any:
        run = partial(super()._run_agent_loop, trajectory=trajectory, **row)
        return await self.run_rollout(run, sampling_params, trajectory, row)

    async def _agent_loop_postprocess(self, output: Any, validate: Any, **row: Any) -> Any:
        self.check_outputs(output if isinstance(output, list) else [output], row)
        return await super()._agent_loop_postprocess(output, validate, **row)

    def _compute_multi_modal_inputs(self, output: Any, input_ids: Any) -> Any:
        return self.multi_modal_inputs(output)

    def _compute_position_ids(self, input_ids: Any, attention_mask: Any, *_: Any, **__: Any) -> Any:
        """The backend derives its own. verl's fail on a placeholder token that the policy has drawn."""
        return attention_mask.cumsum(-1) - 1


class DatasetHooks(_Mixin):
    def _download(self, use_origin_parquet: bool = False) -> None:
        """`load_rows` fetches what it needs."""

    def _read_files_and_tokenize(self) -> None:
        self.load_rows()


def plain_class(actor_class: Any) -> Any:
    """verl exports its agent loop worker only as a Ray actor, which cannot be subclassed."""
    return actor_class.__ray_actor_class__


def register_as_only_rank(worker: Any, mesh: str) -> None:
    worker._register_dispatch_collect_info(mesh, dp_rank=0, is_collect=True)


def set_server(replica: Any, handle: Any, address: str) -> None:
    replica._server_handle, replica._server_address = handle, address


async def reward_text(worker: Any, row: Any) -> str:
    """What verl's `RewardLoopWorker` would post to a classifier."""
    text: str = await worker._preprocess_reward_inputs(row)
    return text
