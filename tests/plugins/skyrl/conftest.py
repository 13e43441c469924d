import json

import pytest

pytestmark = pytest.mark.skyrl


@pytest.fixture
def overrides(tiny_model, tmp_path):
    """SkyRL's command line for a small run of the `vowels` environment."""

    def build(*changes, failing_rows=()):
        rows = [
            {
                "prompt": [{"role": "user", "content": f"say {n}"}],
                "env_class": "vowels",
                "fails": n in failing_rows,
            }
            for n in range(8)
        ]
        data = tmp_path / f"rows{len(failing_rows)}.jsonl"
        data.write_text("\n".join(map(json.dumps, rows)))
        return [
            *(
                f"data.train_data=[{data}]",
                f"data.val_data=[{data}]",
                f"trainer.policy.model.path={tiny_model()}",
            ),
            *(f"trainer.ckpt_path={tmp_path / 'run'}", f"trainer.export_path={tmp_path / 'exports'}"),
            *(
                "trainer.train_batch_size=4",
                "trainer.policy_mini_batch_size=4",
                "generator.n_samples_per_prompt=4",
            ),
            *("trainer.max_prompt_length=64", "generator.sampling_params.max_generate_length=12"),
            *(
                "trainer.policy.optimizer_config.lr=1e-3",
                "trainer.logger=console",
                "trainer.eval_interval=-1",
            ),
            "trainer.print_example_interval=-1",
            *changes,
        ]

    return build


@pytest.fixture
def train(overrides):
    """Runs SkyRL's loop in this process, and returns what it logged at each step and its batches."""
    from skyrl.train.utils.callbacks import TrainingCallback

    from arctic_plugins.skyrl.experiment import ArcticExperiment
    from arctic_plugins.skyrl.overrides import parse_overrides
    from tests.plugins.skyrl import environments  # noqa: F401

    def run(*changes, **options):
        logs, batches = {}, []

        class Recorder(TrainingCallback):
            def on_log(self, trainer, callback_input, control):
                logs[callback_input.global_step] = callback_input.logs

            def on_step_end(self, trainer, callback_input, control):
                batches.append(callback_input.batch)

        class Recorded(ArcticExperiment):
            def _setup_trainer(self):
                trainer = super()._setup_trainer()
                trainer.add_callback(Recorder())
                return trainer

        Recorded(parse_overrides(overrides(*changes, **options))).run()
        return logs, batches

    return run
