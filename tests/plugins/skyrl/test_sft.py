"""SkyRL's own SFT trainer, in this process."""

import json

import pytest
import torch
from skyrl.backends.skyrl_train.utils.ppo_utils import cross_entropy_loss
from skyrl.train.config.sft_config import TrainOnWhat
from skyrl.train.dataset.collators import DefaultCollator
from skyrl.train.sft_trainer import tokenize_chat_example
from transformers import AutoTokenizer

from arctic_core import ConfigError, Launch
from arctic_plugins.skyrl.sft import launcher, program
from tests.support import reference
from tests.support.supervised import backend_keys, conversations, gradient_in, watching

FIRST_GRADIENT = (
    *("optimizer_config.adam_betas=[0,0.999]", "optimizer_config.max_grad_norm=0", "optimizer_config.lr=0"),
    *("num_steps=1", "sampler=sequential", "remote_backend.training_gpus=1", "remote_backend.dtype=float32"),
)
VALIDATION = ("eval_datasets=[rows]", "eval_dataset_splits=[train]")
PACKED = ("strategy=megatron", "use_sequence_packing=true", "max_length=80", "placement.num_gpus_per_node=8")
OWN_PROGRAM = """
import json, os, sys
import ray
from skyrl.train.config.sft_config import SFTConfig, build_skyrl_config_for_sft
from skyrl.train.sft_trainer import SFTTrainer
from skyrl.train.utils.callbacks import TrainingCallback
from skyrl.train.utils.utils import initialize_ray

class Watcher(TrainingCallback):
    def on_step_start(self, trainer, given, control):
        if str(given.global_step) == os.environ.get("FAILING_STEP"):
            raise RuntimeError("on purpose")
        output = trainer.dispatch.forward("policy", given.batch, "cross_entropy")
        self.loss = sum(sum(row["elementwise_loss"]) for row in output.loss_fn_outputs)

    def on_log(self, trainer, given, control):
        given.logs["mine"] = self.loss

class Mine(SFTTrainer):
    def train_step(self, batch, step):
        batch["loss_mask"] = batch["loss_mask"] * 2
        return super().train_step(batch, step)

@ray.remote
def task(cfg):
    trainer = Mine(cfg, callbacks=[Watcher()])
    trainer.setup()
    trainer.train()

cfg = SFTConfig.from_cli_overrides(sys.argv[1:])
initialize_ray(build_skyrl_config_for_sft(cfg))
ray.get(task.remote(cfg))
"""


def write_rows(folder, rows):
    folder.mkdir(exist_ok=True)
    (folder / "train.jsonl").write_text("\n".join(json.dumps({"messages": row}) for row in rows))


