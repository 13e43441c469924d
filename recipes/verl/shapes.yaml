# GRPO on generated pictures: a 256M model is asked to count circles, with the number alone. Needs the vision extra.
framework: verl

remote_backend:
  backend: onprem

data:
  custom_cls: {path: "pkg://arctic_plugins.verl.dataset", name: ProblemDataset}
  train_files: "shapes:train"
  val_files: "shapes:test"  # on shapes:shuffled, looking is no help
  train_batch_size: 6
  max_prompt_length: 128
  max_response_length: 4
  mm_processor_kwargs: {+do_image_splitting: false}
  seed: 0

reward:
  custom_reward_function: {path: "pkg://arctic_plugins.verl.reward"}

algorithm:
  adv_estimator: grpo

critic:
  enable: false

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolVLM-256M-Instruct
    enable_gradient_checkpointing: false
  actor:
    optim: {lr: 1.0e-5, weight_decay: 0.0}
    ppo_mini_batch_size: 6
    freeze_vision_tower: true
  rollout:
    n: 8
    val_kwargs: {do_sample: true, temperature: 1.0, n: 4}

trainer:
  project_name: arctic
  experiment_name: shapes
  logger: [console]
  total_training_steps: 24
  test_freq: 24
  save_freq: 24
