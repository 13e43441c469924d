# verl's PPO config with the Arctic backend selected.
defaults:
  - ppo_trainer
  - remote_backend: arctic
  - arctic_defaults
  - _self_
