"""What verl asks of its critic, done through the client."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from omegaconf import DictConfig
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass

from arctic_core import ArcticRLClient, Sample
from arctic_plugins.adapter.critic import critic_of
from arctic_plugins.verl import optimizers
from arctic_plugins.verl.learner import Learner
from arctic_plugins.verl.loss import as_numbers
from arctic_plugins.verl.tensors import response_samples, to_model_output

# verl's `value_loss` with its config: it takes `model_output` and `data`, and gives the loss and metrics.
ValueLoss = Callable[..., tuple[Tensor, dict[str, Any]]]


class Critic(Learner):
    def __init__(self, config: DictConfig, client: ArcticRLClient) -> None:
        """`config` is verl's `critic`, once verl knows the number of training steps."""
        checkpoint, optim = map(omega_conf_to_dataclass, (config.checkpoint, config.optim))
        super().__init__(critic_of(client), checkpoint, optimizers.schedule(optim))

    def values(self, data: TensorDict) -> TensorDict:
        scored = self.model.score(response_samples(data))
        return tu.get_tensordict({"values": to_model_output(scored.outputs["values"])})

    def train(self, data: TensorDict, loss: ValueLoss) -> TensorDict:
        return tu.get_tensordict({}, {"metrics": self.update(data, partial(self._backward, loss))})

    def _backward(self, loss: ValueLoss, data: TensorDict) -> dict[str, float]:
        # A mini-batch of padding rows alone has no tokens; its loss is 0 rather than 0/0.
        tu.assign_non_tensor(data, dp_size=1, batch_num_tokens=max(1, int(data["loss_mask"].values().sum())))

        def value_loss(_: Sequence[Sample], values: list[Tensor]) -> tuple[Tensor, dict[str, Any]]:
            total, metrics = loss(model_output={"values": to_model_output(values)}, data=data)
            return total, as_numbers(metrics)

        result = self.model.backward(response_samples(data), value_loss)
        return result.metrics | {"loss": result.loss}
