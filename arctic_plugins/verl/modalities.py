"""Tells from a recipe's data whether it has images, and refuses video and audio before any job starts."""

import importlib.util
import re
from collections.abc import Collection
from typing import Any

from omegaconf import DictConfig

from arctic_core import ConfigError
from arctic_plugins.adapter import data_files, images
from arctic_plugins.tasks import load_sources
from arctic_plugins.verl.task import has_our_dataset, task_of

OTHER_MEDIA = ("video", "audio")
# The multimodal data sets that verl's own scripts prepare.
IMAGE_SETS, VIDEO_SETS = (re.compile(names, re.IGNORECASE) for names in ("geo3k|openr1mm", "tinyllava"))


def settings(config: DictConfig, *, config_only: bool) -> dict[str, Any]:
    """The client's. Without images a model loads for text alone, which needs no vision extra."""
    if not (_has_images(config, config_only) or config.remote_backend.get("images")):
        return {}
    roles = config.actor_rollout_ref
    is_left_out_of_lora = roles.model.lora.rank and roles.model.lora.freeze_vision_model  # Megatron's keys
    is_frozen = bool(roles.actor.freeze_vision_tower or is_left_out_of_lora)
    return {"images": True, "freeze_vision_tower": is_frozen}


def check(config: DictConfig, stated: Collection[str], *, config_only: bool) -> None:
    """Where the data cannot be read, the keys that the command has `stated` and the files' names decide."""
    files = _files(config)
    if config_only or not all(map(data_files.can_be_read, files)):
        for medium in OTHER_MEDIA:
            if (key := f"data.{medium}_key") in stated:
                data_files.refuse_medium(medium, key)
        for file in filter(VIDEO_SETS.search, files):
            data_files.refuse_medium("video", f"the name of {file}")


def check_data(config: DictConfig) -> None:
    """Before Ray starts. A task's own refusals come when it is loaded."""
    if not has_our_dataset(config):
        _has_images(config, config_only=False)


def _files(config: DictConfig) -> list[str]:
    return [
        str(file)
        for given in (config.data.train_files, config.data.val_files)
        for file in ([given] if isinstance(given, str) else given or ())
    ]


def _has_images(config: DictConfig, config_only: bool) -> bool:
    """Images that this misses are refused when they arrive."""
    files, data = _files(config), config.data
    if config_only:
        return any(map(IMAGE_SETS.search, files))
    is_vision_model = images.is_vision_model(config.actor_rollout_ref.model.path)
    if has_our_dataset(config):  # which itself refuses images for another model
        return is_vision_model and any(each.images for each in load_sources(files, task_of(data)))
    if data.custom_cls.path and not is_vision_model:  # a data set of the user's own may drop the columns
        return False
    columns = {medium: name for medium in ("image", *OTHER_MEDIA) if (name := data.get(f"{medium}_key"))}
    found = [
        data_files.has_images(file, data.prompt_key, columns)
        if data_files.can_be_read(file)
        else IMAGE_SETS.search(file)
        for file in files
    ]
    if any(found) and not (data.custom_cls.path or importlib.util.find_spec("qwen_vl_utils")):
        # Its filter of long prompts would take each failure for one.
        raise ConfigError("verl's data set reads images with qwen_vl_utils. Install qwen-vl-utils.")
    return any(found)
