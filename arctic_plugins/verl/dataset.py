"""The task's problems as verl's `data.custom_cls`."""

import json
import logging
from typing import Any

import numpy as np
from verl.utils.dataset.rl_dataset import RLHFDataset

from arctic_core import ConfigError
from arctic_plugins.adapter.notices import notify
from arctic_plugins.tasks import Task, load_sources
from arctic_plugins.tasks.problems import Message, Problem
from arctic_plugins.tasks.prompts import Rows, describe_long, prompt_lengths
from arctic_plugins.verl.task import task_of

logger = logging.getLogger(__name__)

DATA_SOURCE = "problems"
# verl writes these into `extra_info` before it calls a reward.
VERL_INFO_KEYS = {"num_turns", "rollout_reward_scores"}


class ProblemDataset(RLHFDataset):
    """Each entry of `data.train_files` and `data.val_files` is a source for `load_problems`."""

    def _download(self, use_origin_parquet: bool = False) -> None:
        """`load_problems` fetches what it needs."""

    def _read_files_and_tokenize(self) -> None:
        task = task_of(self.config)
        problems = load_sources(self.data_files, task)
        order = np.arange(len(problems))
        if 0 < self.max_samples < len(problems):
            order = np.random.default_rng(self.seed).permutation(order) if self.shuffle else order
            order = order[: self.max_samples]
        chosen = [problems[index] for index in order]
        self.dataframe = Rows(
            self._row(index, problem, task)
            for index, problem, is_kept in zip(
                order.tolist(), chosen, self._which_to_keep(chosen), strict=True
            )
            if is_kept
        )
        self._check_a_batch_is_filled()

    def _check_a_batch_is_filled(self) -> None:
        """verl would start its jobs, and then divide by an epoch of no steps."""
        files, batch_size = self.config.train_files, self.config.train_batch_size
        own = list(self.data_files), self.max_samples
        is_for_training = own == ([files] if isinstance(files, str) else files, self.config.train_max_samples)
        if is_for_training and len(self) < batch_size:
            raise ConfigError(
                f"{len(self)} prompts are left to train on, fewer than data.train_batch_size={batch_size}."
            )

    def _render(self, messages: list[Message]) -> str:
        options = {**self.apply_chat_template_kwargs, "add_generation_prompt": True, "tokenize": False}
        options |= {"tools": self.tool_schemas} if self.tool_schemas else {}
        template: Any = self.processor or self.tokenizer
        return str(template.apply_chat_template(messages, **options))

    def _which_to_keep(self, problems: list[Problem]) -> list[bool]:
        """verl's own filter is silent, and takes a prompt that it fails on for a long one."""
        lengths, limit = prompt_lengths(problems, self._render, self.tokenizer), self.max_prompt_length
        if long := describe_long(problems, lengths, limit, "data.max_prompt_length"):
            if self.filter_overlong_prompts and min(lengths) <= limit:
                notify(logger, f"{long} They are left out.")
            elif not self.filter_overlong_prompts and self.truncation == "left":
                notify(logger, f"{long} Their starts are cut off.")
            else:  # verl's agent loop would cut off their starts, whatever data.truncation says
                remedy = "" if self.filter_overlong_prompts else ", or set data.filter_overlong_prompts=true"
                raise ConfigError(f"{long} Raise the limit{remedy}.")
        return [length <= limit or not self.filter_overlong_prompts for length in lengths]

    def _row(self, index: int, problem: Problem, task: Task) -> dict[str, Any]:
        info = {"index": index, "question": problem.question, "arctic_reward": task.reward or ""}
        source = DATA_SOURCE
        if task.is_scored_elsewhere:
            own = problem.columns.get("extra_info")
            info |= problem.columns | (own if isinstance(own, dict) else {})
            source = problem.columns.get("data_source") or source
            if hidden := sorted(VERL_INFO_KEYS & info.keys()):
                raise ConfigError(
                    f"{problem.where} has the column {hidden[0]!r}, which verl overwrites. Rename it."
                )
        else:
            info["arctic_row"] = json.dumps([problem.answer, problem.columns])
        return {
            self.prompt_key: problem.messages,
            "data_source": source,
            "reward_model": {"style": "rule", "ground_truth": problem.answer},
            "extra_info": info,
        }
