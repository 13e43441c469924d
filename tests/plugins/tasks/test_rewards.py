import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from arctic_core import ConfigError
from arctic_plugins.tasks import Task, load_sources
from arctic_plugins.tasks.rewards import find_reward

ROW = {"prompt": "P", "answer": "A", "Max Words": 2, "tests": ["t"]}
NO_ANSWER = {"prompt": "P", "solution": "S"}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def scores(code, *rows, name="mine.py"):
    """For the reply "R" to each row."""
    Path("mine.py").write_text(code)
    Path("rows.json").write_text(json.dumps(rows or [ROW]))
    task = Task.of({"reward": name})
    problems = load_sources("rows.json", task)
    return [find_reward(task.reward)("R", each.answer, each.question, each.columns) for each in problems]


@pytest.mark.parametrize(
    ("parameters", "row", "expected"),
    [
        ("reply, answer", ROW, {"reply": "R", "answer": "A"}),
        ("answer, reply", ROW, {"reply": "R", "answer": "A"}),
        ("a, b, /, prompt", ROW, {"a": "R", "b": "A", "prompt": "P"}),
        ("answer, text", ROW, {"text": "R", "answer": "A"}),
        ("ground_truth, solution_str", ROW, {"solution_str": "R", "ground_truth": "A"}),
        ("solution, truth", ROW, {"solution": "R", "truth": "A"}),
        ("question, completion, truth", ROW, {"question": "P", "completion": "R", "truth": "A"}),
        ("reply, prompt, n=3", ROW, {"reply": "R", "prompt": "P", "n": 3}),
        ("reply, limit=3", ROW, {"reply": "R", "limit": 3}),
        ("reply, max_words, *, tests", ROW, {"reply": "R", "max_words": 2, "tests": ["t"]}),
        (
            "reply, answer, **row",
            ROW,
            {"reply": "R", "answer": "A", "row": {"prompt": "P", "Max Words": 2, "tests": ["t"]}},
        ),
        ("**row", ROW, {"row": ROW | {"reply": "R"}}),
        ("*given, **named", ROW, {"given": ("R", "A"), "named": {}}),
        ("reply, solution", NO_ANSWER, {"reply": "R", "solution": "S"}),
        ("reply, answer=None", NO_ANSWER, {"reply": "R", "answer": None}),
        ("response, answer", ROW | {"response": "old"}, {"response": "R", "answer": "A"}),
    ],
)
def test_arguments_go_by_name_where_the_names_say_so(parameters, row, expected):
    assert scores(f"def reward({parameters}): return locals() == {expected!r}", row) == [1]


def test_a_row_without_a_column_gets_the_parameters_default():
    code = "def reward(reply, answer, bonus=5): return bonus"
    assert scores(code, ROW | {"bonus": 1}, ROW) == [1, 5]


def test_a_reward_that_never_looks_at_the_answer_needs_none(caplog):
    assert scores("def reward(reply, answer): return len(reply)", NO_ANSWER) == [1]
    assert "Nothing uses these columns of rows.json: 'solution'" in caplog.text


def test_an_answer_that_the_reward_does_not_take_is_named(caplog):
    assert scores("def reward(reply): return 2") == [2]
    assert "Nothing uses the column 'answer'" in caplog.text


@pytest.mark.parametrize(
    ("code", "rows", "message"),
    [
        ("def reward(reply, answer): return answer in reply", [NO_ANSWER], "no column 'answer'.*'solution'"),
        ("def reward(r, a, **row): return any(a in w for w in r)", [NO_ANSWER], "no column 'answer'"),
        ("def reward(r, answer): return (lambda: answer in r)()", [{"prompt": "P"}], "no column 'answer'"),
        (
            "def reward(reply, answer): return answer in reply",
            [ROW, ROW | {"answer": " "}],
            "Row 2 .* no 'answer'",
        ),
        (
            "def reward(reply, solution): return solution in reply",
            [NO_ANSWER | {"solution": ""}],
            "no 'solution'",
        ),
        ("def reward(reply, n=None): return n", [ROW | {"n": 1}, ROW], "Row 2 .* no 'n'"),
        ("def reward(reply, answer, level): ...", [ROW], "no column 'level'"),
        ("def reward(reply, **row): ...", [ROW | {"reply": "old"}], "would hide the model's reply"),
        ("def rewards(reply, answer): ...", [ROW], "Did you mean 'rewards'"),
        ("def reward(answer): ...", [ROW], "must take the reply"),
        ("def reward(", [ROW], "SyntaxError"),
        ("raise SystemExit(0)", [ROW], "SystemExit"),
        ("def reward(reply, answer): return None", [ROW], "returned None"),
        ("def reward(reply, answer): return float('nan')", [ROW], "returned nan"),
        ("def reward(reply, answer): return {'score': 1}", [ROW], "one number, and returned the dict"),
        ("def reward(reply, answer): yield 1", [ROW], "returned <generator"),
        ("async def reward(reply, answer): return typo", [ROW], "Row 1 .* trial reply 'A' with NameError"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_with_the_data(code, rows, message):
    with pytest.raises(ConfigError, match=message):
        scores(code, *rows)


def test_a_reward_is_a_module_that_imports_the_files_beside_it():
    Path("beside_early.py").write_text("N = 1")
    Path("beside_late.py").write_text("N = 2")
    code = """
import dataclasses, pickle, beside_early
@dataclasses.dataclass
class Result:
    n: "int"
def other(reply, answer):
    import beside_late
    return pickle.loads(pickle.dumps(Result(beside_early.N + beside_late.N))).n
if __name__ == "__main__":
    raise SystemExit
"""
    assert scores(code, name="mine.py:other") == [3]


def test_async_rewards_run_together_on_one_loop():
    Path("mine.py").write_text("""
import asyncio
everyone = asyncio.Barrier(4)
async def reward(reply, answer):
    await asyncio.wait_for(everyone.wait(), 60)
    return len(reply)
""")
    reward = find_reward(Task.of({"reward": "mine.py"}).reward)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda n: reward("x" * n, "", ""), range(4))) == [0, 1, 2, 3]
