# Multi-turn with a tool: when the model writes "3 + 4", a calculator answers and the model replies again.
framework: verl

remote_backend:
  backend: onprem

data:
  custom_cls: {path: "pkg://arctic_plugins.verl.dataset", name: ProblemDataset}
  train_files: "arithmetic:train"
  val_files: "arithmetic:test"
  train_batch_size: 4
  max_prompt_length: 64
  max_response_length: 64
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
    agent: {default_agent_loop: tool_agent}
    multi_turn:
      enable: true
      max_assistant_turns: 2
      format: arctic_sums
      function_tool_path: "${arctic.file:calculator.py}"
    val_kwargs: {do_sample: true, temperature: 1.0, n: 4}

trainer:
  project_name: arctic
  experiment_name: calculator
  logger: [console]
  total_training_steps: 24
  test_freq: 24
  save_freq: 24
