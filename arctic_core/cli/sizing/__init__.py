"""Whether a run fits the memory at hand, and what to change if it does not. Needs the `onprem` extra."""
