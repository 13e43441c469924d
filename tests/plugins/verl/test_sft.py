"""verl's own SFT trainers, in this process."""

import pandas
import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.data import DistributedSampler
from transformers import AutoTokenizer
from verl.utils import tensordict_utils as tu
from verl.utils.dataset.dataset_utils import SFTTensorCollator
from verl.utils.dataset.multiturn_sft_dataset import MultiTurnSFTDataset
from verl.workers.utils.losses import sft_loss

from arctic_core import ConfigError, Launch
from arctic_plugins.verl.sft import host, launcher
from tests.support import reference
from tests.support.supervised import backend_keys, conversations, gradient_in, watching

SPMD, ON_RAY = launcher.TRAINERS
FIRST_GRADIENT = ("optim.betas=[0,0.999]", "optim.clip_grad=inf", "trainer.total_training_steps=1")
OWN_PROGRAM = """
import hydra
from verl.trainer.sft_trainer import SFTTrainer
from verl.utils.distributed import initialize_global_process_group
from verl.workers.utils.losses import sft_loss

def squared(model_output, data, dp_group=None):
    return sft_loss(None, model_output, data)[0] ** 2, {}

class Mine(SFTTrainer):
    def _build_engine(self):
        super()._build_engine()
        self.training_client.set_loss_fn(squared)

@hydra.main(config_path="pkg://verl.trainer.config", config_name="sft_trainer_engine", version_base=None)
def main(config):
    initialize_global_process_group()
    Mine(config).fit()

main()
"""


