# Teaches a 135M model to answer sums of two digits with the number alone. Runs on a laptop's CPU.
framework: verl

remote_backend:
  backend: onprem

data:
  custom_cls: {path: "pkg://arctic_plugins.verl.dataset", name: ProblemDataset}
  train_files: "arithmetic:train"
  val_files: "arithmetic:test"
  train_batch_size: 4
  max_prompt_length: 64
  max_response_length: 10
  seed: 0

reward:
  custom_reward_function: {path: "pkg://arctic_plugins.verl.reward"}

algorithm:
  adv_estimator: grpo

critic:
  enable: false

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    enable_gradient_checkpointing: false
  actor:
    optim: {lr: 1.0e-5, weight_decay: 0.0}
    ppo_mini_batch_size: 4
  rollout:
    n: 8
    val_kwargs: {do_sample: true, temperature: 1.0, n: 4}

trainer:
  project_name: arctic
  experiment_name: arithmetic
  logger: [console]
  total_training_steps: 24
  test_freq: 24
  save_freq: 24
