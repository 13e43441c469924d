"""The unmodified `tinker` SDK against `arctic-rl tinker`."""

import os
import signal
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import peft
import pytest
import tinker
import torch
from tinker import types

from tests.support import reference
from tests.support.manual import code_blocks
from tests.support.processes import wait_until
from tests.support.servers import status_for_another_user

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse", "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)

KEY = "tml-a-secret-for-other-users"
ROWS = [[5, 6, 7, 8, 9, 10], [5, 6, 7, 20, 21]]
PROMPT = types.ModelInput.from_ints([5, 6, 7])
GREEDY = types.SamplingParams(max_tokens=3, temperature=0)


def datum(row, **arrays):
    inputs = {"target_tokens": row[1:], "weights": [1.0] * (len(row) - 1)} | arrays
    return types.Datum(model_input=types.ModelInput.from_ints(row[:-1]), loss_fn_inputs=inputs)


@contextmanager
def serving(model, folder, *settings):
    command = [Path(sys.executable).with_name("arctic-rl"), "tinker", model, *settings, "--port", "0"]
    variables = os.environ | {"ARCTIC_RL_TINKER_KEY": KEY}
    with (
        (folder / "log.txt").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, env=variables) as process,
    ):
        try:
            wait_until(lambda: "http://" in (folder / "log.txt").read_text() or process.poll() is not None)
            yield "http://" + (folder / "log.txt").read_text().split("http://")[1].split()[0]
        finally:
            process.send_signal(signal.SIGINT)


def score(training):
    return training.forward([datum(row) for row in ROWS], "cross_entropy").result().metrics["loss:sum"]


def train(training, steps):
    for _ in range(steps):
        training.forward_backward([datum(ROWS[0])], "cross_entropy")
        training.optim_step(types.AdamParams(learning_rate=1e-2)).result()


@pytest.fixture(scope="module", params=["onprem", "cortex"])
def served(request, tiny_model, cortex_server, tmp_path_factory):
    settings = ["backend=cortex", f"cortex.base_url={cortex_server.url}"] if request.param == "cortex" else []
    folder = tmp_path_factory.mktemp("tinker")
    with serving(tiny_model(), folder, *settings) as url:
        yield SimpleNamespace(
            backend=request.param,
            url=url,
            folder=folder,
            service=tinker.ServiceClient(base_url=url, api_key="tml-local"),
        )
    assert not cortex_server.board.active, "the server must release its jobs when it stops"


@pytest.fixture
def training(served, tiny_model):
    return served.service.create_lora_training_client(tiny_model(), rank=4, seed=1, train_unembed=False)


def sampler_after_six_steps(served, training, name):
    train(training, 6)
    return served.service.create_sampling_client(training.save_weights_for_sampler(name).result().path)


def test_training_lowers_the_loss_and_the_sampler_gives_what_was_learnt(served, training):
    before = score(training)
    sampler = sampler_after_six_steps(served, training, "learnt")
    assert score(training) < before / 1.5
    assert sampler.sample(PROMPT, 1, GREEDY).result().sequences[0].tokens == ROWS[0][3:]


def test_a_prompts_likeliest_tokens_are_those_of_the_model(served, tiny_model):
    sampler = served.service.create_sampling_client(base_model=tiny_model())
    asked = sampler.sample(PROMPT, 1, GREEDY, include_prompt_logprobs=True, topk_prompt_logprobs=3)
    if served.backend == "cortex":
        with pytest.raises(Exception, match="likeliest tokens with a trained model"):
            asked.result()
        return
    first, *found = asked.result().topk_prompt_logprobs
    values, tokens = reference.distributions(reference.load(tiny_model()), PROMPT.to_ints())[:-1].topk(3)
    assert (first, [[token for token, _ in each] for each in found]) == (None, tokens.tolist())
    assert [value for each in found for _, value in each] == pytest.approx(
        values.flatten().tolist(), abs=1e-4
    )


def test_a_restored_state_trains_on_as_the_original_does(served, training):
    train(training, 6)
    saved = training.save_state("state").result().path
    train(training, 2)
    restored = served.service.create_training_client_from_state_with_optimizer(saved)
    train(restored, 2)
    assert score(restored) == pytest.approx(score(training), abs=1e-4)


def test_each_sampler_scores_with_its_own_weights_and_a_bad_row_fails_alone(
    served, training, tiny_model, tmp_path
):
    untrained = training.save_weights_and_get_sampling_client()
    sampler = sampler_after_six_steps(served, training, "six")
    with tarfile.open(next(served.folder.rglob("six.tar.gz"))) as tar:
        tar.extractall(tmp_path, filter="data")
    tuned = peft.PeftModel.from_pretrained(reference.load(tiny_model()), tmp_path)
    train(training, 2)  # which must not reach either sampler

    base = reference.load(tiny_model())
    plain, bad = served.service.create_sampling_client(base_model=tiny_model()), [3, 10**6]
    calls = [
        (client.compute_logprobs(types.ModelInput.from_ints(row)), model, row)
        for row in (ROWS[0], bad, *ROWS[1:])
        for client, model in ((untrained, base), (sampler, tuned), (plain, base))
    ]
    for call, model, row in calls:
        if row is bad:
            with pytest.raises(Exception, match="vocabulary"):
                call.result()
        else:
            expected = reference.logprobs(model, row)[1:].detach()
            np.testing.assert_allclose(call.result()[1:], expected, atol=1e-4)


def test_the_manuals_example_runs(served, tiny_model):
    (example,) = code_blocks("tinker.md")
    example = example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model())
    exec(example.replace("http://127.0.0.1:8000", served.url), scope := {})
    assert len(scope["replies"]) == 2


def test_a_custom_loss_trains(training):
    def squared(_, logprobs):
        return torch.cat(logprobs).square().sum(), {}

    before = score(training)
    training.forward_backward_custom([datum(ROWS[1])], squared).result()
    training.optim_step(types.AdamParams(learning_rate=1e-2)).result()
    assert score(training) < before


def test_sparse_top_k_targets_get_their_logprobs(served, tiny_model):
    candidates = torch.tensor([[0, 0, 0]] * 4 + [[20, 0, 22]])  # which the SDK sends in its sparse form
    top_k = datum(ROWS[0], target_tokens=candidates, weights=candidates / 10)
    assert top_k.loss_fn_inputs["weights"].sparse_crow_indices
    training = served.service.create_lora_training_client(tiny_model(), rank=4)
    result = training.forward([top_k], "cross_entropy").result()
    base = reference.load(tiny_model())
    expected = reference.distributions(base, ROWS[0][:-1]).gather(1, candidates).detach()
    np.testing.assert_allclose(result.loss_fn_outputs[0]["logprobs"].to_numpy(), expected, atol=1e-4)
    assert result.metrics["loss:sum"] == pytest.approx(-(expected * candidates / 10).sum().item(), abs=1e-3)


def test_another_base_model_is_refused(served):
    with pytest.raises(Exception, match="not 'another'"):
        served.service.create_lora_training_client("another", rank=4)


def test_a_web_page_is_refused(served):
    for name in ("Origin", "Host", "Sec-Fetch-Site"):
        reply = httpx.get(f"{served.url}/api/v1/healthz", headers={name: "example.test"}, trust_env=False)
        assert reply.status_code == 403, name


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_needs_the_key(served):
    health = f"{served.url}/api/v1/healthz"
    assert [status_for_another_user(health, {"X-API-Key": key}) for key in ("tml-local", KEY)] == [403, 200]
