"""The task's problems as a SkyRL data set and a skyrl-gym environment."""

from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any

import skyrl_gym
from skyrl_gym.envs.base_text_env import BaseTextEnv

from arctic_core import Processor
from arctic_plugins.adapter.notices import notify
from arctic_plugins.skyrl import images
from arctic_plugins.skyrl.upstream import DatasetHooks
from arctic_plugins.tasks import Task, load_sources
from arctic_plugins.tasks.prompts import DATA_SOURCE, Rows, check_chats, check_prompts, renderer
from arctic_plugins.tasks.rewards import find_reward

ENV_CLASS = "arctic_problems"
RETRY_MESSAGE = {"role": "user", "content": "That is wrong. Try again."}


class ProblemDataset(DatasetHooks):
    """Each entry of `data.train_data` and `data.val_data` is a source for `load_problems`."""

    def __init__(
        self,
        *arguments: Any,
        task: Task,
        options: Mapping[str, Any] | None = None,
        processor: Callable[[], Processor] | None = None,
    ) -> None:
        """`options` are for the chat template. `processor` is called if there are images."""
        self._task, self._options, self._processor = task, options or {}, processor
        super().__init__(*arguments)

    def load_rows(self) -> None:
        problems = load_sources(self.datasets, self._task)
        limit = self.max_prompt_length, "trainer.max_prompt_length"
        self.has_images = any(problem.images for problem in problems)
        if self.has_images and self._processor:
            fits, long = check_chats(problems, self._processor(), self._options, *limit)
        else:
            render = renderer(self.tokenizer, self._options)
            fits, long = check_prompts(problems, self.tokenizer, render, *limit)
        if long:
            notify(f"{long} They are left out.")
        self.dataframe = Rows(
            {
                self.prompt_key: problem.chat if problem.images else problem.messages,
                "answer": problem.answer,
                "question": problem.question,
                "columns": problem.columns,
                "arctic_reward": self._task.reward or "",
                "data_source": DATA_SOURCE,
            }
            for problem in compress(problems, fits)
        )


def check_task(cfg: Any) -> None:
    if cfg.environment.env_class == ENV_CLASS:
        problems = load_sources(cfg.data.train_data, task := Task.of(cfg.task))
        problems += load_sources((cfg.data.val_data or []) if cfg.trainer.eval_interval > 0 else [], task)
        if any(problem.images for problem in problems):
            images.processor(cfg)  # which refuses a model that takes none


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
