"""Contenders built on TRL, verl and plain transformers, by default with the settings fastest on a CPU."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from harness import Clock
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from workloads import LEARNING_RATE, Grpo, Requests, Rows, advantages, reward

# All rows at once is slower, and takes three times the memory.
TOKENS_PER_MICRO_BATCH = 700


class Plain:
    def __init__(
        self,
        name: str,
        device: str = "cpu",
        dtype: torch.dtype = torch.float32,
        lora_rank: int = 0,
        tokens_per_micro_batch: int = TOKENS_PER_MICRO_BATCH,
    ) -> None:
        self.device, self.tokens_per_micro_batch = device, tokens_per_micro_batch
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
        if lora_rank:
            import peft

            adapter = peft.LoraConfig(r=lora_rank, target_modules="all-linear")
            self.model = peft.inject_adapter_in_model(adapter, self.model)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0, fused=True)

    def generate(self, prompts: list[list[int]], count: int, group_size: int = 1) -> list[list[int]]:
        padded = pad_sequence(list(map(torch.tensor, prompts)), True, -1, padding_side="left").to(self.device)
        rows = self.model.generate(
            padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            do_sample=True,
            top_k=0,
            max_new_tokens=count,
            num_return_sequences=group_size,
            eos_token_id=None,
            pad_token_id=0,
        )
        return list(rows[:, -count:].tolist())

    def logprobs(self, rows: list[tuple[list[int], int]]) -> Iterable[tuple[list[int], torch.Tensor]]:
        """Rows of like length go together, and logits are made for their trained tails alone."""
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index][0]))
        while order:
            size = max(1, self.tokens_per_micro_batch // len(rows[order[0]][0]))
            chosen, order = order[:size], order[size:]
            padded = pad_sequence([torch.tensor(rows[index][0]) for index in chosen], True, -1, "left")
            counts = torch.tensor([rows[index][1] for index in chosen])
            width = int(counts.max())
            is_trained = (torch.arange(width) >= width - counts[:, None]).to(self.device)
            padded = padded.to(self.device)
            real, token_ids = padded[:, :-1] >= 0, padded.clamp(min=0)
            logits = self.model(
                token_ids[:, :-1],
                attention_mask=real.long(),
                position_ids=(real.cumsum(1) - 1).clamp(min=0),
                logits_to_keep=width,
                use_cache=False,
            ).logits
            found = logits.log_softmax(-1, dtype=torch.float32).gather(2, token_ids[:, -width:, None])[..., 0]
            yield chosen, found * is_trained

    def backward(self, rows: list[tuple[list[int], int]], gains: torch.Tensor) -> None:
        total = sum(count for _, count in rows)
        for chosen, logprobs in self.logprobs(rows):
            ratio = (logprobs - logprobs.detach()).exp()
            (-(ratio * gains[chosen, None].to(self.device)).sum() / total).backward()

    def step(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def sampled(
        self, prompts: list[list[int]], group_size: int, count: int, decode: Callable[[list[int]], str] = str
    ) -> tuple[list[Any], torch.Tensor]:
        replies = self.generate(prompts, count, group_size)
        rows = [(prompts[index // group_size] + row, len(row)) for index, row in enumerate(replies)]
        return rows, torch.tensor(advantages(list(map(decode, replies)), group_size))

    @contextmanager
    def batching(self, **limits: int) -> Iterator[Callable[[list[tuple[list[int], int]]], None]]:
        """Gives a function that answers requests by continuous batching."""
        from transformers import ContinuousBatchingConfig

        def answer(requests: list[tuple[list[int], int]]) -> None:
            for prompt, count in requests:
                manager.add_request(prompt, max_new_tokens=count)
            lengths = sorted(len(manager.get_result(timeout=3600).generated_tokens) for _ in requests)
            assert lengths == sorted(count for _, count in requests)

        # Its own warm-up captures CUDA graphs at the largest sizes. Our first step captures those in use.
        with self.model.continuous_batching_context_manager(
            generation_config=GenerationConfig(do_sample=True, top_k=0, eos_token_id=-1, pad_token_id=0),
            continuous_batching_config=ContinuousBatchingConfig(**limits),
            warmup=False,
        ) as manager:
            yield answer


def grpo(work: Grpo) -> None:
    plain, tokenizer = Plain(work.model), AutoTokenizer.from_pretrained(work.model)
    for texts in (clock := Clock()).turns(work.steps):
        prompts = tokenizer(texts)["input_ids"]
        rows, gains = plain.sampled(prompts, work.group_size, work.new_tokens, tokenizer.decode)
        clock.lap("sampling")
        plain.backward(rows, gains)
        plain.step()
        clock.lap("training")


def every_op(work: Grpo) -> None:
    plain, tokenizer = Plain(work.model), AutoTokenizer.from_pretrained(work.model)
    for texts in (clock := Clock()).turns(work.steps):
        prompts = tokenizer(texts)["input_ids"]
        rows, gains = plain.sampled(prompts, work.group_size, work.new_tokens, tokenizer.decode)
        clock.lap("generate")
        with torch.no_grad():
            list(plain.logprobs(rows))
        clock.lap("score")
        plain.backward(rows, gains)
        clock.lap("fwd_bwd")
        plain.step()
        clock.lap("step")
        torch.save([plain.model.state_dict(), plain.optimizer.state_dict()], "saved.pt")
        clock.lap("save")
        for part, state in zip((plain.model, plain.optimizer), torch.load("saved.pt"), strict=True):
            part.load_state_dict(state)
        clock.lap("load")


def training(work: Rows) -> None:
    plain = Plain(work.model)
    for rows in Clock().turns(work.steps):
        plain.backward(rows, torch.ones(len(rows)))
        plain.step()


def verl_training(work: Rows) -> None:
    from verl_engine import VerlEngine

    engine = VerlEngine(work.model, TOKENS_PER_MICRO_BATCH)
    for rows in Clock().turns(work.steps):
        engine.update(rows)


def sampling(work: Requests) -> None:
    plain = Plain(work.model)
    for requests in Clock().turns(work.steps):
        for _ in range(work.turns):
            prompts, counts = zip(*requests, strict=True)
            replies = plain.generate(list(prompts), max(counts))
            requests = [
                ([*prompt, *reply[:count], *work.observation], count)
                for prompt, reply, count in zip(prompts, replies, counts, strict=True)
            ]


def continuous_batching(work: Requests) -> None:
    with Plain(work.model).batching(block_size=32, num_blocks=768, max_batch_tokens=512) as answer:
        for requests in Clock().turns(work.steps):
            answer(requests)


def trl(work: Grpo) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Turns(TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            if not clock.turn():
                raise SystemExit

    rows = len(work.steps[0]) * work.group_size
    length = len(work.steps[0][0].split()) + work.new_tokens
    micro_batch = max(
        size
        for size in range(1, rows + 1)
        if size == 1 or (rows % size == 0 and size * length <= TOKENS_PER_MICRO_BATCH)
    )
    settings = GRPOConfig(
        "trl",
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
    )
    trainer = GRPOTrainer(
        work.model,
        reward_funcs=lambda completions, **_: [reward(text) for text in completions],
        args=settings,
        train_dataset=Dataset.from_dict({"prompt": list(itertools.chain(*work.steps))}),
        callbacks=[Turns()],
    )
    clock = Clock()
    trainer.train()
