# verl's own keys, as the Arctic backend needs them.
task: {train: null, test: null, reward: null, instruction: null}

trainer:
  n_gpus_per_node: 1
  # verl reads this first, so that a setting that we refuse is reported before Ray starts.
  use_v1: "${arctic.checked:}"
  # For arctic-platform's recipes, which set both.
  remote_backend: arctic
  use_legacy_worker_impl: disable
  v1:
    trainer_mode: "${arctic.trainer_mode:sync}"

actor_rollout_ref:
  actor:
    use_dynamic_bsz: true
  rollout:
    name: arctic
    tensor_model_parallel_size: 1
    agent:
      num_workers: "${arctic.num_workers:}"
      agent_loop_manager_class: arctic_plugins.verl.agent_loops.ArcticLoopManager

data:
  # A data set gets only this block.
  task: ${task}
  task_scorer: ${reward.custom_reward_function.path}
  # verl's default of eight of each kind of worker hangs or crawls on a small machine.
  dataloader_num_workers: 0
reward:
  num_workers: "${arctic.num_workers:}"
transfer_queue:
  backend:
    SimpleStorage:
      num_data_storage_units: 1
ray_kwargs:
  ray_init:
    num_cpus: "${arctic.ray_cpus:${transfer_queue.backend.SimpleStorage.num_data_storage_units}}"
    include_dashboard: false
    # Read before Ray starts too, and by every entry point. Many recipes set trainer.use_v1 themselves.
    ignore_reinit_error: "${arctic.checked:}"
    runtime_env:
      env_vars:
        # TransferQueue otherwise takes eight threads from the engine for each small copy.
        TQ_NUM_THREADS: "1"
        # The engine asks for huge pages too, but verl has made tensors by then.
        THP_MEM_ALLOC_ENABLE: "1"
