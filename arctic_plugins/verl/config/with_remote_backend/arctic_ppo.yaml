# verl's PPO config with the Arctic backend selected.
defaults:
  - ppo_trainer
  - arctic_hooks
  - arctic_defaults
  - _self_
  - override /remote_backend@remote_backend: arctic

trainer:
  remote_backend: arctic
