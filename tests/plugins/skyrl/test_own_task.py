import sys

import pytest

from arctic_core import ConfigError
from arctic_core.cli.recipes import load_recipe
from arctic_plugins.skyrl.experiment import ArcticExperiment
from arctic_plugins.skyrl.launcher import command
from arctic_plugins.skyrl.overrides import parse_overrides
from arctic_plugins.skyrl.problems import ProblemDataset
from arctic_plugins.tasks import Task
from tests.support import own_task


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_run_gives_the_reward_each_row_as_written(tiny_model, caplog):
    settings = [
        *own_task.write_task(),
        f"trainer.policy.model.path={tiny_model()}",
        *("trainer.train_batch_size=7", "trainer.policy_mini_batch_size=7", "trainer.max_training_steps=1"),
        *("generator.sampling_params.max_generate_length=8", "generator.n_samples_per_prompt=2"),
    ]
    words = command(load_recipe("skyrl/custom").settings, settings)
    ArcticExperiment(parse_overrides(words[3:])).run()
    own_task.check_run(caplog.text)


@pytest.mark.parametrize("text", [own_task.INSTRUCTION, "no", "010", "[a, b]", "a: b", "a\x85\u2028\n😀", ""])
def test_task_values_are_plain_text_in_a_recipe_and_on_the_command_line(text):
    for words in (command({"task": {"instruction": text}}, []), command({}, [f"task.instruction={text}"])):
        assert Task.of(parse_overrides(words[3:]).task).instruction == text


def test_a_file_that_the_recipe_would_not_read_is_refused():
    with pytest.raises(ConfigError, match=r"task\.train would not be read"):
        command(load_recipe("skyrl/gsm8k").settings, ["task.train=mine.csv"])


def test_messages_reach_skyrl_whole_and_long_prompts_are_named(caplog):
    own_task.write_rows(
        "a.jsonl", [{"prompt": each, "answer": 1} for each in (own_task.CHAT, "x" * 200, "y")]
    )
    dataset = ProblemDataset("a.jsonl", own_task.tool_tokenizer(), 200, 0, task=Task(instruction=""))
    expected = [own_task.CHAT, [{"role": "user", "content": "y"}]]
    assert [dataset[n][0] for n in (0, 1, 0)] == [*expected, own_task.CHAT]
    assert "1 of 3 prompts are over trainer.max_prompt_length=200. Row 2 of a.jsonl" in caplog.text
