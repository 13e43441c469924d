"""GRPO on the client alone: teaches a 135M model to answer sums, in under a minute on a CPU."""

import random
import statistics

from transformers import AutoTokenizer

from arctic_core import ArcticRLClientConfig, Sample, create_arctic_rl_client
from arctic_plugins.tasks import Problem, arithmetic, score

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, PROMPTS_PER_STEP, GROUP_SIZE = 20, 4, 8

tokenizer = AutoTokenizer.from_pretrained(MODEL)


def encode(problem: Problem) -> list[int]:
    return tokenizer.apply_chat_template(problem.messages, add_generation_prompt=True)["input_ids"]


def main() -> tuple[float, float]:
    picker = random.Random(0)
    with create_arctic_rl_client(ArcticRLClientConfig(model_name=MODEL, optimizer={"lr": 1e-5})) as client:

        def roll_out(problems: list[Problem], n: int) -> list:
            # Calls that are made together are batched, so submit them all before waiting for any.
            futures = [client.generate([encode(problem)], {"n": n, "max_tokens": 10}) for problem in problems]
            return [(problem, future.result()) for problem, future in zip(problems, futures, strict=True)]

        def held_out_reward() -> float:
            groups = roll_out(arithmetic("test"), 4)
            return statistics.fmean(
                score(out.text, problem.answer) for problem, group in groups for out in group
            )

        before = held_out_reward()
        for _ in range(STEPS):
            samples, all_rewards = [], []
            for problem, group in roll_out(picker.sample(arithmetic("train"), PROMPTS_PER_STEP), GROUP_SIZE):
                rewards = [score(out.text, problem.answer) for out in group]
                mean, spread = statistics.fmean(rewards), statistics.stdev(rewards) + 1e-6
                prompt = encode(problem)
                pad = [0] * len(prompt)
                samples += [
                    Sample(
                        token_ids=prompt + out.token_ids,
                        loss_mask=pad + [1] * len(out.token_ids),
                        advantages=pad + [(reward - mean) / spread] * len(out.token_ids),
                        old_logprobs=pad + out.logprobs,
                    )
                    for out, reward in zip(group, rewards, strict=True)
                ]
                all_rewards += rewards
            client.fwd_bwd(samples, loss="ppo")
            step = client.step().result()
            client.sync_weights().result()
            print(f"step {step.global_step:2}  reward {statistics.fmean(all_rewards):.2f}")
        return before, held_out_reward()


if __name__ == "__main__":
    print("held-out reward: {:.2f} -> {:.2f}".format(*main()))
