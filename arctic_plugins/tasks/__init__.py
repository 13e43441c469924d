"""A recipe's problems and its reward. No framework is involved."""

from arctic_plugins.tasks.math_answers import score
from arctic_plugins.tasks.problems import Problem
from arctic_plugins.tasks.sources import Task, arithmetic, load_problems, load_sources

__all__ = ["Problem", "Task", "arithmetic", "load_problems", "load_sources", "score"]
