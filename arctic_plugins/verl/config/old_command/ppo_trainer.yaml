# Stands before verl's own, which has no `remote_backend` group for arctic-platform's commands to choose from.
defaults:
  - _generated_ppo_trainer
  - optional remote_backend: null
  - _self_
