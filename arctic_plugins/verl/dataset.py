"""The task's problems as verl's `data.custom_cls`."""

import asyncio
import json
from typing import Any

import numpy as np
from verl.utils.dataset.rl_dataset import RLHFDataset

from arctic_core import ConfigError, read_picture
from arctic_plugins.adapter.images import processor_of
from arctic_plugins.adapter.notices import notify
from arctic_plugins.tasks import Task, load_sources
from arctic_plugins.tasks.problems import Problem
from arctic_plugins.tasks.prompts import DATA_SOURCE, Rows, check_chats, check_prompts, renderer
from arctic_plugins.verl import images
from arctic_plugins.verl.task import task_of
from arctic_plugins.verl.upstream import DatasetHooks

# verl writes these into `extra_info` before it calls a reward.
VERL_INFO_KEYS = {"num_turns", "rollout_reward_scores"}


class ProblemDataset(DatasetHooks, RLHFDataset):
    """Each entry of `data.train_files` and `data.val_files` is a source for `load_problems`."""

    def load_rows(self) -> None:
        task = task_of(self.config)
        problems = load_sources(self.data_files, task)
        self._has_images = any(problem.images for problem in problems)
        order = np.arange(len(problems))
        if 0 < self.max_samples < len(problems):
            order = np.random.default_rng(self.seed).permutation(order) if self.shuffle else order
            order = order[: self.max_samples]
        kept = order[self._which_to_keep([problems[index] for index in order])]
        self.dataframe = Rows(self._row(index, problems[index], task) for index in kept.tolist())
        self._check_a_batch_is_filled()

    @classmethod
    async def process_multi_modal_info(cls, messages: list[Any], image_patch_size: Any, config: Any) -> Any:
        """verl's own needs `qwen_vl_utils`, which resizes each picture as if it were for a Qwen model."""
        parts = [
            part for each in messages if isinstance(each.get("content"), list) for part in each["content"]
        ]
        sources = [part["image"] for part in parts if part["type"] == "image"]
        return [await asyncio.to_thread(read_picture, source) for source in sources] or None, None, None

    def _check_a_batch_is_filled(self) -> None:
        """verl would start its jobs, and then divide by an epoch of no steps."""
        files, batch_size = self.config.train_files, self.config.train_batch_size
        own = list(self.data_files), self.max_samples
        is_for_training = own == ([files] if isinstance(files, str) else files, self.config.train_max_samples)
        if is_for_training and len(self) < batch_size:
            raise ConfigError(
                f"{len(self)} prompts are left to train on, fewer than data.train_batch_size={batch_size}."
            )

    def _which_to_keep(self, problems: list[Problem]) -> list[bool]:
        """verl's own filter is silent, and takes a prompt that it fails on for a long one."""
        tools = {"tools": self.tool_schemas} if self.tool_schemas else {}
        options = {**self.apply_chat_template_kwargs, **tools}
        limit = self.max_prompt_length, "data.max_prompt_length"
        if self._has_images:
            processor = processor_of(
                self.tokenizer.name_or_path,
                images.plain(self.mm_processor_kwargs),
                trust_remote_code=self.config.get("trust_remote_code"),
            )
            fits, long = check_chats(problems, processor, options, *limit)
        else:
            render = renderer(self.processor or self.tokenizer, options)
            fits, long = check_prompts(problems, self.tokenizer, render, *limit)
        if long:
            if self.filter_overlong_prompts and any(fits):
                notify(f"{long} They are left out.")
            elif not self.filter_overlong_prompts and self.truncation == "left" and not self._has_images:
                notify(f"{long} Their starts are cut off.")
            else:  # verl's agent loop would cut off their starts, whatever data.truncation says
                remedy = "" if self.filter_overlong_prompts else ", or set data.filter_overlong_prompts=true"
                raise ConfigError(f"{long} Raise the limit{remedy}.")
        return fits if self.filter_overlong_prompts else [True] * len(fits)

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
            self.prompt_key: problem.chat if self._has_images else problem.messages,
            "data_source": source,
            "reward_model": {"style": "rule", "ground_truth": problem.answer},
            "extra_info": info,
        }
