"""A user's task that is awkward in every way that both frameworks must carry unchanged."""

import json
from pathlib import Path

from tests.support.tiny_models import tiny_tokenizer

FILE = "données (1), [final] ${x}.jsonl"
INSTRUCTION = r"""Don't say "no", é: ${price} ${\frac12}$ $\{1\}$ $%7B #1 \${a} C:\dir""" + "\\"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
CHAT = [
    {"role": "user", "content": "2+2?", "name": "ann"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "4"},
]
VALUES = [["são", 1], {"a": [None]}, "007", [2**70], [1.5, 2], [[]], {"b": True}, "x"]
ROWS = [
    {"prompt": f"  say {n}\n", "answer": value, "index": value, "num_turns": n, "unused": n}
    for n, value in enumerate(VALUES)
]
REWARD = """
import json, pathlib
from beside_reward import share_of_vowels
async def reward(answer, reply, prompt, index, num_turns):
    with pathlib.Path(__file__).with_name("calls.jsonl").open("a") as file:
        file.write(json.dumps([num_turns, prompt, answer, index]) + "\\n")
    return share_of_vowels(reply)
"""


def write_rows(name, rows):
    Path(name).write_text("\n".join(map(json.dumps, rows)))


def write_task():
    """In the working folder. Returns the overrides, which are the same for each framework."""
    write_rows(FILE, [*ROWS, {"prompt": "not read"}])
    Path("my reward.py").write_text(REWARD)
    Path("beside_reward.py").write_text(
        "def share_of_vowels(s): return sum(map(s.count, 'aeiou')) / (len(s) + 1)"
    )
    return [f"task.train={FILE}[:8]", "task.reward=my reward.py", f"task.instruction={INSTRUCTION}"]


def check_run(screen):
    """After a run that has seen every row."""
    expected = [[n, row["prompt"], row["answer"], row["index"]] for n, row in enumerate(ROWS)]
    assert set(Path("calls.jsonl").read_text().splitlines()) == set(map(json.dumps, expected))
    assert screen.count(f"Nothing uses these columns of {FILE}: 'unused'.") == 1
    assert screen.count("Held out 1 of the 8 rows") == 1


def tool_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("\n", "{{ message.tool_calls }}\n")
    return tokenizer
