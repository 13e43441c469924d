"""The `task` block among verl's own keys, which can leave it without effect."""

from dataclasses import replace
from typing import Any

from arctic_core import ConfigError
from arctic_plugins.tasks import Task, load_sources
from arctic_plugins.verl import images

DATASET, REWARD = "pkg://arctic_plugins.verl.dataset", "pkg://arctic_plugins.verl.reward"


def task_of(data: Any) -> Task:
    """From verl's `data` block, which is all that a data set gets."""
    task, scorer = Task.of(data.get("task")), data.get("task_scorer", REWARD)
    if _is_ours(scorer, REWARD):
        return task
    if task.reward:
        raise ConfigError(
            f"task.reward would not be called, as reward.custom_reward_function.path={scorer}. Leave one "
            f"out, or set that to {REWARD}."
        )
    return replace(task, is_scored_elsewhere=True)


def has_our_dataset(config: Any) -> bool:
    return _is_ours(config.data.custom_cls.path, DATASET)


def check_task(config: Any) -> None:
    if has_our_dataset(config):
        for sources in (config.data.train_files, config.data.val_files):
            if any(problem.images for problem in load_sources(sources, task_of(config.data))):
                images.processor(config)  # which refuses a model that takes none


def _is_ours(path: str | None, ours: str) -> bool:
    """verl takes a module's name or its file."""
    return str(path).removesuffix(".py").replace("/", ".").endswith(ours.removeprefix("pkg://"))
