"""Two FSDP ranks against one worker: what they read, hold and compute, and how they fail."""

from functools import partial

import numpy as np
import peft
import pytest
import torch

from arctic_core import ArcticRLClientConfig, CrossEntropyLoss, Processor
from arctic_core.engine.distributed import fsdp
from arctic_core.engine.distributed.shards import Shards
from arctic_core.engine.loading.text_part import repeated_layers
from arctic_core.engine.scorer import Scorer
from arctic_core.engine.trainer import Trainer
from arctic_core.errors import OtherWorkerError
from tests.core.engine.test_saved_adapters import KINDS, LORA, save_adapter, starting_from
from tests.support import published_models as published
from tests.support import reference, tiny_vlms
from tests.support.ranks import CPU, ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")

LOSS = CrossEntropyLoss(aggregation="token-sum")
# One rank gets a prefix within a prefix, and the other only short rows, so each runs fillers.
rng = np.random.default_rng(0)
SYSTEM = reference.tokens(rng, 20)
PROMPTS = [SYSTEM + reference.tokens(rng, 15) for _ in range(2)]
PARTS = [
    [reference.make_sample(rng, prompt, reference.tokens(rng, 9)) for prompt in PROMPTS for _ in range(3)],
    [reference.make_sample(rng, [5], reference.tokens(rng, 19)) for _ in range(3)],
]


@pytest.fixture(scope="module")
def two_ranks():
    with ranks(2) as run:
        yield run


def config_of(model, **settings):
    adam = {"betas": (0.0, 0.999), "max_grad_norm": None}
    return ArcticRLClientConfig(model_name=model, max_tokens_per_micro_batch=24, optimizer=adam, **settings)


def own_batch(shards):
    return LOSS.batch(PARTS[shards.rank] if shards.world_size > 1 else [*PARTS[0], *PARTS[1]])


def step_for_gradient(trainer):
    shards = trainer.shards
    with shards.collective_op():
        norm = trainer.step(0.0).grad_norm
        moments = trainer._named_moments(trainer._optimizer.state)
        averages = {
            name: shards.all_gather(each).numpy() for name, each in moments.items() if name.endswith("avg")
        }
    return norm, averages


def train(shards, config, stays_gathered=False):
    trainer = Trainer(config, CPU, shards)
    if shards.world_size > 1:
        shards.keep_gathered(stays_gathered)
    with shards.collective_op():
        scores = trainer.forward(own_batch(shards), 1.0, ("logprobs",))["logprobs"]
    with shards.collective_op():
        trainer.forward_backward(own_batch(shards), LOSS, 1.0)
    return scores, *step_for_gradient(trainer), trainer.model.logits_path


def assert_same_gradient(found, expected, tolerance=1e-4):
    # Several workers give zeros to a weight that no token reached.
    found = {name: each for name, each in found.items() if name in expected or each.any()}
    tensors = ({name: torch.tensor(each) for name, each in own.items()} for own in (found, expected))
    reference.assert_same_gradient(*tensors, tolerance)


def assert_trains_as_one(two_ranks, config, stays_gathered=False, tolerance=1e-4):
    first, second = two_ranks(train, config, stays_gathered)
    scores, norm, gradient, logits_path = train(Shards(), config)
    np.testing.assert_allclose(np.concatenate([first[0], second[0]]), scores, atol=tolerance)
    assert first[1] == second[1] == pytest.approx(norm, rel=tolerance)
    assert_same_gradient(first[2], gradient, tolerance)
    assert first[3] == logits_path != "full_forward"


@pytest.mark.parametrize("stays_gathered", [False, True])
@pytest.mark.parametrize("settings", [{"activation_checkpointing": True}, {"lora": {"rank": 1}}], ids=str)
def test_long_prefixes_and_capped_logits(settings, stays_gathered, two_ranks, tiny_model):
    assert_trains_as_one(two_ranks, config_of(tiny_model("gemma2"), **settings), stays_gathered)


@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("llama", "bf16 bin sharded"),
        ("qwen3", "bf16 both-tied"),
        ("qwen3_moe", "fp8 sharded"),
        ("gpt_oss", "mxfp4"),
        ("qwen3_5_moe", "bf16 fused"),
        ("gemma3", "fp16"),
    ],
)
def test_stored_forms(family, form, two_ranks, tmp_path):
    published.publish(tmp_path, family, form)
    assert_trains_as_one(two_ranks, config_of(tmp_path))


@pytest.mark.parametrize("kind", ["dora", "whole layers", "tokens", "pissa", "biases", "experts"])
def test_saved_adapters(kind, two_ranks, tmp_path):
    family = {"biases": "gpt_neox", "experts": "qwen3_moe"}.get(kind, "qwen3")
    published.publish(tmp_path / "source", family)
    model = published.load(family, tmp_path / "source")
    save_adapter(model, tmp_path / "start", peft.LoraConfig(**LORA | KINDS[kind]))
    assert_trains_as_one(two_ranks, config_of(tmp_path / "source", lora=starting_from(tmp_path / "start")))


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=str)
@pytest.mark.parametrize("family", ["qwen3", "ernie4_5_moe"])
def test_bfloat16(family, lora, two_ranks, tiny_model):
    """ERNIE keeps its routers in fp32."""
    config = config_of(tiny_model(family), dtype="bfloat16", lora=lora)
    assert_trains_as_one(two_ranks, config, tolerance=0.08)


