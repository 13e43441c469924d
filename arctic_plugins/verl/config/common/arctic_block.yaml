# Any other key of ArcticRLClientConfig can be added with a leading "+", which these take too while they are
# null. Null leaves the choice to the recipe, or to us.
backend: null
comm_protocol: null
url: null
training_gpus: null
sampling_gpus: null
log_prob_gpus: null
sampler: null
sampling_tp_size: null
# vLLM's own arguments. Add each with a leading "+".
sampler_options: {}
device: null
dtype: null
merge_lora: null
max_cache_tokens: null
startup_timeout_s: null
request_timeout_s: null
# Each key works with or without its prefix. Null falls back to CORTEX_* variables, then a Snowflake profile.
cortex:
  host: null
  database: null
  schema: null
  endpoint: null
  pat_env_var: null
  base_url: null
  connection: null
  hardware: null
  idle_timeout_s: null
  experiment_name: null
  source_checkpoint_info: {checkpoint_id: null, source_job_id: null, external_stage_path: null}
  # The service's own keys. Add each with a leading "+".
  training_config: {}
  inference_config: {}
  vllm_config: {}
  cortex_host: null
  cortex_database: null
  cortex_schema: null
  cortex_endpoint: null
  cortex_pat_env_var: null
  cortex_base_url: null
  cortex_connection: null
  cortex_hardware: null
  cortex_idle_timeout_s: null
  max_seq_len: null

# The keys of arctic-platform, so that its recipes still compose.
colocate: null
weight_sync: {cuda_ipc: null, low_memory: null}
comms: {protocol: null, drop_position_ids: null}
rollout:
  zorro_inference: {enable: null}
  speculative_decoding: {model: null}
train:
  load_balancer: null
  zorro_train: {enable: null, max_rollouts: null}
  determinism: {full: null, seed: null}
  logits:
    optimization: null
    optimization_peak_mem_size_in_gib: null
    compute_in_fp32: null
    compute_from_fp32_inputs: null
  deepspeed:
    log_level: null
    zero_optimization:
      stage: null
      offload_optimizer: {device: null}
      offload_param: {device: null}
