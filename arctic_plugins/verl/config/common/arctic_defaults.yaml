# What `arctic_ppo` changes of verl's defaults, so that a short command runs on one GPU.
defaults:
  - arctic_helpers
  - _self_

task: {train: null, test: null, reward: null, instruction: null}

trainer:
  n_gpus_per_node: 1
  v1:
    trainer_mode: "${arctic.trainer_mode:sync}"

actor_rollout_ref:
  actor:
    use_dynamic_bsz: true
  rollout:
    name: arctic
    tensor_model_parallel_size: 1
    agent:
      # verl lacks the key, so recipes add it with a "+". Ours is filled in later.
      agent_loop_manager_class: null
