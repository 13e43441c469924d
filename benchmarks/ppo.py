"""A PPO step with a critic, beside a plain transformers loop."""

from typing import Any

import numpy as np
import workloads
from harness import Clock, Contender, Targets, race, report
from workloads import LEARNING_RATE, Grpo, reward

SHAPE = (2, 300, 8, 32)
ROUNDS = 2
POLICY_CLIP, VALUE_CLIP = 0.2, 0.5


def advantages_and_returns(texts: list[str], values: Any) -> tuple[Any, Any]:
    """GAE with both frameworks' default gamma and lambda of 1. `values` is [rows, new tokens]."""
    returns = values.new_tensor([reward(text) for text in texts])[:, None].expand_as(values)
    gaps = returns - values
    return (gaps - gaps.mean()) / gaps.std(), returns


def value_terms(values: Any, old_values: Any, returns: Any) -> Any:
    clipped = old_values + (values - old_values).clamp(-VALUE_CLIP, VALUE_CLIP)
    return 0.5 * (values - returns).square().maximum((clipped - returns).square())


def policy_terms(logprobs: Any, old_logprobs: Any, advantages: Any) -> Any:
    ratio = (logprobs - old_logprobs).exp()
    return -(ratio * advantages).minimum(ratio.clamp(1 - POLICY_CLIP, 1 + POLICY_CLIP) * advantages)


def ours(work: Grpo) -> None:
    """As the adapters do it: both losses are functions that run in this process."""
    import torch
    from ours import connected
    from transformers import AutoTokenizer

    from arctic_core import Sample

    def tails(rows: list[Any]) -> Any:
        return torch.stack([torch.as_tensor(row)[-count:] for row in rows])

    def update(model: Any, samples: list[Sample], scores: Any, terms: Any, targets: Any) -> None:
        (old,) = map(tails, scores.outputs.values())
        model.fwd_bwd(samples, lambda _, rows: terms(tails(rows), old, targets).mean(), scores=scores)
        model.step().result()

    tokenizer, count = AutoTokenizer.from_pretrained(work.model), work.new_tokens
    with connected(work.model, models={"critic": {"head": "value", "trained": True}}) as client:
        critic = client.model("critic")
        for texts in (clock := Clock()).turns(work.steps):
            prompts = tokenizer(texts)["input_ids"]
            params = {"n": work.group_size, "max_tokens": count, "ignore_eos": True}
            replies = client.generate(prompts, params).result()
            rows = [prompts[index // work.group_size] + each.token_ids for index, each in enumerate(replies)]
            samples = [Sample(row, np.arange(len(row)) >= len(row) - count) for row in rows]
            clock.lap("sampling")
            logprobs = client.fwd_no_grad(samples).result()
            clock.lap("log-probs")
            values = critic.fwd_no_grad(samples).result()
            answers = [each.text for each in replies]
            advantages, returns = advantages_and_returns(answers, tails(values.outputs["values"]))
            clock.lap("values")
            update(critic, samples, values, value_terms, returns)
            clock.lap("critic")
            update(client, samples, logprobs, policy_terms, advantages)
            client.sync_weights().result()
            clock.lap("policy and sync")


def transformers_loop(work: Grpo) -> None:
    import torch
    from peers import Plain
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    class PlainCritic(Plain):
        def __init__(self, name: str) -> None:
            self.model = AutoModelForTokenClassification.from_pretrained(
                name, num_labels=1, dtype=torch.float32
            )
            self.optimizer = torch.optim.AdamW(
                self.model.parameters(), LEARNING_RATE, weight_decay=0, fused=True
            )

        def values(self, rows: list[tuple[list[int], int]]) -> Any:
            """A group's rows have one length, so a micro-batch within it needs no padding."""
            for start in range(0, len(rows), work.group_size):
                size = max(1, policy.tokens_per_micro_batch // len(rows[start][0]))
                for chosen in torch.arange(start, start + work.group_size).split(size):
                    token_ids = torch.tensor([rows[index][0][:-1] for index in chosen])
                    yield chosen, self.model(token_ids, use_cache=False).logits[:, -work.new_tokens :, 0]

    @torch.no_grad()
    def scores(forward: Any, rows: list[Any]) -> Any:
        found = torch.empty(len(rows), work.new_tokens)
        for chosen, part in forward(rows):
            found[chosen] = part
        return found

    def update(model: Plain, parts: Any, terms: Any, old: Any, targets: Any) -> None:
        for chosen, part in parts:
            (terms(part, old[chosen], targets[chosen]).sum() / old.numel()).backward()
        model.step()

    policy, critic = Plain(work.model), PlainCritic(work.model)
    tokenizer = AutoTokenizer.from_pretrained(work.model)
    for texts in (clock := Clock()).turns(work.steps):
        rows, _ = policy.sampled(tokenizer(texts)["input_ids"], work.group_size, work.new_tokens)
        clock.lap("sampling")
        logprobs = scores(policy.logprobs, rows)
        clock.lap("log-probs")
        values = scores(critic.values, rows)
        answers = [tokenizer.decode(row[-count:]) for row, count in rows]
        advantages, returns = advantages_and_returns(answers, values)
        clock.lap("values")
        update(critic, critic.values(rows), value_terms, values, returns)
        clock.lap("critic")
        update(policy, policy.logprobs(rows), policy_terms, logprobs, advantages)
        clock.lap("policy and sync")


def main() -> None:
    targets, work = Targets(), workloads.grpo(SHAPE, ROUNDS + 2)
    contenders = {
        "ours": Contender("ppo:ours", work),
        "transformers": Contender("ppo:transformers_loop", work),
    }
    results = race(contenders, ROUNDS)
    report(f"PPO step, {' x '.join(map(str, SHAPE))}", results)
    targets.ahead_of(results, "transformers", 3)
    critic = {name: each.seconds("values") + each.seconds("critic") for name, each in results.items()}
    targets.at_least("transformers over ours, the critic alone", critic["transformers"] / critic["ours"], 3)
    targets.exit()


if __name__ == "__main__":
    main()
