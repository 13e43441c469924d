import json
from pathlib import Path

import pytest

from arctic_core import ConfigError, LossError
from arctic_plugins.rewards import find_reward, score
from arctic_plugins.tasks import Task, load_problems

ROWS = [
    {"question": "Zoë has 2 crates of 600?", "answer": "2 * 600 = 1200\n#### 1,200"},
    {"question": "1-4?", "answer": "-3"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CSV = 'question,answer\nZoë has 2 crates of 600?,"2 * 600 = 1200\n#### 1,200"\n1-4?,-3\n'


@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        ("3 + 4 = 7.", "7", 1),
        ("7, or rather 8", "7", 0),
        ("17", "7", 0),
        ("$1,200.00", "1200", 1),
        ("It is -3", "-3", 1),
        ("10-3", "-3", 0),
        ("1,2,3", "3", 1),
        ("no idea", "0", 0),
    ],
)
def test_score(reply, answer, reward):
    assert score(reply, answer) == reward


def test_held_out_sums_are_not_trained_on_in_either_order():
    train, test = (
        {tuple(sorted(p.question[8:13].split(" + "))) for p in load_problems(f"arithmetic:{s}")}
        for s in ("train", "test")
    )
    assert (len(train), len(test), train & test) == (33, 12, set())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("clean.jsonl", "\n".join(LINES)),
        ("windows.JSONL", "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n"),
        ("headers.jsonl", "\n".join(LINES).replace('"question"', '"Question "').replace('"-3"', "-3")),
        ("array.json", json.dumps(ROWS, indent=2)),
        ("table.parquet", None),
        ("clean.csv", CSV),
        (
            "excel.CSV",
            "\ufeff"
            + CSV.replace("question,answer", "Prompt, Answer ,").replace("\n", "\r\n")
            + ",,\r\n\r\n",
        ),
        ("tabs.tsv", CSV.replace(',"', '\t"').replace("n,a", "n\ta").replace("?,", "?\t")),
    ],
)
def test_files_as_people_save_them(name, text, tmp_path):
    if text is None:
        from pyarrow import Table, parquet

        parquet.write_table(Table.from_pylist(ROWS), tmp_path / name)
    else:
        (tmp_path / name).write_bytes(text.encode())
    found = [(problem.question, problem.answer) for problem in load_problems(str(tmp_path / name))]
    assert found == [("Zoë has 2 crates of 600?", "1,200"), ("1-4?", "-3")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES[1].encode() + b"\n{oops", "line 2 is not one JSON object"),
        ("a.jsonl", b'{"prompt": "x"}', "Row 1 .* needs a 'question' and an 'answer'; it has \\['prompt'\\]"),
        ("a.jsonl", b'{"question": "x", "answer": "many"}', "'many', which is not a number"),
        ("a.jsonl", LINES[0].encode("utf-16"), "Cannot read .*utf-8"),
        ("a.jsonl", b"", "holds no problems"),
        ("a.json", b"3", "must hold a list"),
        ("a.csv", b"question;answer\n1+1?;2", "'question;answer', must name the columns, with ','"),
        ("a.csv", b"question,answer\nHow many, in all?,2", "line 2 has more cells"),
        ("a.csv", b'question,answer\n"open,2\n1+1?,2', "unexpected end of data"),
        ("a.csv", b"question,answer,Answer\n1+1?,2,3", "a column twice"),
        ("a.csv", CSV.encode("cp1252"), "must be saved as UTF-8"),
        ("a.txt", b"", "must end in"),
        ("a.parquet", None, "Cannot read"),
    ],
)
def test_bad_files_name_the_cause(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        load_problems(str(tmp_path / name))


def test_a_hub_source_names_the_data_set_its_config_and_its_split(monkeypatch):
    asked = []
    monkeypatch.setattr("datasets.load_dataset", lambda *names, split: asked.append((names, split)) or ROWS)
    assert len(load_problems("openai/gsm8k:main:test")) == 2
    assert asked == [(("openai/gsm8k", "main"), "test")]


def test_a_users_own_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(
        "def reward(reply, answer): return reply == answer\ndef echo(a, b, prompt): return len(prompt)"
    )
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    rows = [{"prompt": f"Say {n % 20}", "answer": "many #### words"} for n in range(40)] + [
        {"prompt": chat, "answer": [1]}
    ]
    Path("rows.json").write_text(json.dumps(rows))
    task = Task.of({"train": "rows.json", "reward": "mine.py", "instruction": "Obey."})
    train, test = (load_problems(f"task:{split}", task) for split in ("train", "test"))
    assert (len(train), len(test)) == (37, 4)
    assert not {each.question for each in train} & {each.question for each in test}
    assert (train[0].messages[0]["content"], train[0].answer) == ("Obey.", "many #### words")
    assert (train[-1].messages, train[-1].answer) == (chat, "[1]")
    assert (find_reward(task.reward)("a", "a", ""), find_reward(f"{task.reward}:echo")("", "", "four")) == (
        1,
        4,
    )


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def rewards(reply, answer): ...", "Did you mean 'rewards'"),
        ("def reward(reply): ...", "must take .reply, answer."),
        ("def reward(", "SyntaxError"),
        ("def reward(reply, answer): return None", "returned None"),
        ("def reward(reply, answer): return float('nan')", "returned nan"),
    ],
)
def test_a_bad_reward_function_is_an_error_and_not_a_zero(code, message, tmp_path):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises((ConfigError, LossError), match=message):
        find_reward(str(tmp_path / "mine.py"))("a", "b", "c")
