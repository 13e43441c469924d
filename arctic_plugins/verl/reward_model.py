"""Scores a batch with a classifier on the backend, in place of verl's reward loop and its servers."""

import asyncio
import copy
from typing import Any

import numpy as np
from omegaconf import DictConfig
from tensordict import TensorDict
from verl.experimental.reward_loop import RewardLoopWorker
from verl.protocol import DataProto
from verl.trainer.ppo.reward import resolve_reward_manager_cls

from arctic_core import ArcticRLClient, InputError, Sample
from arctic_plugins.verl import upstream
from arctic_plugins.verl.frozen_models import REWARD_MODEL


class RewardModel:
    reward_loop_worker_handles = None
    """Without any, verl asks for a whole batch's scores once it has been sampled."""

    def __init__(self, config: DictConfig, client: ArcticRLClient) -> None:
        self._model = client.model(REWARD_MODEL)
        self._reward_manager = resolve_reward_manager_cls(config)
        config = copy.deepcopy(config)
        config.reward.reward_model.enable = True
        self._worker: Any = RewardLoopWorker(config)

    def compute_rm_score(self, data: DataProto) -> DataProto:
        # verl's text has no BOS, because its servers tokenize with special tokens.
        rows = self._worker.reward_model_tokenizer(asyncio.run(self._texts(data)))["input_ids"]
        if (longest := max(map(len, rows))) > (limit := self._model.capabilities.max_seq_len):
            raise InputError(
                f"A conversation has {longest} of the reward model's tokens, and it takes {limit}. Lower "
                "data.max_response_length, or raise reward.reward_model.rollout.max_model_len."
            )
        samples = [Sample(row, np.arange(len(row)) == len(row) - 1) for row in rows]
        scores = [float(row[-1]) for row in self._model.fwd_no_grad(samples).result().outputs["rewards"]]
        columns = TensorDict({"rm_scores": self._reward_manager.assemble_rm_scores(data, scores)}, len(data))
        return DataProto(batch=columns, meta_info={"reward_extra_keys": []})

    async def _texts(self, data: DataProto) -> list[str]:
        return [await upstream.reward_text(self._worker, data[row : row + 1]) for row in range(len(data))]
