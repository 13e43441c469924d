# Where verl calls us before it starts Ray. A recipe can add any key that is null here with a leading "+".
hydra:
  callbacks:
    arctic:
      _target_: arctic_plugins.verl.selection.Selection

trainer:
  # verl reads this first, so that a setting that we refuse is reported before Ray starts.
  use_v1: "${arctic.checked:}"
  # For arctic-platform's recipes, which set both.
  remote_backend: null
  use_legacy_worker_impl: null

ray_kwargs:
  ray_init:
    # Read before Ray starts too, and by every entry point. Many recipes set trainer.use_v1 themselves.
    configure_logging: "${arctic.checked:}"
    include_dashboard: null