@pytest.fixture
def launch(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    write_rows(tmp_path / "rows", conversations(11))
    (tmp_path / "mine.py").write_text(OWN_PROGRAM)

    def build(*changes, target=launcher.MAIN_SFT):
        arguments = [
            *(
                "train_datasets=[rows]",
                "train_dataset_splits=[train]",
                "train_on_what=all_assistant_messages",
            ),
            *(f"model.path={tiny_model()}", "strategy=fsdp", "placement.num_gpus_per_node=1"),
            *("num_workers=0", "disable_cache=true", "optimizer_config.lr=1e-3", *changes),
        ]
        return Launch(target, not target.endswith(".py"), arguments)

    return build


@pytest.fixture
def train(launch, tmp_path):
    def run(*changes, **options):
        with watching(tmp_path / "reports") as seen:
            program.run(launch(*changes, **options))
        return seen

    return run


def skyrls_loss(model, folder, count, train_on=TrainOnWhat.ALL_ASSISTANT_MESSAGES):
    """Of the first examples, as one batch."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    rows = [
        tokenize_chat_example({"messages": row}, tokenizer, train_on_what=train_on)
        for row in conversations(count)
    ]
    mask = DefaultCollator(tokenizer, 1)(rows, count)["loss_mask"]
    padded = [
        torch.cat([torch.zeros(mask.shape[1]), reference.logprobs(model, row["input_ids"])]) for row in rows
    ]
    return cross_entropy_loss(torch.stack([row[-mask.shape[1] :] for row in padded]), None, None, None, mask)[
        0
    ]


@pytest.mark.parametrize(
    ("backend", "count", "changes"),
    [
        *((backend, 4, ()) for backend in ("inprocess", "own", "cortex")),
        ("inprocess", 11, ("batch_size=12",)),  # with a row of padding
        ("inprocess", 8, ("batch_size=8", *PACKED)),
    ],
)
def test_the_gradient_is_that_of_skyrls_loss(backend, count, changes, request, train, tiny_model):
    seen = train(*FIRST_GRADIENT, *VALIDATION, *changes, *backend_keys(request, backend))
    model = reference.load(tiny_model())
    loss, held_out = skyrls_loss(model, tiny_model(), count), skyrls_loss(model, tiny_model(), 11).item()
    reference.assert_same_gradient(gradient_in(seen.states[0]), reference.gradient_of(loss, model))
    (step,) = seen.steps
    assert (step["loss"], step["held_out_loss"]) == pytest.approx((loss.item(), held_out), rel=1e-5)
    assert f"Held-out loss:    not measured -> {held_out:.3f}" in seen.events[-1]["summary"]


def test_a_users_trainer_and_callback_take_effect(train, launch, tiny_model, tmp_path):
    assert launcher.matches(launch(target="mine.py"))
    seen = train(*FIRST_GRADIENT, "train_on_what=last_assistant_message", target="mine.py")
    model = reference.load(tiny_model())
    loss = skyrls_loss(model, tiny_model(), 4, TrainOnWhat.LAST_ASSISTANT_MESSAGE)
    reference.assert_same_gradient(gradient_in(seen.states[0]), reference.gradient_of(2 * loss, model))
    assert seen.steps[0]["framework"]["mine"] == pytest.approx(loss.item(), rel=1e-5)

    (tmp_path / "mine.py").write_text(OWN_PROGRAM.replace("def train_step", "def _init_workers"))
    with pytest.raises(ConfigError, match=r"Mine\._init_workers \(call super"):
        launcher.check(launch(target="mine.py"), True)


@pytest.mark.parametrize(
    ("backend", "changes"),
    [
        ("inprocess", ("model.lora.rank=2",)),
        ("inprocess", ("train_datasets=[rows,rows]", "train_dataset_splits=['train[:5]','train[4:]']")),
        ("cortex", ()),
    ],
)
def test_a_resumed_run_repeats_an_unbroken_one(backend, changes, request, train, tmp_path):
    """From inside an epoch of three steps, and from its end."""
    common = (*backend_keys(request, backend), *changes, "num_steps=5", "ckpt_path=run", "ckpt_interval=1")
    common += ("optimizer_config.scheduler=linear", "optimizer_config.num_warmup_steps=1")
    whole = train(*common)
    assert whole.rates == pytest.approx([0, 1e-3, 7.5e-4, 5e-4, 2.5e-4])
    for step in (2, 3):
        resumed = train(*common, f"resume_from={tmp_path}/run/global_step_{step}")
        assert [row["loss"] for row in resumed.steps] == [row["loss"] for row in whole.steps[step:]]
        reference.assert_same_state(resumed.states[-1], whole.states[-1])


def test_a_failed_run_saves_its_last_step(train, monkeypatch):
    common = ("num_steps=4", "ckpt_path=run", "resume_from=latest")
    monkeypatch.setenv("FAILING_STEP", "2")
    with pytest.raises(RuntimeError, match="on purpose"):
        train(*common, target="mine.py")
    monkeypatch.delenv("FAILING_STEP")
    resumed, whole = train(*common, target="mine.py"), train("num_steps=4", target="mine.py")
    assert [row["step"] for row in resumed.steps] == [2, 3, 4]
    reference.assert_same_state(resumed.states[-1], whole.states[-1])


@pytest.mark.parametrize(("exports", "given"), [("run/hf_exports", ()), ("run", ("export_path=run",))])
def test_a_run_prunes_exports_and_owns_its_folder(exports, given, train, tmp_path):
    common = ("num_steps=3", "ckpt_path=run", "ckpt_interval=1", "max_ckpts_to_keep=2", "hf_save_interval=3")
    common += ("resume_from=latest", *given)
    seen = train(*common)
    assert sorted(each.name[-1] for each in tmp_path.glob("run/global_step_*")) == ["2", "3"]
    for name, weight in reference.load(tmp_path / exports / "global_step_3/policy").named_parameters():
        assert torch.equal(weight, seen.states[-1][name])
    assert not train(*common).states
    write_rows(tmp_path / "rows", conversations(12)[1:])
    with pytest.raises(ConfigError, match=r"its data \(11 examples from rows\) has changed"):
        train(*common)


def test_the_settings_alone_give_the_config(launch):
    given = launch(*PACKED, "model.path=no/such", "train_datasets=[/none]", "+remote_backend.backend=cortex")
    config = launcher.check(given, True)
    assert (config.backend, config.training_gpus, config.sampling_gpus) == ("cortex", 8, 0)
    command = launcher.command(given)
    assert launcher.command(Launch(command[2], True, command[3:])) == command


@pytest.mark.parametrize(
    ("change", "config_only", "message"),
    [
        ("model.lora.dropout=0.1", True, ": model.lora.dropout=0.1"),
        ("model.path=Qwen/Qwen3-VL-2B", True, "vision"),
        ("batch_size=3", True, "must be divisible"),
        ("num_step=3", True, "Did you mean 'num_steps'"),
        ("ckpt_path=s3://bucket", True, "use a folder"),
        ("train_datasets=[./none]", False, "does not exist"),
    ],
)
def test_what_would_stop_a_run_is_named(change, config_only, message, launch):
    with pytest.raises(ConfigError, match=message):
        launcher.check(launch(change), config_only)
