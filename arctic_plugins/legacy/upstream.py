"""All that the old client takes from the private side of SkyRL's merged `integrations/arctic_rl`.

The integration shows us none of its config, so this reads it from the frames that call our factory. A caller
that only resembles it is refused, because it would train on something other than its config.
"""

import inspect
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Executor, Future
from types import FrameType
from typing import Any

from arctic_core import ConfigError, LossError
from arctic_plugins.skyrl.version import require_skyrl

TRAINER = "ArcticPPOTrainer"
# What that class defines. Our trainer does the work of these, and of no others.
TRAINER_METHODS = {
    "__init__",
    "build_models",
    "compute_advantages_and_returns",
    "fwd_logprobs_values_reward",
    "train_critic_and_policy",
}


def unrecognised(difference: str) -> ConfigError:
    return ConfigError(
        f"The caller looks like SkyRL's integrations.arctic_rl, but {difference}, so its config would not be "
        "honoured. Use the unedited integration, or trainer.override_entrypoint=arctic_plugins.skyrl, which "
        "also takes a trainer and a generator of your own."
    )


class _WatchedPool(Executor):
    """Keeps the outcome of each reward, because the generator turns a failure into 0."""

    def __init__(self, pool: Executor) -> None:
        self._pool = pool
        self.futures: list[Future[Any]] = []

    def submit(self, function: Any, /, *arguments: Any, **keywords: Any) -> Future[Any]:
        self.futures.append(self._pool.submit(function, *arguments, **keywords))
        return self.futures[-1]


def _stop_on_failed_rewards(generator: Any) -> None:
    if not hasattr(generator, "_scoring_pool"):
        raise unrecognised(f"its generator {type(generator).__name__} has no _scoring_pool")
    pool = generator._scoring_pool = _WatchedPool(generator._scoring_pool)
    generate = generator.generate

    async def checked(input_batch: Any) -> Any:
        pool.futures.clear()
        output = await generate(input_batch)
        if errors := [error for future in pool.futures if (error := future.exception())]:
            raise LossError(f"{len(errors)} rewards failed, the first with {errors[0]!r}.") from errors[0]
        return output

    generator.generate = checked


def replace_trainer(experiment: Any, build: Callable[..., Any]) -> None:
    """`build` takes the keywords of `get_trainer`. The experiment's own generator stays."""

    def get_trainer(**keywords: Any) -> Any:
        keywords["generator"].skyrl_gym_cfg = keywords["cfg"].environment.skyrl_gym
        _stop_on_failed_rewards(keywords["generator"])
        return build(**keywords)

    experiment.get_trainer = get_trainer


def skip_peer_access_check() -> None:
    """It would start a second Ray and wait for two GPUs, to tune a link that is not used."""
    from skyrl.train.utils import utils

    utils.peer_access_supported = lambda *_, **__: True


def _locals_of_type(frames: list[FrameType], module: str, name: str) -> list[Any]:
    """Nothing is imported: without the class, there are no instances."""
    if (kind := getattr(sys.modules.get(module), name, None)) is None:
        return []
    values = (value for frame in frames for value in list(frame.f_locals.values()))
    return list({id(value): value for value in values if issubclass(type(value), kind)}.values())


def _check_trainer(experiment: Any) -> None:
    """All that we replace must be the integration's own."""
    get_trainer = inspect.unwrap(type(experiment).get_trainer)
    trainer = get_trainer.__globals__.get(TRAINER)
    if get_trainer.__qualname__ != "ArcticRLExp.get_trainer" or TRAINER not in get_trainer.__code__.co_names:
        raise unrecognised(f"it gets its trainer from {get_trainer.__qualname__}")
    own = (each for each in trainer.__mro__ if not each.__module__.startswith(("skyrl.", "builtins")))
    methods = {name for each in own for name, value in vars(each).items() if inspect.isroutine(value)}
    if added := sorted(methods - TRAINER_METHODS):
        raise unrecognised(f"its {TRAINER} also has {', '.join(added)}")


def find_integration() -> tuple[Any, Any]:
    """The config and experiment among our callers' locals, by type. The driver has no experiment."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    configs = _locals_of_type(frames, "skyrl.train.config", "SkyRLTrainConfig")
    configs = [cfg for cfg in configs if getattr(cfg.trainer, "arctic_rl", None) is not None]
    if not configs and not any(TRAINER in frame.f_globals for frame in frames):
        return None, None
    experiments = _locals_of_type(frames, "skyrl.train.entrypoints.main_base", "BasePPOExp")
    if len(configs) != 1 or len(experiments) > 1:
        raise unrecognised(
            f"it has {len(configs)} configs with trainer.arctic_rl and {len(experiments)} experiments"
        )
    require_skyrl()
    for experiment in experiments:
        _check_trainer(experiment)
    return configs[0], next(iter(experiments), None)
