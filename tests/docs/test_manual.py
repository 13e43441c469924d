import math
import re
import shlex
from types import ModuleType

import pytest
import torch

import arctic_core
from arctic_core import (
    ArcticRLClientConfig,
    CortexConfig,
    CrossEntropyLoss,
    LoraConfig,
    ModelConfig,
    OptimizerConfig,
    PPOLoss,
    SamplingParams,
)
from arctic_core.cli import main
from arctic_plugins.legacy.aliases import ALIASES
from arctic_plugins.tasks import Task, load_problems
from arctic_plugins.tasks.rewards import find_reward
from tests.support import reference
from tests.support.manual import DOCS, code_blocks, section, table


def test_the_code_on_the_client_page_runs(make_client, tiny_model):
    client = make_client(models={"teacher": {"model_name": tiny_model("gpt2")}})
    scope = {}
    for block in code_blocks("client.md"):
        exec(block, scope)
    assert len(scope["out"].token_ids) == len(scope["out"].logprobs) > 0
    assert "margin" in client.fwd_bwd(reference.grouped_samples(), scope["preference"]).result().metrics
    first, second = (scope["distil"](client, [4, 5, 6, 7]) for _ in range(2))
    assert second < first


def test_the_worked_critic_learns():
    exec(*code_blocks("further-models.md"), scope := {})
    assert scope["squared_error"](scope["samples"], map(torch.tensor, scope["values"])) < scope["before"]


def test_each_file_that_the_architecture_names_exists():
    files = {"/" + path.as_posix() for path in DOCS.parent.glob("[at]*/**/*.py")}
    names = re.findall(r"`([\w/]+\.py)`", (DOCS / "architecture.md").read_text())
    assert len(names) > 20
    assert [name for name in names if not any(file.endswith(f"/{name}") for file in files)] == []


CONFIG_TABLES = [
    f"configuration.md#{each}" for each in ("Model and placement", "Memory", "Checkpoints and deadlines")
]
# Two blocks have tables of their own, and only `reconnect_config` sets `attach_to`.
CONFIG_KEYS = ArcticRLClientConfig.model_fields.keys() - {"optimizer", "lora", "attach_to"}
ERRORS = {name for name in arctic_core.__all__ if name.endswith("Error")} - {"ArcticError"}
PPO_KEYS = PPOLoss.model_fields.keys() - CrossEntropyLoss.model_fields.keys()


@pytest.mark.parametrize(
    ("names", "places"),
    [
        pytest.param(CONFIG_KEYS, CONFIG_TABLES, id="config"),
        pytest.param(OptimizerConfig.model_fields, ["configuration.md#`optimizer`"], id="optimizer"),
        pytest.param(LoraConfig.model_fields, ["configuration.md#`lora`"], id="lora"),
        pytest.param(
            CortexConfig.model_fields,
            ["connecting.md#Settings", "cortex.md#The service's own settings"],
            id="cortex",
        ),
        pytest.param(ModelConfig.model_fields, ["further-models.md#Settings"], id="models"),
        pytest.param(SamplingParams.model_fields, ["client.md#Sampling parameters"], id="sampling"),
        pytest.param(PPO_KEYS, ["client.md#Losses"], id="ppo"),
        pytest.param(ERRORS, ["client.md#Errors"], id="errors"),
        pytest.param(ALIASES, ["migrating.md#Moving from arctic-platform"], id="aliases"),
    ],
)
def test_each_name_is_in_the_table_where_a_user_looks_for_it(names, places):
    assert unnamed(names, "\n".join(table(*place.split("#")) for place in places)) == []


def test_what_all_losses_or_all_errors_share_is_in_their_section():
    assert unnamed(CrossEntropyLoss.model_fields, section("client.md", "Losses")) == []
    assert unnamed(["ArcticError"], section("client.md", "Errors")) == []


def unnamed(names, text):
    return sorted(name for name in names if not re.search(rf"`{name}\b", text))


def test_the_worked_backend_trains():
    source, use = code_blocks("plugins.md")
    exec(source, vars(plugin := ModuleType("unigram")))
    remove = arctic_core.register_plugin(plugin)
    try:
        exec(use, vars(plugin))
    finally:
        remove()
    assert plugin.before == pytest.approx(math.log(50))
    assert plugin.after == pytest.approx(math.log(1 + 49 * math.exp(-5)), rel=1e-5)


def test_the_worked_task_loads_and_scores(tmp_path):
    for name, language in (("problems.csv", "csv"), ("reward.py", "python")):
        (tmp_path / name).write_text(*code_blocks("tasks.md", language)[:1])
    task = Task.of({"reward": str(tmp_path / "reward.py")})
    problems = load_problems(str(tmp_path / "problems.csv"), task)
    assert [find_reward(task.reward)("It is paris.", each.answer, "") for each in problems] == [1, 0]


def test_the_worked_reward_with_more_columns_scores(tmp_path):
    (tmp_path / "problems.jsonl").write_text(*code_blocks("tasks.md", "json"))
    (tmp_path / "reward.py").write_text(code_blocks("tasks.md")[1])
    task = Task.of({"reward": str(tmp_path / "reward.py")})
    (row,) = load_problems(str(tmp_path / "problems.jsonl"), task)
    replies = ("Sampa", "Rio", "I believe that it is Sampa")
    assert [find_reward(task.reward)(each, row.answer, "", row.columns) for each in replies] == [1, 0, 0]


def test_the_manuals_verl_commands_name_recipes_that_exist():
    pages = [*(page.name for page in DOCS.glob("*.md")), "../README.md"]
    text = "".join(block for page in pages for block in code_blocks(page, "sh")).replace("\\\n", "")
    commands = [shlex.split(words, comments=True) for words in re.findall(r"arctic-rl run (verl/.*)", text)]
    assert len(commands) > 4
    assert [main(["run", "--dry-run", *words]) for words in commands] == [0] * len(commands)


def test_every_link_leads_somewhere():
    for page in (*DOCS.glob("*.md"), DOCS.parent / "README.md"):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / (name or page.name)).read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in ("", *anchors), (page.name, name, anchor)
