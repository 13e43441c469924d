import csv
import io
import json
import random
from datetime import date
from pathlib import Path

import pytest
from pyarrow import Table, parquet

from arctic_core import ConfigError
from arctic_plugins.tasks import Task, load_problems

ROWS = [
    {"question": "Zoë has 2 crates of 600?", "answer": "2 * 600 = 1200\n#### 1,200"},
    {"question": "1-4?", "answer": "-3"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CSV = 'question,answer\nZoë has 2 crates of 600?,"2 * 600 = 1200\n#### 1,200"\n1-4?,-3\n'
EXACT = "def reward(reply, answer): return reply == answer"
WHOLE_ROW = "def reward(reply, **row): return 0"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
TOOL_CHAT = [
    {"role": "user", "content": "2+2?", "name": "ann"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "4", "tool_call_id": "c1"},
]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, content, reward=None, **task):
    """A list is written as JSON lines."""
    Path(name).write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
    if reward:
        Path("mine.py").write_text(reward)
    return load_problems(name, Task.of({"reward": reward and "mine.py", **task}))


def user(text):
    return {"role": "user", "content": text}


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
        ("semicolons.csv", CSV.replace(',"', ';"').replace("n,a", "n;a").replace("?,", "?;")),
        ("hint.csv", "sep=;\n" + CSV.replace(',"', ';"').replace("n,a", "n;a").replace("?,", "?;")),
        ("typed.csv", CSV.replace(',"', ', "').replace("n,a", "n, a").replace("?,-3", "? ,  -3 ")),
        ("tabs.csv", CSV.replace(',"', '\t"').replace("n,a", "n\ta").replace("?,", "?\t")),
        ("tabs.tsv", CSV.replace(',"', '\t"').replace("n,a", "n\ta").replace("?,", "?\t")),
    ],
)
def test_files_as_people_save_them(name, text, tmp_path):
    if text is None:
        parquet.write_table(Table.from_pylist(ROWS), tmp_path / name)
    else:
        (tmp_path / name).write_bytes(text.encode())
    found = [(problem.question, problem.answer) for problem in load_problems(str(tmp_path / name))]
    assert found == [("Zoë has 2 crates of 600?", "1,200"), ("1-4?", "-3")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES[1].encode() + b"\n{oops", "line 2 is not one JSON object"),
        ("a.jsonl", b'{"prompt": "x"}', "Row 1 .* has no column 'answer'.* it has 'prompt'"),
        ("a.jsonl", b'{"prompt": "x", "answer": NaN}', "Row 1 .* has no 'answer'"),
        ("a.jsonl", b'{"prompt": "x", "answer": 1, "answer": 2}', "line 1 .*'answer' twice"),
        ("a.jsonl", b'{"prompt": "x", "answer": 1, "Answer": 2}', "a column twice"),
        ("a.jsonl", b'{"prompt": "x", "answer": [1, 2]}', "not a number"),
        ("a.jsonl", b'{"prompt": "x", "reward_model": {"ground_truth": "1"}}', "verl's own format"),
        ("a.jsonl", b'{"prompt": "x", "reward_spec": {"ground_truth": "1"}}', "SkyRL's own format"),
        ("a.jsonl", b'{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}', "without text"),
        ("a.jsonl", b'{"prompt": [{"role": "assistant", "content": "x"}]}', "do not end with the user's"),
        (
            "a.jsonl",
            b'{"prompt": [{"role": "system", "content": "a"}, {"role": "user", "content": "x"}], '
            b'"system": "b"}',
            "another system message",
        ),
        ("a.jsonl", b'"x"', "must be an object"),
        ("a.jsonl", b'{"question": "x", "answer": "many"}', "'many', which is not a number"),
        ("a.jsonl", LINES[0].encode("utf-16"), "Cannot read .*utf-8"),
        ("a.jsonl", b"", "holds no problems"),
        ("a.json", b"3", "must hold a list"),
        ("a.csv", b"My sums\nquestion,answer\n1+1?,2", "'My sums', must name the columns"),
        ("a.csv", b"prompt,answer\n,2", "Row 1 .* needs a 'prompt' or a 'question', and has only 'answer'"),
        ("a.csv", b"prompt,question,answer\nAnn has 3.,How many?,3", "'question' that its 'prompt' does not"),
        ("a.csv", b"prompt,answer\n1+1?,2\nTotal,2", "last row is a total"),
        ("a.csv", b"prompt,answer\n1+1?,2\nprompt,answer", "line 3 repeats the header"),
        ("a.csv", b'prompt,answer\n"[{""role"": ""user""",2', "starts as messages do"),
        ("a.csv", b'prompt,answer\nHalf of 3?,"1,5"', "Write a decimal point"),
        ("a.csv", b"prompt;answer\nx;1,200\ny;3", "'1,200', .* a decimal or thousands"),
        ("a.csv", b"prompt;answer\nx;1.200\ny;0,5\nz;0.5", "'1.200', .* a decimal or thousands"),
        ("a.tsv", b'prompt\tanswer\n"Open\t1\nA nail of 5"\t5\n1+1?\t2', "quote on line 2 makes one cell"),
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


