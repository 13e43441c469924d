"""A program in the shape of SkyRL's examples, which knows nothing of us. Its student follows a teacher."""

import os
import sys
from dataclasses import dataclass

import ray
from skyrl.backends.skyrl_train.utils.ppo_utils import AdvantageEstimatorRegistry
from skyrl.train.config import AlgorithmConfig, make_config
from skyrl.train.entrypoints.main_base import BasePPOExp
from skyrl.train.trainer import RayPPOTrainer
from skyrl.train.utils import initialize_ray, validate_cfg


@dataclass
class Algorithm(AlgorithmConfig):
    pull: float = 1.0


class Student(RayPPOTrainer):
    def apply_reward_kl_penalty(self, data):
        gap = data["base_action_log_probs"] - data["action_log_probs"]
        data["rewards"] = (
            self.cfg.trainer.algorithm.pull * float(os.environ["OWN_SCALE"]) * gap * data["loss_mask"]
        )
        return data


class Experiment(BasePPOExp):
    def get_trainer(self, *arguments, **keywords):
        return Student(*arguments, **keywords)


@ray.remote(num_cpus=1)
def entry(cfg):
    Experiment(cfg).run()
    return "trained"


if __name__ == "__main__":
    if "as_given" not in AdvantageEstimatorRegistry.list_available():
        AdvantageEstimatorRegistry.register(
            "as_given", lambda token_level_rewards, **_: [token_level_rewards] * 2
        )
    config = make_config(algorithm_cls=Algorithm).from_cli_overrides(sys.argv[1:])
    validate_cfg(config)
    initialize_ray(config)
    assert ray.get(entry.options(runtime_env={"env_vars": {"OWN_SCALE": "2"}}).remote(config)) == "trained"
