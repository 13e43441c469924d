"""Distils a model into a pruned copy of itself through verl, and measures the KL between the two.

The KL is plain transformers', over the whole vocabulary, on the student's own replies to held-out prompts.
Arguments are overrides of the recipe, such as `distillation.distillation_loss.loss_mode=k3`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from harness import MODEL, Targets
from transformers import AutoModelForCausalLM, AutoTokenizer

from arctic_plugins.tasks import load_problems

STEPS, REPLY_TOKENS = 20, 16
NUM_PROMPTS, NUM_REPLIES = 16, 4
PRUNED_LAYERS = (8, 12, 16, 20, 24)


def save_student(folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for index in sorted(PRUNED_LAYERS, reverse=True):
        del model.model.layers[index]
    model.config.num_hidden_layers = len(model.model.layers)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


@torch.no_grad()
def kl_to_teacher(folder: Path) -> float:
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in (folder, MODEL)
    )
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = [problem.messages for problem in load_problems("arithmetic:test")[:NUM_PROMPTS]] * NUM_REPLIES
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    rows = student.generate(**prompts, do_sample=True, top_k=0, max_new_tokens=REPLY_TOKENS)
    replies = rows[:, prompts["input_ids"].shape[1] :]
    mask = torch.cat([prompts["attention_mask"], torch.ones_like(replies)], 1)
    own, taught = (
        model(rows, mask, logits_to_keep=replies.shape[1] + 1).logits[:, :-1].log_softmax(-1)
        for model in (student, teacher)
    )
    ends = (replies == tokenizer.eos_token_id).long()
    return float((own.exp() * (own - taught)).sum(-1)[ends.cumsum(1) == ends].mean())


def train(folder: Path) -> Path:
    settings = {
        "actor_rollout_ref.model.path": folder / "student",
        "actor_rollout_ref.actor.optim.lr": 5e-5,
        "actor_rollout_ref.actor.checkpoint.save_contents": "[hf_model]",
        "actor_rollout_ref.rollout.n": 4,
        "data.max_response_length": REPLY_TOKENS,
        "distillation.enabled": True,
        "distillation.nnodes": 1,
        "distillation.teacher_models.teacher_model.model_path": MODEL,
        "distillation.distillation_loss.loss_mode": "forward_kl_topk",
        "distillation.distillation_loss.use_task_rewards": False,
        "trainer.default_local_dir": folder / "checkpoints",
        "trainer.total_training_steps": STEPS,
        "trainer.val_before_train": False,
        "trainer.test_freq": -1,
    }
    command = [Path(sys.executable).with_name("arctic-rl"), "run", "verl/arithmetic"]
    command += [*(f"{key}={value}" for key, value in settings.items()), *sys.argv[1:]]
    subprocess.run(command, cwd=folder, check=True)
    (export,) = folder.glob("checkpoints/global_step_*/actor/huggingface")
    return export


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        save_student(student := Path(name, "student"))
        before, after = map(kl_to_teacher, (student, train(Path(name))))
    print(f"KL to the teacher, in nats per token: {before:.3f} before and {after:.3f} after.")
    targets = Targets()
    targets.at_least("before over after", before / after, 2)
    targets.exit()


if __name__ == "__main__":
    main()
