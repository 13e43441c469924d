"""A run's metrics as one picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

CURVES: dict[str, dict[str, str | None]] = {
    "Reward": {"reward": "training", "held_out_reward": "held out"},
    "KL to the reference model": {"kl": None},
    "Gradient norm": {"grad_norm": None},
}
SUPERVISED_CURVES: dict[str, dict[str, str | None]] = {
    "Loss": {"loss": "training", "held_out_loss": "held out"},
    "Share of tokens in common prefixes": {"shared_tokens": None},
    "Gradient norm": {"grad_norm": None},
}


def plot(steps: Sequence[dict[str, Any]], file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 6.5), layout="constrained")
    *panels, times = figure.subplots(2, 2, sharex=True).flat
    chosen = SUPERVISED_CURVES if all("loss" in row for row in steps) else CURVES
    for panel, (title, curves) in zip(panels, chosen.items(), strict=True):
        for key, label in curves.items():
            if points := [(row["step"], row[key]) for row in steps if row[key] is not None]:
                style = "o" if key.startswith("held_out") else ".-"
                panel.plot(*zip(*points, strict=True), style, label=label)
        panel.set_title(title)
        if not panel.lines:
            panel.text(
                0.5, 0.5, "not measured in this run", transform=panel.transAxes, ha="center", color="grey"
            )
            panel.set_yticks([])
        elif len(curves) > 1:
            panel.legend()

    timed = [row for row in steps if row["seconds"]]
    below = [0.0] * len(timed)
    for phase in dict.fromkeys(phase for row in timed for phase in row["seconds"]):
        seconds = [row["seconds"].get(phase, 0.0) for row in timed]
        if any(seconds):
            times.bar([row["step"] for row in timed], seconds, bottom=below, label=phase)
            below = [sum(pair) for pair in zip(below, seconds, strict=True)]
    times.set_title("Seconds per step")
    if timed:
        times.legend(ncols=3, fontsize="small")
        times.set_ylim(0, 1.3 * max(below))
    times.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.supxlabel("Step")
    figure.savefig(file, dpi=110)
