# @package _global_

# Any other key of ArcticRLClientConfig can be added with a leading "+". Null leaves the choice to us.
remote_backend:
  backend: onprem
  comm_protocol: null
  url: null
  training_gpus: 1
  sampling_gpus: 1
  log_prob_gpus: null
  device: auto
  dtype: null
  merge_lora: false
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
    cortex_host: null
    cortex_database: null
    cortex_schema: null
    cortex_endpoint: null
    cortex_pat_env_var: null
    cortex_base_url: null
    cortex_connection: null
    cortex_hardware: null
    cortex_idle_timeout_s: null

trainer:
  n_gpus_per_node: 1
  v1:
    trainer_mode: "${arctic.trainer_mode:}"

actor_rollout_ref:
  actor:
    use_dynamic_bsz: true
  rollout:
    name: arctic
    tensor_model_parallel_size: 1
    agent:
      num_workers: "${arctic.helpers:}"

# verl's default of eight of each helper hangs or crawls on a small machine.
data:
  dataloader_num_workers: 0
reward:
  num_workers: "${arctic.helpers:}"
transfer_queue:
  backend:
    SimpleStorage:
      num_data_storage_units: 1
ray_kwargs:
  ray_init:
    num_cpus: "${arctic.ray_cpus:${transfer_queue.backend.SimpleStorage.num_data_storage_units}}"
    include_dashboard: false
    runtime_env:
      env_vars:
        # TransferQueue otherwise takes eight threads from the engine for each small copy.
        TQ_NUM_THREADS: "1"
        # The engine asks for huge pages too, but verl has made tensors by then.
        THP_MEM_ALLOC_ENABLE: "1"
