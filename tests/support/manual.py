import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def code_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
