"""A framework's run in a folder that other runs have used. verl's trainer decides by the same code."""

import pytest
from transformers import AutoTokenizer

from arctic_core import CheckpointError, ConfigError
from arctic_plugins.skyrl.checkpoints import open_run
from arctic_plugins.skyrl.overrides import parse_overrides
from tests.support import reference

SAVING = "trainer.epochs=9", "trainer.ckpt_interval=1", "trainer.max_training_steps=2"
LORA = "trainer.policy.model.lora.rank=4"


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


def steps(folder):
    return sorted(int(each.parent.name.rpartition("_")[2]) for each in folder.glob("global_step_*/data.pt"))


@pytest.fixture
def own_task(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,answer\n" + "".join(f"say {n},{n}\n" for n in range(9)))
    (tmp_path / "letters.py").write_text("LETTER = 'a'")
    (tmp_path / "reward.py").write_text(
        "import letters\ndef reward(reply, answer): return reply.count(letters.LETTER)\nother = reward"
    )
    return (
        *(f"task.train={tmp_path}/rows.csv", f"task.reward={tmp_path}/reward.py"),
        *("data.train_data=['task:train']", "environment.env_class=arctic_problems"),
    )


def test_an_export_into_the_checkpoints_folder_leaves_the_checkpoint(train, tmp_path):
    template = "{% for message in messages %}OWN {{ message.content }}{% endfor %}"
    (tmp_path / "own.jinja").write_text(template)
    common = *SAVING, "trainer.hf_save_interval=1", f"trainer.export_path={tmp_path}/run"
    common += ("generator.sampling_params.logprobs=null",)
    common += (
        "generator.chat_template.source=file",
        f"generator.chat_template.name_or_path={tmp_path}/own.jinja",
    )
    train(*common, "trainer.max_ckpts_to_keep=1")
    (notes := tmp_path / "run/global_step_2/policy/notes.txt").write_text("mine")
    logs, _ = train(*common, "trainer.max_ckpts_to_keep=1", "trainer.max_training_steps=3")
    assert (list(logs), steps(tmp_path / "run"), notes.read_text()) == ([3], [3], "mine")
    for step in (1, 2, 3):
        export = tmp_path / f"run/global_step_{step}/policy"
        assert reference.load(export)
        assert AutoTokenizer.from_pretrained(export).chat_template == template
        assert len(list(export.glob("checkpoint/optimizer-*"))) == (step == 3)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_finished_run_trains_nothing_more(asynchronous, train, tmp_path, monkeypatch):
    monkeypatch.setattr("arctic_plugins.adapter.notices.report_notice", (notices := []).append)
    common = [*SAVING, "trainer.hf_save_interval=2"]
    if asynchronous:
        common += [
            "trainer.fully_async.enabled=true",
            "trainer.fully_async.num_parallel_generation_workers=8",
        ]
    train(*common)
    before = contents(tmp_path)
    assert train(*common) == ({}, [])
    assert contents(tmp_path) == before
    assert "Resuming after step 2" in " ".join(notices)
    assert "finished its 2 steps already" in " ".join(notices)


def test_a_resume_with_another_model_adapter_data_or_reward_names_the_difference(
    train, own_task, tiny_model, tmp_path
):
    common = *SAVING, *own_task, LORA
    train(*common)
    before = contents(tmp_path / "run")
    other = f"trainer.policy.model.path={tiny_model(initializer_range=0.1)}"
    for change, message in (
        (other, r"its model is '.*llama\d+', and this run's is"),
        ("trainer.policy.model.lora.alpha=3", "has alpha=16, and this run's has 3"),
        ("trainer.policy.model.lora.rank=0", "has rank=4, and this run's has 0"),
        ("task.instruction=Be brief.", r"its data \(8 prompts from rows.csv\) has changed"),
        (
            f"task.reward={tmp_path}/reward.py:other",
            "is reward in reward.py, and this run's is other",
        ),
    ):
        with pytest.raises(ConfigError, match=rf"{message}.*--fresh"):
            train(*common, change)
    by_path = "trainer.resume_mode=from_path", f"trainer.resume_path={tmp_path}/run/global_step_2"
    with pytest.raises(ConfigError, match="its model is"):
        train(*common, *by_path, other)
    (tmp_path / "letters.py").write_text("LETTER = 'e'")
    with pytest.raises(ConfigError, match=r"its reward \(reward in reward.py\) has changed"):
        train(*common)
    assert contents(tmp_path / "run") == before

    (tmp_path / "letters.py").write_text('LETTER = "a"  # the same code')
    moved = (tmp_path / "rows.csv").rename(tmp_path / "moved.csv")
    assert list(train(*common, f"task.train={moved}", "trainer.max_training_steps=3")[0]) == [3]


def test_a_fresh_run_and_a_branch_leave_the_earlier_run_as_it_is(train, tmp_path):
    common = *SAVING, "trainer.hf_save_interval=1", "trainer.eval_interval=2"
    train(*common)
    before = contents(tmp_path)
    common += "trainer.max_ckpts_to_keep=1", "trainer.policy.optimizer_config.lr=1e-2"
    assert list(train(*common, LORA, "trainer.resume_mode=none")[0]) == [0, 1, 2]
    assert list(train(*common, LORA, "trainer.max_training_steps=3")[0]) == [2, 3]
    branch = "trainer.resume_mode=from_path", f"trainer.resume_path={tmp_path}/run/global_step_1"
    assert list(train(*common, *branch)[0]) == [1, 2]
    assert contents(tmp_path).items() > before.items()
    assert [steps(tmp_path / "run" / name) for name in ("", "run_2", "run_3")] == [[1, 2], [3], [2]]
    assert len(list(tmp_path.glob("exports/run_2/global_step_*/policy/adapter_config.json"))) == 3


def test_a_run_from_a_named_last_step_saves_beside_it_and_prunes_none_of_the_earlier_run(train, tmp_path):
    train(*SAVING)
    named = "trainer.resume_mode=from_path", f"trainer.resume_path={tmp_path}/run/global_step_2"
    train(*SAVING, *named, "trainer.max_training_steps=4", "trainer.max_ckpts_to_keep=1")
    assert steps(tmp_path / "run") == [1, 2, 4]


def test_a_save_that_was_cut_short_is_passed_over_and_cleared(train, tmp_path, monkeypatch):
    train(*SAVING)
    with monkeypatch.context() as patch:
        patch.setattr("arctic_plugins.adapter.run_checkpoints.StepRecord.write", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(*SAVING, "trainer.max_training_steps=3")
    (tmp_path / "run/global_step_1/arctic_run.json").write_text("")
    logs, _ = train(*SAVING, "trainer.max_training_steps=4", "trainer.ckpt_interval=4")
    assert list(logs) == [3, 4]
    assert {each.name for each in tmp_path.glob("run/global_step_*")} == {
        f"global_step_{n}" for n in (1, 2, 4)
    }

    (tmp_path / "run/global_step_4/data.pt").write_bytes(b"damaged")
    with pytest.raises(CheckpointError, match=r"data\.pt is missing or damaged.*resume_path"):
        train(*SAVING)


def test_a_marker_that_was_set_back_is_honoured_and_the_later_steps_stay(train, tmp_path):
    train(*SAVING)
    (tmp_path / "run/latest_ckpt_global_step.txt").write_text("1\n")
    assert list(train(*SAVING)[0]) == [2]
    assert [steps(tmp_path / "run" / name) for name in ("", "run_2")] == [[1, 2], [2]]


def test_two_runs_at_once_do_not_share_a_folder(train, overrides, client, tmp_path, monkeypatch):
    monkeypatch.setattr("arctic_plugins.adapter.run_checkpoints.LOCK_WAIT_S", 0)
    first = open_run(parse_overrides(overrides()), [], client.config)
    train(*SAVING)
    assert (first.folder, steps(first.folder), steps(first.folder / "run_2")) == (
        tmp_path / "run",
        [],
        [1, 2],
    )

    held = []
    with monkeypatch.context() as patch:
        patch.setattr(
            "arctic_plugins.adapter.run_checkpoints.RunCheckpoints.close", lambda run: held.append(run)
        )
        train(*SAVING)
    with pytest.raises(ConfigError, match="is still going on"):
        train(*SAVING)


def test_a_folder_without_records_resumes_as_release_0_2_left_it(train, tmp_path):
    train(*SAVING)
    for record in tmp_path.rglob("arctic_run.json"):
        record.unlink()
    with pytest.raises(CheckpointError, match=r"has rank=0, and this run's has 4.*--fresh"):
        train(*SAVING, LORA)
    assert list(train(*SAVING, "trainer.max_training_steps=3", "trainer.max_ckpts_to_keep=2")[0]) == [3]
    assert steps(tmp_path / "run") == [2, 3]
