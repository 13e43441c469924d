# GRPO on generated pictures: a 256M model is asked to count circles, with the number alone. Needs the vision extra.
framework: skyrl

remote_backend:
  backend: onprem
  freeze_vision_tower: true

data:
  train_data: ["shapes:train"]
  val_data: ["shapes:test"]  # on shapes:shuffled, looking is no help

environment:
  env_class: arctic_problems

generator:
  vision_language_generator: true
  inference_engine:
    engine_init_kwargs:
      mm_processor_kwargs: {do_image_splitting: false}
  n_samples_per_prompt: 8
  eval_n_samples_per_prompt: 4
  sampling_params: {max_generate_length: 4}
  eval_sampling_params: {max_generate_length: 4, temperature: 1.0}

trainer:
  policy:
    model: {path: HuggingFaceTB/SmolVLM-256M-Instruct}
    optimizer_config: {lr: 1.0e-5, weight_decay: 0.0}
  algorithm: {use_kl_loss: false, grpo_norm_by_std: true}
  max_prompt_length: 128
  train_batch_size: 6
  policy_mini_batch_size: 6
  epochs: 2
  max_training_steps: 24
  eval_interval: 24
  ckpt_interval: 24
  max_ckpts_to_keep: 1
  ckpt_path: checkpoints/skyrl/shapes
  export_path: checkpoints/skyrl/shapes/exports
  project_name: arctic
  run_name: shapes
  logger: console
