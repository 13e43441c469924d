"""The task's problems as a SkyRL data set and a skyrl-gym environment."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import skyrl_gym
from skyrl.train.dataset import PromptDataset
from skyrl_gym.envs.base_text_env import BaseTextEnv

from arctic_plugins.adapter.notices import notify
from arctic_plugins.tasks import Task, load_sources
from arctic_plugins.tasks.prompts import Rows, describe_long, prompt_lengths
from arctic_plugins.tasks.rewards import find_reward

logger = logging.getLogger(__name__)

ENV_CLASS = "arctic_problems"
RETRY_MESSAGE = {"role": "user", "content": "That is wrong. Try again."}


class ProblemDataset(PromptDataset):
    """Each entry of `data.train_data` and `data.val_data` is a source for `load_problems`."""

    def __init__(
        self, *arguments: Any, task: Task, template_options: Mapping[str, Any] | None = None
    ) -> None:
        self._task, self._template_options = task, template_options or {}
        super().__init__(*arguments)

    def _read_files_and_tokenize(self) -> None:
        problems, limit = load_sources(self.datasets, self._task), self.max_prompt_length
        render = partial(
            self.tokenizer.apply_chat_template,
            add_generation_prompt=True,
            tokenize=False,
            **self._template_options,
        )
        lengths = prompt_lengths(problems, render, self.tokenizer)
        if long := describe_long(problems, lengths, limit, "trainer.max_prompt_length"):
            notify(logger, f"{long} They are left out.")
        self.dataframe = Rows(
            {
                self.prompt_key: problem.messages,
                "answer": problem.answer,
                "question": problem.question,
                "columns": problem.columns,
                "arctic_reward": self._task.reward or "",
                "data_source": "problems",
            }
            for problem, length in zip(problems, lengths, strict=True)
            if length <= limit
        )


def check_task(cfg: Any) -> None:
    if cfg.environment.env_class == ENV_CLASS:
        load_sources(cfg.data.train_data, task := Task.of(cfg.task))
        load_sources((cfg.data.val_data or []) if cfg.trainer.eval_interval > 0 else [], task)


class ProblemEnv(BaseTextEnv):
    """A wrong answer may be tried again while turns remain. A right one earns 1 / the turns taken."""

    def __init__(self, env_config: Any, extras: dict[str, Any]) -> None:
        super().__init__()
        self._problem, self.max_turns = extras, extras["max_turns"]

    def step(self, action: str) -> Any:
        self.turns += 1
        row = self._problem
        reward = find_reward(row["arctic_reward"])(action, row["answer"], row["question"], row.get("columns"))
        done = reward > 0 or self.turns >= self.max_turns
        observations = [] if done else [dict(RETRY_MESSAGE)]
        return {"observations": observations, "reward": reward / self.turns, "done": done, "metadata": {}}

    def get_metrics(self) -> dict[str, Any]:
        return {"turns": self.turns}


skyrl_gym.register(ENV_CLASS, f"{__name__}:ProblemEnv")