def gathered_types(shards, config):
    types, real = set(), fsdp._exchange
    trainer = Trainer(config, CPU, shards)
    fsdp._exchange = lambda outgoing, incoming: (types.add(incoming[0].dtype), real(outgoing, incoming))
    try:
        with shards.collective_op():
            trainer.forward(own_batch(shards), 1.0, ("logprobs",))
        gathered = set(types)
        with shards.collective_op():
            trainer.forward_backward(own_batch(shards), LOSS, 1.0)
    finally:
        fsdp._exchange = real
    return gathered, types - gathered, {each.dtype for each in trainer.model.tensors().values()}


def test_bfloat16_is_gathered_and_fp32_is_summed_and_kept(two_ranks, tiny_model):
    found = two_ranks(gathered_types, config_of(tiny_model(), dtype="bfloat16"))
    assert found == [({torch.bfloat16}, {torch.float32}, {torch.float32})] * 2


def scores_of(kind, shards, config):
    engine, output = kind(config, CPU, shards), "logprobs" if config.head == "lm" else "values"
    with shards.collective_op():
        return engine.forward(LOSS.batch(PARTS[0]), 1.0, (output,))[output]


frozen_scores, trained_scores = partial(scores_of, Scorer), partial(scores_of, Trainer)


@pytest.mark.parametrize("family", ["gemma2", "ernie4_5_moe"])
def test_in_bfloat16_the_reference_model_has_the_trainers_bits_on_any_number_of_workers(
    family, two_ranks, tiny_model
):
    config = config_of(tiny_model(family), dtype="bfloat16")
    expected = frozen_scores(Shards(), config)
    for found in (
        trained_scores(Shards(), config),
        *two_ranks(trained_scores, config),
        *two_ranks(frozen_scores, config),
    ):
        np.testing.assert_array_equal(found, expected)


def test_a_new_value_head_is_the_same_on_any_number_of_workers(two_ranks, tiny_model):
    config = config_of(tiny_model(), head="value", sampling_gpus=0)
    np.testing.assert_allclose(
        two_ranks(trained_scores, config)[1], trained_scores(Shards(), config), atol=1e-5
    )


def fail_then_train(shards, config, failing_rank, hook, stays_gathered):
    trainer = Trainer(config, CPU, shards)
    shards.keep_gathered(stays_gathered)
    calls = []

    def fail_in_the_third_pass(*_):
        calls.append(1)
        if shards.rank == failing_rank and len(calls) == 3:
            raise MemoryError

    with getattr(repeated_layers(trainer.model.module)[1].mlp, hook)(fail_in_the_third_pass):
        expected = MemoryError if shards.rank == failing_rank else OtherWorkerError
        with pytest.raises(expected), shards.collective_op():
            trainer.forward_backward(own_batch(shards), LOSS, 1.0)
    trainer.discard_gradients()
    with shards.collective_op():
        trainer.forward_backward(own_batch(shards), LOSS, 1.0)
    return step_for_gradient(trainer)[1]


@pytest.mark.parametrize(("failing_rank", "stays_gathered"), [(0, False), (1, True)])
@pytest.mark.parametrize("hook", ["register_forward_hook", "register_full_backward_pre_hook"])
def test_a_failure_between_two_collectives_hangs_nobody_and_leaves_nothing_behind(
    hook, failing_rank, stays_gathered, two_ranks, tiny_model
):
    config = config_of(tiny_model())
    found, _ = two_ranks(fail_then_train, config, failing_rank, hook, stays_gathered)
    assert_same_gradient(found, train(Shards(), config)[2])


def num_roll_calls(shards, config):
    trainer, calls, real = Trainer(config, CPU, shards), [], shards.all_gather_scalar
    shards.keep_gathered(False)
    shards.all_gather_scalar = lambda value: (calls.append(1), real(value))[1]
    with shards.collective_op():
        trainer.forward_backward(own_batch(shards), LOSS, 1.0)
    return len(calls)


def test_workers_wait_for_each_other_between_passes_and_not_between_layers(two_ranks, tiny_model):
    shallow, deep = (
        two_ranks(num_roll_calls, config_of(tiny_model(num_hidden_layers=count))) for count in (2, 5)
    )
    assert shallow == deep


def train_on_images(shards, config, parts, stays_gathered):
    trainer = Trainer(config, CPU, shards)
    if shards.world_size > 1:
        shards.keep_gathered(stays_gathered)
    samples = parts[shards.rank] if shards.world_size > 1 else [*parts[0], *parts[1]]
    with shards.collective_op():
        trainer.forward_backward(LOSS.batch(samples), LOSS, 1.0)
    return step_for_gradient(trainer)[1]


@pytest.mark.parametrize(
    ("family", "settings", "stays_gathered"),
    [
        ("qwen3_vl", {"activation_checkpointing": True}, False),
        ("qwen3_5", {"activation_checkpointing": True}, False),
        ("gemma3", {"freeze_vision_tower": True}, True),
        ("idefics3", {"lora": {"rank": 2}}, True),
    ],
)
def test_images_on_one_rank_alone(family, settings, stays_gathered, two_ranks, tiny_vlm):
    pytest.importorskip("torchvision")  # the oldest and newest environments test text without the extra
    samples = tiny_vlms.samples_of(Processor(tiny_vlm(family)), tiny_vlms.grouped_rows((2, 3)))
    parts = [[each for each in samples if bool(each.images) == wanted] for wanted in (False, True)]
    arguments = config_of(tiny_vlm(family), images=True, **settings), parts, stays_gathered
    assert_same_gradient(two_ranks(train_on_images, *arguments)[0], train_on_images(Shards(), *arguments))
