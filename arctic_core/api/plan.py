"""Which workers a config asks for, in a sentence."""

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import Role


def describe_plan(config: ArcticRLClientConfig) -> str:
    jobs = config.jobs
    if config.lora and config.training_gpus and config.backend == "onprem":
        jobs.pop(Role.LOG_PROB, None)  # the reference is the trainer with its adapter off
    workers = [
        f"{job.num_workers} {name}" + f" of {job.gpus_per_worker} GPUs each" * (job.gpus_per_worker > 1)
        for name, job in jobs.items()
    ]
    plan = f"{config.model_name} on {config.backend}; workers: {', '.join(workers)}"
    if config.backend == "cortex":
        total, kind = sum(job.num_gpus for job in jobs.values()), config.cortex.hardware
        return f"{plan}; Cortex bills {total} {f'{kind} ' if kind else ''}GPU{'s' * (total > 1)}"
    return plan + "; they share their GPUs" * bool(config.colocate)
