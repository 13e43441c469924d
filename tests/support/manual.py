import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def code_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def section(page, heading):
    """The text from a heading to the next one, without its code."""
    prose = re.sub(r"```.*?```", "", (DOCS / page).read_text(), flags=re.DOTALL)
    _, *parts = re.split(r"^#+ (.*)\n", prose, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))[heading]


def table(page, heading):
    return "\n".join(line for line in section(page, heading).splitlines() if line.startswith("|"))
