"""Teachers and their losses, against verl's own functions on plain transformers models."""

import asyncio
import shutil
from types import SimpleNamespace

import pytest
import torch
from omegaconf import OmegaConf
from tokenizers import Tokenizer
from transformers import AutoTokenizer
from verl.experimental.teacher_loop.teacher_manager import AsyncTeacherLLMServerManager
from verl.trainer.distillation import distillation_ppo_loss
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass

from arctic_core import ConfigError, Feature, InputError
from arctic_plugins.adapter.policy import Policy
from arctic_plugins.verl import frozen_models
from arctic_plugins.verl.check import as_verls_refusal
from arctic_plugins.verl.distillation import DistillationLoss, Teachers
from arctic_plugins.verl.loss import as_numbers
from arctic_plugins.verl.settings import actor_config, client_config
from tests.plugins.verl.batches import TEMPERATURE, jagged, make_batch, model_output
from tests.support import reference
from tests.support.tiny_models import VOCAB_SIZE

ON = ["distillation.enabled=true", "distillation.nnodes=1", "actor_rollout_ref.rollout.name=vllm"]
ONE = "distillation.teacher_models.teacher_model"
SOURCES = ["sums", "words", "words", "sums", "sums", "sums", "words", "sums"]
TOP_K = {"loss_mode": "forward_kl_topk", "topk": 6}


def changed(config, **blocks):
    config = config.copy()
    for block, settings in blocks.items():
        for key, value in settings.items():
            OmegaConf.update(config[block], key, value, force_add=True)
    return config


@pytest.fixture(scope="module")
def one_teacher(verl_config, tiny_model):
    return verl_config(*ON[:2], f"{ONE}.model_path={tiny_model('qwen3')}")


@pytest.fixture(scope="module")
def two_teachers(verl_config, tiny_model):
    settings = [
        f"+distillation.teacher_models.of_{key}={{key: {key}, model_path: {tiny_model(architecture)}, "
        f"num_replicas: {count}, inference: {{name: vllm, tensor_model_parallel_size: 2}}}}"
        for key, architecture, count in [("sums", "qwen3", 1), ("words", "gpt2", 3)]
    ]
    return verl_config(*ON, *settings)


class PlainTeacher:
    """Answers as verl's vLLM server does: slot `i` is about token `i + 1`, and the last is empty."""

    def __init__(self, folder):
        self.model = reference.load(folder)

    async def generate(self, prompt_ids, sampling_params, **_):
        rows, count = reference.distributions(self.model, prompt_ids)[:-1], sampling_params["prompt_logprobs"]
        ids = rows.topk(count).indices if count else torch.tensor(prompt_ids[1:])[:, None]
        columns = {"prompt_ids": ids, "prompt_logprobs": rows.gather(1, ids)}
        empty = [[0] * ids.shape[1]]
        return SimpleNamespace(extra_fields={name: own.tolist() + empty for name, own in columns.items()})


def as_verl_does(config, student, data):
    """Its routing, its function of the logits, and its loss."""
    distillation, actor = map(omega_conf_to_dataclass, (config.distillation, actor_config(config)))
    teachers = {key: PlainTeacher(each.model_path) for key, each in distillation.teacher_models.items()}
    ask = AsyncTeacherLLMServerManager(config, teachers).compute_teacher_logprobs_single
    rows = [row.tolist() for row in data["input_ids"].unbind()]
    scores = [asyncio.run(ask(row, routing_key=key)) for row, key in zip(rows, SOURCES, strict=True)]
    data["teacher_ids"] = jagged([ids for ids, _ in scores], torch.int64)
    data["teacher_logprobs"] = jagged([logprobs for _, logprobs in scores])
    data["rollout_is_weights"] = data["rollout_is_weights"].to_padded_tensor(0.0)  # which verl leaves out
    tu.assign_non_tensor(data, dp_size=1, batch_num_tokens=data["loss_mask"].values().sum().item())
    outputs = model_output(student, data, actor.entropy_coeff != 0)
    if distillation.distillation_loss.loss_settings.use_topk:
        logits = torch.cat([student(torch.tensor([row])).logits for row in rows], 1) / TEMPERATURE
        found = distillation_ppo_loss(actor, distillation, data=data, student_logits=logits)
        outputs |= {name: column[0] for name, column in found.items()}
    return distillation_ppo_loss(actor, distillation, outputs, data)


def batch_of(student):
    data = make_batch(student)
    tu.assign_non_tensor_stack(data, "data_source", SOURCES)
    return data


@pytest.fixture
def start(make_client):
    def teachers_and_policy(config):
        models = {name: own | {"gpus": 1} for name, own in frozen_models.models(config).items()}
        client = make_client(sampling_gpus=0, max_tokens_per_micro_batch=30, models=models)
        return Teachers(config, client), Policy(client)

    return teachers_and_policy


@pytest.fixture
def compare(start, tiny_model):
    def check(config):
        student, (teachers, policy) = reference.load(tiny_model()), start(config)
        loss, expected = as_verl_does(config, student, batch_of(student))
        ours, data = (
            DistillationLoss(omega_conf_to_dataclass(actor_config(config)), teachers),
            batch_of(student),
        )
        ours.prepare(data)
        metrics = ours.backward(policy, tu.index_select_tensor_dict(data, [7, 6, 5, 4, 3, 2, 1, 0]))
        expected = {name: float(value) for name, value in as_numbers(expected).items()}
        assert metrics == pytest.approx(expected | {"loss": loss.item()}, rel=1e-4, abs=1e-5)
        reference.assert_same_gradient(
            reference.take_gradient(policy.client), reference.gradient_of(loss, student)
        )

    return check


