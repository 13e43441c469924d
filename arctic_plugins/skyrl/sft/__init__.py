"""SkyRL's SFT trainer on any Arctic backend: `python -m arctic_plugins.skyrl.sft`."""
