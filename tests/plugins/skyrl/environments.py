"""A user's own entry point: it registers an environment and a loss, then hands over to ours."""

import skyrl_gym
from skyrl.backends.skyrl_train.utils.ppo_utils import register_policy_loss
from skyrl_gym.envs.base_text_env import BaseTextEnv

from arctic_plugins.skyrl import main  # noqa: F401


class Vowels(BaseTextEnv):
    """Rewards what a random model can find."""

    def __init__(self, env_config, extras):
        super().__init__()
        self.max_turns, self.fails = extras.get("max_turns", 1), extras["fails"]

    def step(self, action):
        self.turns += 1
        done = self.turns >= self.max_turns
        reward = sum(letter in "aeiou" for letter in action) / 10 / (not self.fails)
        return {
            "observations": [] if done else [{"role": "user", "content": "more"}],
            "reward": reward,
            "done": done,
        }


skyrl_gym.register("vowels", Vowels)


@register_policy_loss("squared_ratio")
def squared_ratio(log_probs, old_log_probs, advantages, config, loss_mask=None, rollout_logprobs=None):
    return -(advantages * (2 * (log_probs - old_log_probs)).exp() * loss_mask).sum(), {"mine": 1.0}
