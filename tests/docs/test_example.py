import runpy
from pathlib import Path


def test_the_example_learns_on_a_cpu_with_no_account():
    before, after = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "grpo.py"))["main"]()
    assert before < 0.3
    assert after > 0.8
