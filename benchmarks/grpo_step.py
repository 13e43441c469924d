"""One GRPO step (sample, train, update) through the client, TRL's GRPOTrainer and plain transformers."""

import argparse
import functools
import itertools
import os
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from harness import race

from arctic_plugins.tasks import load_problems

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled", DO_NOT_TRACK="1")

LEARNING_RATE = 1e-6
# The peers' best setting on a CPU: all 16 rows at once is slower, and takes three times the memory.
PEER_ROWS_PER_MICRO_BATCH = 2
TARGETS = {"TRL": 4.5, "transformers": 3.0}
# The targets hold for these options' defaults.
SHAPE_OPTIONS = ("model", "prompts", "prompt_tokens", "group_size", "new_tokens")


@dataclass(frozen=True)
class Work:
    model: str
    steps: list[list[str]]
    """Each step's prompts. They differ, so that nothing can be carried from one step to the next."""
    group_size: int
    new_tokens: int


def reward(text: str) -> float:
    """Arbitrary, and different within a group, so that every row has a gradient."""
    return zlib.crc32(text.encode()) / 2**32


def advantages(texts: list[str], group_size: int) -> np.ndarray:
    rewards = np.array([reward(text) for text in texts]).reshape(-1, group_size)
    centred = rewards - rewards.mean(1, keepdims=True)
    return (centred / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)).ravel()


def arctic(work: Work, take_turn: Callable[[], None], protocol: str) -> None:
    from transformers import AutoTokenizer

    from arctic_core import Sample, create_arctic_rl_client

    tokenizer = AutoTokenizer.from_pretrained(work.model)
    config = {"model_name": work.model, "comm_protocol": protocol, "optimizer": {"lr": LEARNING_RATE}}
    params = {"n": work.group_size, "max_tokens": work.new_tokens, "min_tokens": work.new_tokens}
    with create_arctic_rl_client(config | {"device": "cpu"}) as client:
        for texts in work.steps:
            take_turn()
            prompts = tokenizer(texts)["input_ids"]
            replies = client.generate(prompts, params).result()
            samples = []
            for index, advantage in enumerate(advantages([reply.text for reply in replies], work.group_size)):
                prompt, reply = prompts[index // work.group_size], replies[index]
                pad, ones = [0] * len(prompt), np.ones(len(reply.token_ids))
                samples.append(
                    Sample(
                        prompt + reply.token_ids,
                        [*pad, *ones],
                        [*pad, *ones * advantage],
                        pad + reply.logprobs,
                    )
                )
            client.fwd_bwd(samples)
            client.step().result()
            client.sync_weights().result()


def plain_transformers(work: Work, take_turn: Callable[[], None]) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(work.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(work.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0, fused=True)
    count = work.new_tokens
    for texts in work.steps:
        take_turn()
        prompts = tokenizer(texts, return_tensors="pt", padding=True)
        rows = model.generate(
            **prompts,
            do_sample=True,
            top_k=0,
            min_new_tokens=count,
            max_new_tokens=count,
            num_return_sequences=work.group_size,
            pad_token_id=tokenizer.pad_token_id,
        )
        gains = torch.tensor(advantages(tokenizer.batch_decode(rows[:, -count:]), work.group_size))
        padding = (prompts.attention_mask == 0).sum(1).repeat_interleave(work.group_size)
        for group in torch.arange(len(rows)).split(work.group_size):
            for chosen in group.split(PEER_ROWS_PER_MICRO_BATCH):
                token_ids = rows[chosen, padding[chosen[0]] :]
                logits = model(token_ids[:, :-1], logits_to_keep=count, use_cache=False).logits
                logprobs = logits.log_softmax(-1).gather(2, token_ids[:, -count:, None])[..., 0]
                ratio = (logprobs - logprobs.detach()).exp()
                (-(ratio * gains[chosen, None]).sum() / (len(rows) * count)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def trl(work: Work, take_turn: Callable[[], None]) -> None:
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Turns(TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            take_turn()

    rows = len(work.steps[0]) * work.group_size
    micro_batch = min(rows, PEER_ROWS_PER_MICRO_BATCH)
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            folder,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": "float32"},
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=rows // micro_batch,
            num_generations=work.group_size,
            max_completion_length=work.new_tokens,
            generation_kwargs={"min_new_tokens": work.new_tokens},
            learning_rate=LEARNING_RATE,
            beta=0.0,
            shuffle_dataset=False,
            num_train_epochs=1,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            work.model,
            reward_funcs=lambda completions, **_: [reward(text) for text in completions],
            args=settings,
            train_dataset=Dataset.from_dict({"prompt": list(itertools.chain(*work.steps))}),
            callbacks=[Turns()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def build_prompts(source: str, model: str, count: int, length: int) -> list[str]:
    """GSM8K problems run together up to `length` tokens, give or take 8. No two prompts start alike."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    problems = iter(load_problems(source))
    prompts = []
    for index in range(count):
        wanted, token_ids = length + (8 if index % 2 else -8), []
        while len(token_ids) < wanted:
            problem = next(problems)
            token_ids += tokenizer(f"{problem.question}\nAnswer: {problem.answer}\n\n")["input_ids"]
        prompts.append(tokenizer.decode(token_ids[:wanted]))
    return prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k:main:train", help="a GSM8K file or hub split")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--prompt-tokens", type=int, default=300)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warmup", type=int, default=2)
    parser.add_argument("--ray", action="store_true", help="also time the client over Ray")
    options = parser.parse_args()

    num_steps = options.warmup + options.rounds + 1
    prompts = build_prompts(options.data, options.model, num_steps * options.prompts, options.prompt_tokens)
    steps = [prompts[start : start + options.prompts] for start in range(0, len(prompts), options.prompts)]
    contenders = {
        "arctic": functools.partial(arctic, protocol="inprocess"),
        **({"arctic over Ray": functools.partial(arctic, protocol="ray")} if options.ray else {}),
        "transformers": plain_transformers,
        "TRL": trl,
    }
    work = Work(options.model, steps, options.group_size, options.new_tokens)
    results = race(contenders, work, options.rounds, options.warmup)

    ours = results["arctic"]
    print(f"{'':18}{'s per step':>12}{'x arctic':>10}{'peak GiB':>10}   each step")
    for name, result in results.items():
        peak = "-" if "Ray" in name else f"{result.peak_gib:.2f}"
        each = " ".join(f"{seconds:.1f}" for seconds in result.seconds)
        print(f"{name:18}{result.median_s:12.2f}{result.median_s / ours.median_s:10.2f}{peak:>10}   {each}")
    if all(getattr(options, key) == parser.get_default(key) for key in SHAPE_OPTIONS):
        goals = {
            f"{ratio}x {peer}": results[peer].median_s >= ratio * ours.median_s
            for peer, ratio in TARGETS.items()
        }
        goals["no more memory than TRL"] = ours.peak_gib <= results["TRL"].peak_gib
        for goal, met in goals.items():
            print(f"{goal}: {'met' if met else 'MISSED'}")
        raise SystemExit(not all(goals.values()))


if __name__ == "__main__":
    main()