@pytest.fixture
def launch(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    pandas.DataFrame({"messages": conversations(13)}).to_parquet("rows.parquet")

    def build(*changes, target=SPMD, num_processes=None):
        arguments = [
            *("data.train_files=rows.parquet", "data.train_batch_size=4", "data.num_workers=0"),
            *(f"model.path={tiny_model()}", "trainer.logger=console", "trainer.default_local_dir=run"),
            *("hydra/job_logging=none", "hydra/hydra_logging=none", *changes),
        ]
        return Launch(target, not target.endswith(".py"), arguments, num_processes)

    return build


@pytest.fixture
def train(launch, tmp_path):
    def run(*changes, **options):
        with watching(tmp_path / "reports") as seen:
            host.run(launcher.program(launch(*changes, **options)))
        return seen

    return run


def verls_loss(model, folder, num_ranks=1, per_rank=4, shuffle=True, batch=0):
    """Of one global batch, as verl's ranks would load it and average their losses."""
    options = OmegaConf.create({"pad_mode": "no_padding"})
    rows = MultiTurnSFTDataset("rows.parquet", AutoTokenizer.from_pretrained(folder), options)
    samplers = [
        DistributedSampler(rows, num_ranks, rank, shuffle, drop_last=True) for rank in range(num_ranks)
    ]
    parts = [[rows[index] for index in list(own)[batch * per_rank :][:per_rank]] for own in samplers]
    num_tokens, losses = sum(int(row["loss_mask"].sum()) for part in parts for row in part), []
    for part in parts:
        sizes = {"dp_size": num_ranks, "batch_num_tokens": num_tokens}
        data = tu.get_tensordict(SFTTensorCollator("no_padding")(part), sizes)
        logprobs = [reference.logprobs(model, row["input_ids"].tolist()).roll(-1) for row in part]
        outputs = {"log_probs": torch.nested.as_nested_tensor(logprobs, layout=torch.jagged)}
        losses.append(sft_loss(None, outputs, data)[0])
    return torch.stack(losses).mean()


@pytest.mark.parametrize("backend", ["inprocess", "own", "cortex"])
def test_the_gradient_is_that_of_verls_loss_on_its_ranks(backend, request, train, tiny_model):
    """Three ranks take two examples each of a batch of seven."""
    keys = [*backend_keys(request, backend), "remote_backend.training_gpus=1", "remote_backend.dtype=float32"]
    sizes = ("data.train_batch_size=7", "optim.lr=0", "data.val_files=rows.parquet")
    seen = train(*FIRST_GRADIENT, *sizes, *keys, num_processes=3)
    model = reference.load(tiny_model())
    loss = verls_loss(model, tiny_model(), 3, 2)
    reference.assert_same_gradient(gradient_in(seen.states[0]), reference.gradient_of(loss, model))
    held_out = sum(verls_loss(model, tiny_model(), 3, 2, False, batch).item() for batch in (0, 1)) / 2
    (step,) = seen.steps
    assert (step["loss"], step["held_out_loss"]) == pytest.approx((loss.item(), held_out), rel=1e-5)
    assert f"Held-out loss:    not measured -> {held_out:.3f}" in seen.events[-1]["summary"]


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_the_ray_trainer_has_the_same_gradient(train, tiny_model):
    seen, model = train(*FIRST_GRADIENT, target=ON_RAY), reference.load(tiny_model())
    expected = reference.gradient_of(verls_loss(model, tiny_model()), model)
    reference.assert_same_gradient(gradient_in(seen.states[0]), expected)


def test_a_users_trainer_keeps_its_own_loss(train, launch, tiny_model, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_PROGRAM)
    assert launcher.matches(launch(target="mine.py"))
    seen = train(*FIRST_GRADIENT, "optim.lr=0", "data.val_files=rows.parquet", target="mine.py")
    model = reference.load(tiny_model())
    expected = reference.gradient_of(verls_loss(model, tiny_model()) ** 2, model)
    reference.assert_same_gradient(gradient_in(seen.states[0]), expected)
    held_out = sum(verls_loss(model, tiny_model(), shuffle=False, batch=n).item() ** 2 for n in range(3)) / 3
    assert seen.steps[0]["held_out_loss"] == pytest.approx(held_out, rel=1e-5)

    (tmp_path / "mine.py").write_text(OWN_PROGRAM.replace("super()._build_engine()", ""))
    with pytest.raises(ConfigError, match=r"Mine\._build_engine \(call super"):
        launcher.check(launch(target="mine.py"), True)


@pytest.mark.parametrize(
    ("backend", "changes"), [("inprocess", ()), ("inprocess", ("model.lora_rank=2",)), ("cortex", ())]
)
def test_a_resumed_run_repeats_an_unbroken_one(backend, changes, request, train, tmp_path):
    """From inside an epoch of three steps, and from its end."""
    common = (*backend_keys(request, backend), *changes, "trainer.total_training_steps=5")
    common += ("optim.lr_scheduler_type=cosine", "optim.lr_warmup_steps=1", "trainer.save_freq=1")
    whole = train(*common)
    assert whole.rates == pytest.approx([0, 1e-3, 8.535534e-4, 5e-4, 1.464466e-4])
    for step in (2, 3):
        resumed = train(*common, f"trainer.resume_from_path={tmp_path}/run/global_step_{step}")
        assert [row["loss"] for row in resumed.steps] == [row["loss"] for row in whole.steps[step:]]
        reference.assert_same_state(resumed.states[-1], whole.states[-1])


def test_a_run_prunes_exports_and_owns_its_folder(train, tmp_path):
    common = ("trainer.total_training_steps=3", "trainer.save_freq=1", "trainer.max_ckpt_to_keep=2")
    seen = train(*common, "checkpoint.save_contents=[model,optimizer,extra,hf_model]")
    assert sorted(each.name[-1] for each in tmp_path.glob("run/global_step_*")) == ["2", "3"]
    for name, weight in reference.load(tmp_path / "run/global_step_3/huggingface").named_parameters():
        assert torch.equal(weight, seen.states[-1][name])
    assert not train(*common).states
    pandas.DataFrame({"messages": conversations(14)[1:]}).to_parquet("rows.parquet")
    with pytest.raises(ConfigError, match=r"its data \(13 examples from rows.parquet\) has changed"):
        train(*common)


def test_a_failed_run_saves_its_last_step(train):
    """The second batch has an example that is too long at first."""
    rows = conversations(13)
    rows[list(DistributedSampler(rows, 1, 0))[4]][0]["content"] = "a" * 100
    pandas.DataFrame({"messages": rows}).to_parquet("rows.parquet")
    with pytest.raises(ValueError, match="larger than"):
        train("data.max_length=99")
    (resumed,) = train("trainer.total_training_steps=2").states
    whole = train("trainer.total_training_steps=2", "trainer.resume_mode=disable")
    reference.assert_same_state(resumed, whole.states[1])


def test_the_settings_alone_give_the_config(launch, tmp_path):
    changes = ("engine=megatron", "optim=megatron", "model.path=no/such", "data.train_files=none")
    given = launch(*changes, "+remote_backend.backend=cortex", num_processes=8)
    config = launcher.check(given, True)
    assert (config.backend, config.training_gpus, config.sampling_gpus) == ("cortex", 8, 0)
    assert [each.name for each in tmp_path.iterdir()] == ["rows.parquet"]
    command = launcher.command(given)
    assert launcher.command(Launch(command[2], True, command[3:])) == command


@pytest.mark.parametrize(
    ("change", "config_only", "message"),
    [
        ("model.mtp.enable=true", True, "model.mtp.enable"),
        ("model.path=Qwen/Qwen3-VL-2B", True, "vision"),
        ("trainer.test_freq=5", True, "without data.val_files"),
        ("trainer.save_freq=0", True, "trainer.save_freq=0"),
        ("data.batch_size=5", True, "Could not override 'data.batch_size'"),
        ("remote_backend.bakend=cortex", True, "backend"),
        ("data.messages_key=turns", False, "no column 'turns'"),
        ("+data.image_key=messages", False, "vision"),
    ],
)
def test_what_would_stop_a_run_is_named(change, config_only, message, launch):
    with pytest.raises(ValueError, match=message):
        launcher.check(launch(change), config_only)
