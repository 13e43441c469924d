import re
from pathlib import Path

import arctic_core
from arctic_core import ArcticRLClientConfig, CortexConfig, OptimizerConfig, PPOLoss, SamplingParams
from tests import reference

DOCS = Path(__file__).parents[1] / "docs"


def test_the_code_on_the_client_page_runs(client):
    scope = {}
    for block in re.findall(r"```python\n(.*?)```", (DOCS / "client.md").read_text(), re.DOTALL):
        exec(block, scope)
    assert len(scope["out"].token_ids) == len(scope["out"].logprobs) > 0
    assert "margin" in client.fwd_bwd(reference.grouped_samples(), scope["preference"]).result().metrics


def test_every_setting_and_error_is_in_the_manual():
    manual = " ".join(page.read_text() for page in DOCS.glob("*.md"))
    kinds = (ArcticRLClientConfig, CortexConfig, OptimizerConfig, PPOLoss, SamplingParams)
    names = {name for kind in kinds for name in kind.model_fields} - {"attach_to"}
    names |= {name for name in arctic_core.__all__ if name.endswith("Error")}
    assert sorted(name for name in names if not re.search(rf"`{name}\b", manual)) == []
