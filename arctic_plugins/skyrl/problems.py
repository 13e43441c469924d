"""The task's problems as a SkyRL data set and a skyrl-gym environment."""

import logging
from typing import Any

import datasets
import skyrl_gym
from skyrl.train.dataset import PromptDataset
from skyrl_gym.envs.base_text_env import BaseTextEnv

from arctic_plugins.notices import notify
from arctic_plugins.rewards import find_reward
from arctic_plugins.tasks import Task, load_problems

logger = logging.getLogger(__name__)

ENV_CLASS = "arctic_problems"
RETRY_MESSAGE = {"role": "user", "content": "That is wrong. Try again."}


class ProblemDataset(PromptDataset):
    """Each entry of `data.train_data` and `data.val_data` is a source for `load_problems`."""

    def __init__(self, *arguments: Any, task: Task) -> None:
        self._task = task
        super().__init__(*arguments)

    def _read_files_and_tokenize(self) -> None:
        problems = [problem for source in self.datasets for problem in load_problems(source, self._task)]
        prompts = self.tokenizer.apply_chat_template(
            [problem.messages for problem in problems], add_generation_prompt=True, return_dict=False
        )
        rows = [
            {
                self.prompt_key: problem.messages,
                "answer": problem.answer,
                "question": problem.question,
                "arctic_reward": self._task.reward or "",
                "data_source": "problems",
            }
            for problem, prompt in zip(problems, prompts, strict=True)
            if len(prompt) <= self.max_prompt_length
        ]
        if num_long := len(problems) - len(rows):
            notify(logger, f"Left out {num_long} prompts that are over trainer.max_prompt_length.")
        self.dataframe = datasets.Dataset.from_list(rows)


class ProblemEnv(BaseTextEnv):
    """A wrong answer may be tried again while turns remain. A right one earns 1 / the turns taken."""

    def __init__(self, env_config: Any, extras: dict[str, Any]) -> None:
        super().__init__()
        self._problem, self.max_turns = extras, extras["max_turns"]

    def step(self, action: str) -> Any:
        self.turns += 1
        reward = find_reward(self._problem["arctic_reward"])(
            action, self._problem["answer"], self._problem["question"]
        )
        done = reward > 0 or self.turns >= self.max_turns
        observations = [] if done else [dict(RETRY_MESSAGE)]
        return {"observations": observations, "reward": reward / self.turns, "done": done, "metadata": {}}

    def get_metrics(self) -> dict[str, Any]:
        return {"turns": self.turns}


skyrl_gym.register(ENV_CLASS, f"{__name__}:ProblemEnv")
