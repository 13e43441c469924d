"""The forwarders: they replace verl's GPU workers, hold no model, and pass each call to the backend."""

import asyncio
from typing import Any

from omegaconf import DictConfig
from tensordict import TensorDict
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, make_nd_compute_dataproto_dispatch_fn, register
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.import_utils import import_external_libs

from arctic_plugins.verl import upstream
from arctic_plugins.verl.actor import Actor
from arctic_plugins.verl.backend import ArcticBackend
from arctic_plugins.verl.critic import Critic, ValueLoss
from arctic_plugins.verl.distillation import Teachers
from arctic_plugins.verl.settings import actor_config
from arctic_plugins.verl.tensors import in_repeatable_order


class ArcticWorker(Worker):
    def __init__(
        self, config: DictConfig, main_config: DictConfig, backend_handle: dict[str, Any], **_: Any
    ) -> None:
        super().__init__()
        self._main_config = main_config
        self._backend = ArcticBackend.from_config(main_config, handle=backend_handle)
        import_external_libs(config.model.external_lib)  # where users register losses of their own
        merge_lora = main_config.remote_backend.get("merge_lora")
        client = self._backend.client
        teachers = Teachers.of(main_config, client)
        self._actor = Actor(actor_config(main_config), client, merge_lora=merge_lora, teachers=teachers)
        for mesh in ("actor", "ref"):
            upstream.register_as_only_rank(self, mesh)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    def init_model(self) -> None:
        """The backend has its models by the time that this worker can attach."""

    @register(dispatch_mode=make_nd_compute_dataproto_dispatch_fn(mesh_name="actor"))
    def compute_log_prob(self, data: TensorDict) -> TensorDict:
        return self._actor.log_probs(data, reference=False)

    @register(dispatch_mode=make_nd_compute_dataproto_dispatch_fn(mesh_name="ref"))
    def compute_ref_log_prob(self, data: TensorDict) -> TensorDict:
        return self._actor.log_probs(data, reference=True)

    @register(dispatch_mode=make_nd_compute_dataproto_dispatch_fn(mesh_name="actor"))
    def update_actor(self, data: TensorDict) -> TensorDict:
        return self._actor.update(in_repeatable_order(data))

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    def update_weights(self, global_steps: int | None = None, mode: str | None = None) -> None:
        asyncio.run(self._backend.update_weights())
        # verl syncs right after it has marked a checkpoint as the latest, so older ones can go now.
        self._actor.prune()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def save_checkpoint(
        self,
        local_path: str,
        hdfs_path: str | None = None,
        global_step: int = 0,
        max_ckpt_to_keep: int | None = None,
    ) -> None:
        self._actor.save(local_path, max_ckpt_to_keep, self._tokenizer)

    def _tokenizer(self) -> tuple[Any, ...]:
        model = self._main_config.actor_rollout_ref.model
        template = self._main_config.data.apply_chat_template_kwargs.get("chat_template")
        template = template or model.custom_chat_template
        is_custom = template or model.tokenizer_path
        return (omega_conf_to_dataclass(model).tokenizer, template) if is_custom else ()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def load_checkpoint(
        self, local_path: str, hdfs_path: str | None = None, del_local_after_load: bool = False
    ) -> None:
        self._actor.load(local_path)


class CriticWorker(Worker):
    """In place of the critic's `TrainingWorker`. verl puts it in the same process as the actor's."""

    def __init__(self, main_config: DictConfig, backend_handle: dict[str, Any], **_: Any) -> None:
        super().__init__()
        backend = ArcticBackend.from_config(main_config, handle=backend_handle)
        self._critic = Critic(main_config.critic, backend.client)
        upstream.register_as_only_rank(self, "train")

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    def reset(self) -> None:
        """verl calls this once, to load the model, which the backend has done."""

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    def set_loss_fn(self, loss_fn: ValueLoss) -> None:
        self._loss = loss_fn

    @register(dispatch_mode=make_nd_compute_dataproto_dispatch_fn(mesh_name="train"), blocking=False)
    def infer_batch(self, data: TensorDict) -> TensorDict:
        return self._critic.values(data)

    @register(dispatch_mode=make_nd_compute_dataproto_dispatch_fn(mesh_name="train"), blocking=False)
    def train_mini_batch(self, data: TensorDict) -> TensorDict:
        return self._critic.train(in_repeatable_order(data), self._loss)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def save_checkpoint(
        self,
        local_path: str,
        hdfs_path: str | None = None,
        global_step: int = 0,
        max_ckpt_to_keep: int | None = None,
    ) -> None:
        self._critic.save(local_path)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def load_checkpoint(
        self, local_path: str, hdfs_path: str | None = None, del_local_after_load: bool = False
    ) -> None:
        self._critic.load(local_path)
