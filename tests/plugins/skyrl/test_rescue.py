"""A run that ends with an error. verl's trainer saves by the same code."""

import pytest

from arctic_plugins.skyrl.dispatch import ArcticDispatch
from arctic_plugins.skyrl.trainer import ArcticTrainer

RUN = "trainer.epochs=9", "trainer.ckpt_interval=99", "trainer.max_training_steps=2"


def failing_at_call(number, function):
    calls = []

    def call(*arguments, **keywords):
        calls.append(None)
        if len(calls) == number:
            raise ConnectionError("the judge is gone")
        return function(*arguments, **keywords)

    return call


def test_a_failed_run_saves_its_last_step_and_resumes_with_the_next_prompts(train, tmp_path, monkeypatch):
    monkeypatch.setattr("arctic_plugins.adapter.notices.report_notice", (notices := []).append)
    _, unbroken = train(*RUN, f"trainer.ckpt_path={tmp_path}/unbroken")
    scoring = failing_at_call(2, ArcticTrainer.fwd_logprobs_values_reward)
    monkeypatch.setattr(ArcticTrainer, "fwd_logprobs_values_reward", scoring)
    with pytest.raises(ConnectionError):
        train(*RUN)
    assert f"Step 1 is saved in {tmp_path}/run/global_step_1" in " ".join(notices)
    logs, (batch,) = train(*RUN)
    assert list(logs) == [2]
    assert batch["sequences"].tolist() == unbroken[1]["sequences"].tolist()


def test_weights_from_the_middle_of_an_update_are_saved_apart(train, tmp_path, monkeypatch):
    monkeypatch.setattr(ArcticDispatch, "optim_step", failing_at_call(2, ArcticDispatch.optim_step))
    with pytest.raises(ConnectionError):
        train(*RUN)
    (saved,) = (tmp_path / "run").glob("[!.]*")
    assert saved.name.startswith("rescued-")
    assert any(saved.glob("optimizer-*"))
