import json
import shlex
import sys

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from arctic_core import Framework, hookimpl, register_plugin
from arctic_core.cli import main
from arctic_plugins.verl.launcher import command

pytestmark = pytest.mark.verl

RECIPE = """framework: verl
data:
  seed: 3
  +apply_chat_template_kwargs: {think: false}
trainer:
  lr: 1.0e-5
"""
FAILING_RUN = """
from arctic_core.adapter_kit import StepReport
print("noise".upper())
report = StepReport(step=1, total_steps=2, reward=0.5, grad_norm=float("nan"), seconds={"sampling": 3})
report.publish({"x": "y"})
print("Traceback (most recent call last):")
print("KeyError: " + chr(27) + "]0;title" + chr(7))
print("(Actor pid=1) bye")
print("(pid=2) a worker that is still starting")
raise SystemExit(7)
"""


def printed_overrides(capsys, *arguments):
    assert main(["run", "--dry-run", *map(str, arguments)]) == 0
    words = shlex.split(capsys.readouterr().out.replace("\\\n", ""))
    assert words[1:5] == ["-m", "verl.trainer.main_ppo", "--config-name", "arctic_ppo"]
    return words[5:]


def test_an_override_replaces_the_recipes_value(capsys):
    overrides = printed_overrides(capsys, "verl/arithmetic", "data.seed=5")
    assert [word for word in overrides if word.startswith("data.seed")] == ["data.seed=5"]
    assert "remote_backend.backend=onprem" in overrides


@pytest.mark.parametrize(
    "content",
    [
        RECIPE.encode(),
        b"\xef\xbb\xbf" + RECIPE.replace("\n", "\r\n").encode(),
        RECIPE.encode("utf-16"),
        RECIPE.replace("seed: 3", "seed: '3'").encode(),
        RECIPE.replace("1.0e-5", "1e-5").replace("verl", "VERL").encode(),
    ],
)
def test_a_recipe_as_people_save_it(content, tmp_path, capsys):
    (tmp_path / "mine.yaml").write_bytes(content)
    expected = ["data.seed=3", "++data.apply_chat_template_kwargs.think=false", "trainer.lr=1e-05"]
    assert printed_overrides(capsys, tmp_path / "mine.yaml") == expected