@pytest.mark.parametrize(
    "loss",
    [
        *({"loss_mode": mode} for mode in ("kl", "abs", "mse", "k2", "low_var_kl", "k3")),
        {"loss_mode": "k1", "use_policy_gradient": True, "loss_max_clamp": 1.0},
        {"loss_mode": "k3", "use_task_rewards": True, "distillation_loss_coef": 0.3},
        TOP_K,
        TOP_K | {"topk": VOCAB_SIZE},  # which leaves no mass to other tokens
        TOP_K | {"log_prob_min_clamp": -4.0, "loss_max_clamp": 0.8, "use_chunked_topk": True},
        TOP_K | {"use_policy_gradient": True},
        TOP_K | {"use_task_rewards": True, "distillation_loss_coef": 0.3},
    ],
    ids=str,
)
def test_each_loss_has_verls_gradient_and_metrics_with_two_teachers(loss, compare, two_teachers):
    settings = {
        f"distillation_loss.{key}": value for key, value in ({"use_task_rewards": False} | loss).items()
    }
    actor = {"use_kl_loss": True, "entropy_coeff": 0.05, "loss_agg_mode": "seq-mean-token-mean"}
    actor = {f"actor.{key}": value for key, value in actor.items() if loss.get("use_task_rewards")}
    compare(changed(two_teachers, distillation=settings, actor_rollout_ref=actor))


def test_a_single_teacher_scores_every_row(compare, one_teacher):
    compare(one_teacher)


def test_padding_rows_alone_have_no_loss_and_a_row_without_a_teacher_is_refused(
    start, two_teachers, tiny_model
):
    (teachers, policy), data = start(two_teachers), batch_of(reference.load(tiny_model()))
    loss = DistillationLoss(omega_conf_to_dataclass(actor_config(two_teachers)), teachers)
    loss.prepare(data)
    assert loss.backward(policy, tu.index_select_tensor_dict(data, [7]))["loss"] == 0
    tu.assign_non_tensor_stack(data, "data_source", [*SOURCES[1:], "poems"])
    with pytest.raises(InputError, match=r"data_source='poems'.*\['sums', 'words'\]"):
        loss.prepare(data)


def test_teachers_get_the_recipes_gpus_also_once_verl_is_told_of_none(two_teachers):
    config = changed(two_teachers, remote_backend={"backend": "cortex"})
    before = client_config(config)
    assert {name: own.gpus for name, own in before.models.items()} == {"teacher_1": 2, "teacher_2": 6}
    assert Feature.CANDIDATE_SCORING not in before.requires
    frozen_models.take_over(config)
    assert not config.distillation.enabled
    assert client_config(config) == before


def test_top_k_asks_the_backend_for_its_features(one_teacher):
    config = changed(one_teacher, distillation={"distillation_loss.loss_mode": "forward_kl_topk"})
    assert Feature.CANDIDATE_SCORING in client_config(config).requires


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"nnodes": 0}, "set distillation.nnodes=1"),
        ({"n_gpus_per_node": 3}, "(?s)verl refuses this config.*Single teacher"),
        ({"distillation_loss.loss_mode": "k1"}, "(?s)verl refuses this config.*Directly"),
        ({"distillation_loss.loss_mode": "forward_kl_topk", "distillation_loss.topk": 257}, "use 1 to 256"),
        ({"teacher_models.teacher_model.inference.quantization": "fp8"}, "inference.quantization=fp8"),
        ({"teacher_models.teacher_model.inference.engine_kwargs.vllm.revision": "v2"}, "revision=v2"),
    ],
)
def test_what_cannot_be_honoured_is_refused(settings, message, one_teacher):
    with pytest.raises(ConfigError, match=message), as_verls_refusal():
        client_config(changed(one_teacher, distillation=settings), config_only=True)


@pytest.fixture
def teacher_with(one_teacher, tiny_model, tmp_path):
    def check(edit=str, added=(), loss_mode="k3", **sizes):
        folder = shutil.copytree(tiny_model(**sizes), tmp_path / str(len(list(tmp_path.iterdir()))))
        Tokenizer.from_str(edit((folder / "tokenizer.json").read_text())).save(str(folder / "tokenizer.json"))
        if added:
            (tokenizer := AutoTokenizer.from_pretrained(folder)).add_tokens(list(added))
            tokenizer.save_pretrained(folder)
        settings = {
            "teacher_models.teacher_model.model_path": str(folder),
            "distillation_loss.loss_mode": loss_mode,
        }
        return frozen_models.models(changed(one_teacher, distillation=settings))

    return check


def test_a_teacher_whose_vocabulary_does_not_fit_is_refused(teacher_with):
    with pytest.raises(ConfigError, match=r"Id 29 is 'z' to the student, and 'Z' to the teacher"):
        teacher_with(lambda text: text.replace('"z"', '"Z"'))
    with pytest.raises(ConfigError, match=f"has {VOCAB_SIZE - 1} token ids"):
        teacher_with(vocab_size=VOCAB_SIZE - 1)
    with pytest.raises(ConfigError, match=f"may be given id {VOCAB_SIZE}"):
        teacher_with(added=["<think>"], loss_mode="forward_kl_topk", vocab_size=64)


def test_padded_embeddings_and_other_special_tokens_are_accepted(teacher_with, caplog):
    assert teacher_with(added=["<think>"], vocab_size=64)
    assert teacher_with(loss_mode="forward_kl_topk", vocab_size=64)
    assert "teacher" not in caplog.text
    assert teacher_with(lambda text: text.replace("<end>", "<turn>"), vocab_size=64)
    assert "Id 1 is '<end>' to the student, and '<turn>' to the teacher" in caplog.text
