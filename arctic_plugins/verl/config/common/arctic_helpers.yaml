# verl's own helpers, as the Arctic backend needs them where a recipe says nothing.
actor_rollout_ref:
  rollout:
    agent:
      # verl's default of eight of each kind of worker hangs or crawls on a small machine.
      num_workers: "${arctic.num_workers:}"
      agent_loop_manager_class: arctic_plugins.verl.agent_loops.ArcticLoopManager
data:
  # A data set gets only this block.
  task: ${oc.select:task,null}
  task_scorer: ${reward.custom_reward_function.path}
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