@pytest.mark.parametrize("delimiter", ",;")
def test_cells_full_of_delimiters_and_quotes_come_back_as_written(delimiter):
    draw = random.Random(0)
    for _ in range(100):
        cells = ["x" + "".join(draw.choices([*",;;;\t|\"' \n", "';'"], k=6)) + "y" for _ in range(9)]
        rows = [cells[:3], cells[3:6], cells[6:]]
        quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        header = ["prompt", "answer", draw.choice(["notes", "a;b;c;d", "price, net, in EUR", "a|b"])]
        csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows([header, *rows])
        problems = read("a.csv", text.getvalue(), WHOLE_ROW)
        assert [[each.question, each.answer, each.columns[header[2]]] for each in problems] == rows


@pytest.mark.parametrize(
    ("written", "answers"),
    [
        (
            ["0,5", "1,200", "1.200", "-1.234,56 €", "12,5%", "3"],
            ["0.5", "1.200", "1200", "-1234.56 €", "12.5%", "3"],
        ),
        (["0.5", "1,200", "1.200"], ["0.5", "1,200", "1.200"]),
        (["1.200.000", "1.200"], ["1200000", "1200"]),
        (["0,5", "0.25"], ["0.5", "0.25"]),
    ],
)
def test_a_file_with_semicolons_may_have_decimal_commas(written, answers):
    text = "prompt;answer\n" + "".join(f"Well, how much?;{each}\n" for each in written)
    assert [each.answer for each in read("a.csv", text)] == answers
    assert [each.answer for each in read("a.csv", text, EXACT)] == written


def test_a_single_answer_is_text_and_a_list_stays_a_list():
    answers = [0.00001, 4, True, " a #### b\n", ["São Paulo", 1], {"x": None}]
    problems = read("a.jsonl", [{"prompt": "x", "answer": each} for each in answers], EXACT)
    assert [each.answer for each in problems] == ["0.00001", "4", "true", *answers[3:]]


def test_the_default_reward_takes_fractions_prices_and_formulas():
    answers = ["1/2", "$5", ".5", "50%", r"\sqrt{2}", r"So \boxed{x^2}."]
    problems = read("a.jsonl", [{"prompt": "x", "answer": each} for each in answers])
    assert [each.answer for each in problems] == [*answers[:-1], "x^2"]


def test_indentation_and_quoted_spaces_are_kept_and_padding_is_reported(caplog):
    text = 'prompt,answer\n"    return x\nWhy? ",    return y\nx," y "\nx , y \n'
    found = [(each.question, each.answer) for each in read("a.csv", text, EXACT)]
    assert found == [("    return x\nWhy? ", "    return y"), ("x", " y "), ("x", "y")]
    assert caplog.messages == [
        "Left out the spaces around cells of a.csv, first on line 5. Quotes keep them."
    ]


def test_a_quote_that_may_have_joined_rows_is_reported(caplog):
    assert len(read("a.csv", 'prompt,answer\n"Open,1\nA nail of 5",5\n')) == 1
    assert "the quote on line 2 makes one cell" in caplog.text


