"""verl's SFT trainers on any Arctic backend: `python -m arctic_plugins.verl.sft`."""

TRAINERS = ("verl.trainer.sft_trainer", "verl.trainer.sft_trainer_ray")