@pytest.mark.parametrize(
    "value",
    [
        "a b",
        "1",
        "1e5",
        "true",
        "null",
        "",
        "x,y",
        "it's",
        'say "hi"',
        "C:\\dir\\",
        'a\\"b',
        "é=[1]",
        "$(ls)",
        "two\nlines",
        1e-9,
        None,
        [1, "2", ["a,b"]],
        {},
    ],
)
def test_a_recipes_values_reach_hydra_unchanged(value):
    parsed = OverridesParser.create().parse_override(command({"key": value}, [])[-1]).value()
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("trainer.project_name", "010", "010"),
        ("trainer.project_name", "1.10", "1.10"),
        ("trainer.experiment_name", "2027_01", "2027_01"),
        ("trainer.experiment_name", "2027-01-02T10:00:00Z", "2027-01-02T10:00:00Z"),
        ("trainer.validation_data_dir", "no", "no"),
        ("trainer.validation_data_dir", "2027", "2027"),
        ("trainer.validation_data_dir", "null  # off", None),
        ("trainer.save_freq", "010", 10),
        ("trainer.total_training_steps", "10_000 #many", 10000),
        ("algorithm.gamma", "'0.5'", 0.5),
        ("algorithm.rollout_correction.rollout_is_threshold", "0.5_2.0", "0.5_2.0"),
        ("data.shuffle", "no", False),
        ("data.shuffle", "'off'", False),
        ("+mine.stop", "[no, 1.0]", ["no", "1.0"]),
        ("task.instruction", r"Use \boxed{}, as in C#  # a comment", r"Use \boxed{}, as in C#"),
        ("task.instruction", "'Problem #1'", "Problem #1"),
        ("task.instruction", r'"One\nUse \\boxed{}"', "One\nUse \\boxed{}"),
    ],
)
def test_a_recipes_values_are_read_as_written(key, written, value, tmp_path, capsys):
    block, name = key.split(".", 1)
    (tmp_path / "mine.yaml").write_text(f"\ufeffframework: verl  # é\n{block}:\n  {name}: {written}\n")
    (override,) = printed_overrides(capsys, tmp_path / "mine.yaml")
    parsed = OverridesParser.create().parse_override(override).value()
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, ["verl/arithmetc"], "Did you mean 'verl/arithmetic'"),
        (None, ["verl/arithmetic", "data.seed", "3"], "'data.seed' has no value"),
        ("data: {}", [], "needs a line such as 'framework: verl'"),
        ("framework: verl\ndata:\n\tseed: 1", [], "line 3"),
        ("framework: verl\ndata: {a: 1}\ndata: {b: 1}", [], "'data' appears twice"),
        ("framework: verl\ndata: {seed: 1}\ndata.seed: 2", [], "sets data.seed twice"),
        ("framework: verl\ntask:\n  instruction: Problem #1 follows", [], "'#1 follows' would be cut off"),
        ("framework: verl\ntask:\n  instruction: Use # for comments", [], "would be cut off"),
        ("framework: verl\ntask:\n  instruction: #### comes last", [], "would be cut off"),
        ('framework: verl\ntask: {instruction: "Use \\boxed{}"}', [], "\\boxed starts with a control"),
        ("framework: verl\ntrainer:\n  total_training_steps: 1,000", [], "takes a number such as"),
        ("framework: verl\nalgorithm:\n  gamma: 0,99", [], "the recipe has '0,99'"),
        ("framework: verl\ntrainer:\n  save_freq: 1:30", [], "the recipe has '1:30'"),
        ("framework: verl\ntrainer: {resume_mode: off}", [], "takes text"),
        ("framework: verl\ndata: {shuffle: nein}", [], "takes true or false"),
        (None, ["verl/gsm8k", "task.train=mine.csv"], "task.train would not be read"),
        (None, ["verl/custom", "task.test=a.csv", "data.val_files=b.csv"], "task.test would not be read"),
        (None, ["verl/custom", "task.reward=a.py", "data.custom_cls.path=null"], "would have no effect"),
        ("- a", [], "must hold 'key: value' lines"),
        ("framework: verl\na: &a [*a]", [], "Check its aliases"),
    ],
)
def test_mistakes_are_named(content, arguments, message, tmp_path, capsys):
    if content:
        (tmp_path / "mine.yaml").write_text(content)
    assert main(["run", "--dry-run", *(arguments or [str(tmp_path / "mine.yaml")])]) == 2
    assert message in capsys.readouterr().err


def test_a_failure_shows_its_cause_and_status_but_not_the_log(tmp_path, capsys):
    class Plugin:
        @hookimpl
        def arctic_rl_frameworks(self):
            return [
                Framework("exits", tmp_path, lambda settings, _: [sys.executable, "-c", settings["code"]])
            ]

    (tmp_path / "seven.yaml").write_text(json.dumps({"framework": "exits", "code": FAILING_RUN}))
    unregister = register_plugin(Plugin())
    try:
        assert main(["run", "--run-dir", str(tmp_path / "run"), "exits/seven"]) == 7
    finally:
        unregister()
    shown = capsys.readouterr()
    assert shown.err == "The run failed with status 7:\nKeyError: \\x1b]0;title\\x07\n\n"
    assert "NOISE" not in shown.out
    assert "NOISE" in (tmp_path / "run" / "log.txt").read_text()
    assert shown.out.splitlines()[-3].split() == ["1/2", "0.500", "3.0", "s"]
    assert (tmp_path / "run" / "plot.png").stat().st_size


def test_a_value_that_hydra_cannot_parse_gets_a_remedy(capsys):
    assert main(["doctor", "verl/arithmetic", "trainer.project_name=a (b"]) == 1
    assert "Hydra needs quotes" in capsys.readouterr().out


def test_a_misspelt_verl_key_gets_a_suggestion(capsys):
    assert main(["doctor", "verl/arithmetic", "trainer.total_traning_steps=3"]) == 1
    assert "Did you mean 'trainer.total_training_steps'?" in capsys.readouterr().out