@pytest.mark.parametrize("form", ["jsonl", "parquet", "JSON in a cell", "Python in a cell"])
def test_messages_keep_their_fields_and_gain_none(form):
    rows = [{"prompt": TOOL_CHAT, "answer": "4"}, {"prompt": [user("1+1?")], "answer": "2"}]
    if form == "jsonl":
        problems = read("a.jsonl", rows, instruction="")
    elif form == "parquet":
        parquet.write_table(Table.from_pylist(rows), "a.parquet")
        problems = load_problems("a.parquet", Task(instruction=""))
    else:
        spell = json.dumps if "JSON" in form else repr
        csv.writer(text := io.StringIO()).writerows(
            [rows[0], *([spell(r["prompt"]), r["answer"]] for r in rows)]
        )
        problems = read("a.csv", text.getvalue(), instruction="")
    assert [each.messages for each in problems] == [TOOL_CHAT, [user("1+1?")]]
    assert problems[0].question == "2+2?"


def test_a_rows_system_message_replaces_the_instruction_and_says_so(caplog):
    problems = read("a.csv", "prompt,answer,System\nx,1,Be a pirate.\ny,2,\n", instruction="Obey.")
    assert [each.messages[:-1] for each in problems] == [
        [{"role": "system", "content": text}] for text in ("Be a pirate.", "Obey.")
    ]
    assert caplog.messages == [
        "In 1 of the rows of a.csv, their own system message replaces task.instruction."
    ]
    assert load_problems("arithmetic:test", Task(instruction="Obey."))[0].messages[0]["content"] == "Obey."


def test_a_prompt_that_contains_the_question_is_what_the_model_gets():
    (problem,) = read("a.csv", "prompt,question,answer\nAnn has 3. How many?,How many?,3\n", WHOLE_ROW)
    assert (problem.messages, problem.columns) == ([user("Ann has 3. How many?")], {"question": "How many?"})


def test_dates_become_text_with_a_note_and_bytes_are_refused(caplog):
    parquet.write_table(
        Table.from_pylist([{"prompt": "x", "due": date(2027, 1, 2), "n": [1.5]}]), "a.parquet"
    )
    Path("mine.py").write_text(WHOLE_ROW)
    (problem,) = load_problems("a.parquet", Task.of({"reward": "mine.py"}))
    assert problem.columns == {"due": "2027-01-02", "n": [1.5]}
    assert "become text in: 'due'." in caplog.text
    parquet.write_table(Table.from_pylist([{"prompt": "x", "file": {"bytes": b"PNG"}}]), "a.parquet")
    with pytest.raises(ConfigError, match="has bytes in 'file'"):
        load_problems("a.parquet", Task.of({"reward": "mine.py"}))


def test_a_tenth_of_the_prompts_is_held_out_and_unused_columns_are_named_once(caplog):
    rows = [{"prompt": f"Say {n % 20}", "answer": n, "level": 1} for n in range(40)]
    Path("rows.json").write_text(json.dumps(rows))
    train, test = (load_problems(f"task:{split}", Task("rows.json")) for split in ("train", "test"))
    assert sorted(int(each.answer) for each in train + test) == list(range(40))
    assert not {each.question for each in train} & {each.question for each in test}
    assert caplog.messages == [
        "Nothing uses these columns of rows.json: 'level'. A task.reward can take them by name.",
        "Held out 4 of the 40 rows of rows.json, as there is no task.test.",
    ]


def test_conversations_that_end_alike_are_held_out_one_by_one():
    chats = [[user(f"Say {n}"), {"role": "assistant", "content": "No"}, user("Please")] for n in range(10)]
    read("a.jsonl", [{"prompt": chat, "answer": 1} for chat in chats])
    assert [len(load_problems(f"task:{split}", Task("a.jsonl"))) for split in ("train", "test")] == [9, 1]
    with pytest.raises(ConfigError, match="only one prompt"):
        load_problems("task:train", Task("a.jsonl[:1]"))


def test_a_source_may_end_in_a_count_and_in_no_other_slice():
    Path("a:b [1].csv").write_text("prompt,answer\nx,1\n\ny,2\nz,not read\n")
    assert [each.answer for each in load_problems("a:b [1].csv[:2]")] == ["1", "2"]
    for ending in ("[1:2]", "[:0]", "[:-1]", "[:10%]"):
        with pytest.raises(ConfigError, match="can only end in"):
            load_problems(f"a:b [1].csv{ending}")
