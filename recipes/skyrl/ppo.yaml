# The sums of `arithmetic`, learnt by PPO with a critic. Runs on a laptop's CPU.
framework: skyrl

remote_backend:
  backend: onprem

data:
  train_data: ["arithmetic:train"]
  val_data: ["arithmetic:test"]

environment:
  env_class: arctic_problems

generator:
  n_samples_per_prompt: 8
  eval_n_samples_per_prompt: 4
  sampling_params: {max_generate_length: 10}
  eval_sampling_params: {max_generate_length: 10, temperature: 1.0}

trainer:
  policy:
    model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
    optimizer_config: {lr: 1.0e-5, weight_decay: 0.0}
  critic:
    model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
    optimizer_config: {lr: 2.0e-5, weight_decay: 0.0}
  algorithm: {advantage_estimator: gae, use_kl_loss: false}
  max_prompt_length: 64
  train_batch_size: 4
  policy_mini_batch_size: 4
  critic_mini_batch_size: 4
  epochs: 2
  max_training_steps: 24
  eval_interval: 24
  ckpt_interval: 24
  max_ckpts_to_keep: 1
  ckpt_path: checkpoints/skyrl/ppo
  export_path: checkpoints/skyrl/ppo/exports
  project_name: arctic
  run_name: ppo
  logger: console
