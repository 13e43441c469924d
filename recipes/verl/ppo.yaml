# The sums of `arithmetic`, learnt by PPO with a critic. Runs on a laptop's CPU.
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
  adv_estimator: gae

critic:
  model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
  optim: {lr: 2.0e-5, weight_decay: 0.0}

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
  experiment_name: ppo
  logger: [console]
  # A new value head is noise, so the critic learns alone until this step.
  critic_warmup: 4
  total_training_steps: 40
  test_freq: 40
  save_freq: 40
