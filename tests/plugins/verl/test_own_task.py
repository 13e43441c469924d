import json
import subprocess
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from arctic_core import ConfigError
from arctic_core.cli import main
from arctic_plugins.tasks import Task
from arctic_plugins.verl.dataset import ProblemDataset
from tests.support import own_task
from tests.support.tiny_models import tiny_tokenizer


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def dataset(verl_config):
    def build(rows, *overrides, tokenizer=None):
        own_task.write_rows("my rows.jsonl", rows)
        common = "data.train_files=my rows.jsonl[:9]", "data.train_batch_size=1"
        data = verl_config(*common, *overrides, recipe="verl/custom").data
        return ProblemDataset(data.train_files, tokenizer or tiny_tokenizer(), data)

    return build


def test_a_run_gives_the_reward_each_row_as_written(tiny_model):
    settings = [
        *own_task.write_task(),
        f"actor_rollout_ref.model.path={tiny_model()}",
        *("data.train_batch_size=7", "actor_rollout_ref.actor.ppo_mini_batch_size=7"),
        *("data.max_response_length=8", "actor_rollout_ref.rollout.n=2", "trainer.total_training_steps=1"),
    ]
    command = [Path(sys.executable).with_name("arctic-rl"), "run", "--run-dir", "run", "verl/custom"]
    own_task.check_run(subprocess.check_output([*command, *settings], text=True))
    assert Task.of(OmegaConf.load("run/config.yaml").data.task).instruction == own_task.INSTRUCTION
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["grad_norm"] > 0


def test_task_values_may_be_quoted_and_may_name_a_variable_or_a_setting(verl_config, monkeypatch):
    monkeypatch.setenv("MY_DATA", "/data")
    overrides = ["task.train=${oc.env:MY_DATA}/${trainer.project_name}.csv", "task.instruction='a, \\'b\\''"]
    config = verl_config(*overrides, "task.test=010", "task.reward=null", recipe="verl/custom")
    assert Task.of(config.data.task) == Task("/data/arctic.csv", "010", None, "a, 'b'")


def test_messages_reach_verl_whole_or_the_template_is_blamed(dataset, caplog):
    rows = [{"prompt": own_task.CHAT, "answer": 4}, {"prompt": "x", "answer": 1}]
    found = dataset(rows, "task.instruction=", tokenizer=own_task.tool_tokenizer())
    assert [found[n]["raw_prompt"] for n in (0, 1)] == [own_task.CHAT, [{"role": "user", "content": "x"}]]
    assert "leaves out the 'name' of a message from 'user'" in caplog.text
    with pytest.raises(ConfigError, match=r"Row 1 .* leaves out the 'tool_calls'"):
        dataset(rows)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages[-1].content }}", "leaves out the 'content' of a message from 'system'"),
        ("{{ raise_exception('No system role') }}", "Row 1 .* chat template: No system role"),
    ],
)
def test_a_template_that_drops_or_refuses_a_message_stops_the_run(dataset, template, message):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(ConfigError, match=message):
        dataset([{"prompt": "x", "answer": 1}], tokenizer=tokenizer)


def test_long_prompts_are_never_dropped_or_cut_without_a_word(dataset, caplog):
    rows = [{"prompt": "x" * n, "answer": 1} for n in (15, 16, 15)]  # the template adds five tokens
    short = "task.instruction=", "data.max_prompt_length=20"
    assert [row["extra_info"]["index"] for row in dataset(rows, *short).dataframe] == [0, 2]
    assert "1 of 3 prompts are over data.max_prompt_length=20. Row 2 of my rows.jsonl" in caplog.text
    with pytest.raises(ConfigError, match="the longest has 21 tokens"):
        dataset(rows, *short, "data.filter_overlong_prompts=false")
    assert len(dataset(rows, *short, "data.filter_overlong_prompts=false", "data.truncation=left")) == 3
    assert "Their starts are cut off" in caplog.text


def test_fewer_prompts_than_a_batch_are_refused(dataset):
    with pytest.raises(ConfigError, match=r"3 prompts .* fewer than data\.train_batch_size=4"):
        dataset([{"prompt": "x", "answer": 1}] * 3, "data.train_batch_size=4")


def test_verls_own_reward_function_finds_the_columns_in_extra_info(dataset):
    own = "reward.custom_reward_function.path=theirs.py"
    rows = [
        {"prompt": "x", "answer": ["a"], "n": 1, "data_source": "s"},
        {"prompt": "y", "answer": "b", "n": [2]},
    ]
    found = dataset(rows, own).dataframe
    assert [
        (row["reward_model"]["ground_truth"], row["extra_info"]["n"], row["data_source"]) for row in found
    ] == [
        (["a"], 1, "s"),
        ("b", [2], "problems"),
    ]
    with pytest.raises(ConfigError, match="'num_turns', which verl overwrites"):
        dataset(own_task.ROWS, own)
    with pytest.raises(ConfigError, match=r"task\.reward would not be called"):
        dataset(rows, own, own_task.write_task()[1])


def test_doctor_tries_the_reward_and_reads_the_held_out_file(capsys):
    own_task.write_rows("a.jsonl", [{"prompt": "x", "answer": 1}])
    Path("parts.py").write_text("def reward(reply, answer): return {'score': 1}")
    words = ["doctor", "verl/custom", "task.train=a.jsonl"]
    assert main([*words, "task.test=a.jsonl", "task.reward=parts.py"]) == 1
    assert "returned the dict" in capsys.readouterr().out
    assert main([*words, "task.test=missing.csv"]) == 1
    assert "Cannot read the data file missing.csv" in capsys.readouterr().out
