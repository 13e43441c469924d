# GRPO with a KL penalty on GSM8K. Sized for a CPU; on GPUs, raise the model and the batch sizes.
framework: verl

remote_backend:
  backend: onprem

data:
  custom_cls: {path: "pkg://arctic_plugins.verl.dataset", name: ProblemDataset}
  # Or your own .jsonl, .json or .parquet files with "question" and "answer" columns.
  train_files: "openai/gsm8k:main:train"
  val_files: "openai/gsm8k:main:test"
  val_max_samples: 64
  train_batch_size: 8
  max_prompt_length: 320
  max_response_length: 192
  filter_overlong_prompts: true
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
    optim: {lr: 2.0e-6}
    ppo_mini_batch_size: 4
    ppo_max_token_len_per_gpu: 2048
    use_kl_loss: true
    kl_loss_coef: 0.001
  rollout:
    n: 8

trainer:
  project_name: arctic
  experiment_name: gsm8k
  logger: [console]
  total_training_steps: 100
  test_freq: 20
  save_freq: 20
  max_actor_ckpt_to_keep: 2
