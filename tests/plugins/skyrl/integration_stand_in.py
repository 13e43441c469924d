"""The shape of SkyRL's `integrations/arctic_rl`, for where there is no checkout of it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from skyrl.train.dataset import PromptDataset
from skyrl.train.entrypoints.main_base import BasePPOExp
from skyrl.train.trainer import RayPPOTrainer

from arctic_plugins.legacy.client import create_client
from arctic_plugins.legacy.config import LegacyConfig


def connect(model, state=None):
    return create_client(LegacyConfig(model_name=model, training_gpus=1, sampling_gpus=1), state)


class Generator:
    """Scores in a pool, and takes a failure for a reward of 0."""

    def __init__(self, client, tokenizer):
        self._scoring_pool = ThreadPoolExecutor(1)
        self.client, self.tokenizer = client, tokenizer

    async def reward(self, text, row):
        scored = self._scoring_pool.submit(lambda: sum(map(text.count, "aeiou")) / (not row["fails"]))
        try:
            return await asyncio.wrap_future(scored)
        except ZeroDivisionError:
            return 0.0

    async def generate(self, batch):
        texts = self.tokenizer.apply_chat_template(
            batch["prompts"], add_generation_prompt=True, tokenize=False
        )
        replies = await self.client.generate(texts, {"max_tokens": 12})
        rows = zip(replies, batch["env_extras"], strict=True)
        return {
            "prompt_token_ids": self.tokenizer(texts, add_special_tokens=False)["input_ids"],
            "response_ids": [list(reply["token_ids"]) for reply in replies],
            "rewards": [await self.reward(reply["text"], row) for reply, row in rows],
            "loss_masks": [[1] * len(reply["token_ids"]) for reply in replies],
            "stop_reasons": [reply["finish_reason"] for reply in replies],
            "rollout_metrics": {},
            "rollout_logprobs": None,
        }


class ArcticPPOTrainer(RayPPOTrainer):
    def build_models(self):
        raise AssertionError("Our trainer must take this one's place.")


class ArcticRLExp(BasePPOExp):
    def __init__(self, renamed):
        self.client = connect(renamed.trainer.policy.model.path)
        super().__init__(renamed)

    def get_train_dataset(self):
        """Without the eight processes that SkyRL would start to filter it."""
        return PromptDataset(self.cfg.data.train_data, self.tokenizer, self.cfg.trainer.max_prompt_length, 0)

    def get_generator(self, cfg, tokenizer, inference_engine_client):
        return Generator(self.client, tokenizer)

    def get_trainer(self, **keywords):
        return ArcticPPOTrainer(**keywords)

    def _setup_trainer(self):
        parts = {name: getattr(self, name) for name in ("cfg", "tokenizer", "train_dataset", "eval_dataset")}
        generator = self.get_generator(self.cfg, self.tokenizer, None)
        self.trainer = self.get_trainer(
            tracker=self.get_tracker(), generator=generator, inference_engine_client=None, **parts
        )
        self.trainer.build_models()
        return self.trainer
