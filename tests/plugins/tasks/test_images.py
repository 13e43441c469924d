"""A task's image column."""

import json
from collections import Counter

import pytest
from pyarrow import Table, parquet

from arctic_core import ConfigError, Processor, read_picture
from arctic_plugins.tasks import Task, load_problems
from arctic_plugins.tasks.prompts import check_chats
from tests.plugins.pictured import write_task
from tests.support.tiny_vlms import picture, png


def load(folder, *rows):
    file = folder / "rows.jsonl"
    file.write_text("\n".join(json.dumps({"prompt": "What?", "answer": 1} | row) for row in rows))
    return load_problems(str(file), Task(instruction="Look."))


def pixels(problem):
    return [read_picture(each.source).tobytes() for each in problem.images]


def test_paths_start_from_the_file_and_markers_place_the_pictures(tmp_path):
    write_task(tmp_path)
    marked, unmarked, text = load(
        tmp_path, {"prompt": "Is <image> like <image>?", "Images": ["0.png", "1.png"]}, {"image": "2.png"}, {}
    )

    def parts(problem):
        return [part.get("text") or part["image"] for part in problem.chat[1]["content"]]

    first, second, third = (str(tmp_path / f"{seed}.png") for seed in range(3))
    assert parts(marked) == ["Is ", first, " like ", second, "?"]
    assert (parts(unmarked), parts(text), marked.question) == ([third, "What?"], ["What?"], "Is  like ?")


@pytest.mark.parametrize("cell", [lambda data: data, lambda data: [{"bytes": data, "path": "elsewhere.png"}]])
def test_parquet_holds_the_bytes(cell, tmp_path):
    rows = [{"prompt": "What?", "answer": 1, "image": cell(png(picture(0)))}]
    parquet.write_table(Table.from_pylist(rows), tmp_path / "rows.parquet")
    (problem,) = load_problems(str(tmp_path / "rows.parquet"))
    assert pixels(problem) == [picture(0).tobytes()]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "gone.png"}, "gone.png' does not exist"),
        ({"image": "cut.png"}, "is damaged"),
        ({"image": "https://example.invalid/a.png"}, "none is fetched"),
        ({"image": "0.png", "prompt": "<image><image>"}, "has 1 images, and <image> 2 times"),
        ({"video": "clip.mp4"}, "video and audio are not supported"),
    ],
)
def test_a_bad_row_is_named(row, message, tmp_path):
    write_task(tmp_path)
    (tmp_path / "cut.png").write_bytes(png(picture(0))[:200])
    with pytest.raises(ConfigError, match=f"Row 2 of .*{message}"):
        load(tmp_path, {"image": "0.png"}, row)


def test_rows_with_one_question_are_held_out_by_their_pictures(tmp_path):
    task = Task.of(dict(key.removeprefix("task.").split("=") for key in write_task(tmp_path)))
    assert [len(load_problems(f"task:{split}", task)) for split in ("train", "test")] == [4, 1]


def test_an_images_tokens_count_towards_the_limit(tmp_path, tiny_vlm):
    for name, side in (("small", 56), ("large", 168)):
        picture(0, side, side).save(tmp_path / f"{name}.png")
    problems, processor = (
        load(tmp_path, {"image": "small.png"}, {"image": "large.png"}),
        Processor(tiny_vlm()),
    )
    fits, long = check_chats(problems, processor, {}, len(processor.chat(problems[0].chat)), "limit")
    assert fits == [True, False]
    assert "Row 2" in long


def test_shuffled_shapes_say_nothing_of_the_answer():
    train, test, shuffled = (load_problems(f"shapes:{split}") for split in ("train", "test", "shuffled"))
    shown = {pixels(problem)[0]: problem.answer for problem in test}
    assert not shown.keys() & {pixels(problem)[0] for problem in train}
    pairs = Counter((shown[pixels(problem)[0]], problem.answer) for problem in shuffled)
    assert len(pairs) == len(set(shown.values())) ** 2
    assert max(pairs.values()) - min(pairs.values()) <= 1
