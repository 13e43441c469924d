"""SkyRL's `AbstractBackend`, over the client. Each Tinker model has a client of its own."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from skyrl.backends.backend import AbstractBackend
from skyrl.tinker import types
from torch import Tensor

from arctic_core import ArcticError, ArcticRLClient, ForwardResult, InputError, UnsupportedError
from arctic_plugins.tinker import sampling
from arctic_plugins.tinker.answers import answer
from arctic_plugins.tinker.losses import Datum, loss_settings, token_losses
from arctic_plugins.tinker.model import Model
from arctic_plugins.tinker.settings import client_config
from arctic_plugins.tinker.targets import Targets

BASE_MODEL = ""


class ArcticBackendConfig(BaseModel):
    settings: dict[str, Any] = {}


def _tensor_data(values: Tensor) -> dict[str, Any]:
    return {"data": values.flatten().tolist(), "dtype": "float32", "shape": list(values.shape)}


def _fail_next_step(client: ArcticRLClient, error: ArcticError) -> None:
    """The SDK sends a batch in several requests, so the step after a refused one must fail too."""

    def fail(*_: Any) -> Tensor:
        raise error

    with suppress(ArcticError):
        client.fwd_bwd([], fail, scores=ForwardResult({})).result()


class ArcticBackend(AbstractBackend):
    def __init__(self, base_model: str, config: ArcticBackendConfig) -> None:
        self.config = config
        self.metrics = types.EngineMetrics()
        self._client_config = client_config(base_model, config.settings)
        self._models: dict[str, Model] = {}

    def create_model(self, model_id: str, lora_config: Any, model_role: str = "policy") -> None:
        if model_role != "policy":
            raise UnsupportedError(f"model_role={model_role!r}, but the Arctic backend trains only policies.")
        from arctic_plugins.skyrl.lora import target_modules

        groups = {"train_attn": lora_config.train_attn, "train_mlp": lora_config.train_mlp}
        lora = {
            "rank": lora_config.rank,
            "alpha": lora_config.alpha,
            "target_modules": target_modules(self._client_config.model_name, "all-linear", **groups),
        }
        config = self._client_config.replace(lora=lora if lora_config.rank else None, seed=lora_config.seed)
        self._models[model_id] = Model(config)

    def has_model(self, model_id: str) -> bool:
        return model_id in self._models

    def delete_model(self, model_id: str) -> None:
        self._models.pop(model_id).close()

    def forward(self, prepared_batch: Any) -> dict[str, Any]:
        return self._passes(prepared_batch, backward=False)

    def forward_backward(self, prepared_batch: Any) -> dict[str, Any]:
        return self._passes(prepared_batch, backward=True)

    def _passes(self, batch: Any, *, backward: bool) -> dict[str, Any]:
        replies = {}
        for request_id, model_id, start, end in batch.request_batch_slices:
            client = self._models[model_id].client
            replies[request_id] = answer(partial(self._pass, client, batch, range(start, end), backward))
        return replies

    def _pass(self, client: ArcticRLClient, batch: Any, indices: range, backward: bool) -> Any:
        outputs: list[dict[str, Any]] = []
        total = 0.0
        try:
            if indices:
                name = batch.all_loss_fns[indices[0]]
                settings = loss_settings(name, batch.all_loss_fn_configs[indices[0]])
                data = [Datum.read(batch, index, client.config) for index in indices]
                if len({each.targets.shape[1:] for each in data}) > 1:
                    raise InputError("Every datum of a request must have as many targets per input token.")
                targets = Targets(client, data)
                logprobs = targets.logprobs()
                terms = [token_losses(name, settings, *pair) for pair in zip(data, logprobs, strict=True)]
                outputs = [
                    {"logprobs": _tensor_data(row), "elementwise_loss": _tensor_data(own)}
                    for row, own in zip(logprobs, terms, strict=True)
                ]
                loss = torch.cat(terms).sum()
                total = loss.item()
                if backward:
                    targets.backward(loss)
        except ArcticError as error:
            if backward:
                _fail_next_step(client, error)
            raise
        return types.ForwardBackwardOutput(
            loss_fn_output_type="scalar", loss_fn_outputs=outputs, metrics={"loss:sum": total}
        )

    def optim_step(self, model_id: str, request_data: Any) -> Any:
        adam, model = request_data.adam_params, self._models[model_id]
        settings = {
            "betas": (adam.beta1, adam.beta2),
            "eps": adam.eps,
            "weight_decay": adam.weight_decay,
            "max_grad_norm": adam.grad_clip_norm or None,
        }
        model.in_trainer = None
        result = model.client.step(adam.learning_rate, optimizer=settings).result()
        if result.skipped:
            raise ArcticError("The gradient was not finite, so it was dropped and no step was taken.")
        metrics = {"skyrl.ai/grad_norm": result.grad_norm, "skyrl.ai/learning_rate": result.learning_rate}
        return types.OptimStepOutput(metrics=metrics)

    def sample(self, prepared_batch: Any) -> dict[str, Any]:
        return sampling.sample(prepared_batch, self._sampling_client)

    def _sampling_client(self, model_id: str | None, archive: str, scoring: bool) -> ArcticRLClient:
        if not model_id and BASE_MODEL not in self._models:
            self._models[BASE_MODEL] = Model(self._client_config)
        return self._models[model_id or BASE_MODEL].client_with(archive, scoring=scoring)

    def save_checkpoint(self, output_path: Path, model_id: str) -> None:
        self._models[model_id].save(output_path)

    def load_checkpoint(self, checkpoint_path: Path, model_id: str, load_optimizer: bool) -> None:
        self._models[model_id].load(checkpoint_path, weights_only=not load_optimizer)

    def save_sampler_checkpoint(self, output_path: Path, model_id: str, persist: bool = True) -> None:
        self._models[model_id].save_for_sampler(output_path, named=persist)
