"""Reads verl's teachers and its reward model, which become further models of the backend's."""

from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.import_utils import import_external_libs

from arctic_core import Feature, model_position_limit
from arctic_core.adapter_kit import MAX_TOP_K, scoring_features
from arctic_plugins.adapter import remote_backend, vllm_settings, vocabulary
from arctic_plugins.verl import gpus

REWARD_MODEL = "reward_model"
DISTILLS, HAS_REWARD_MODEL = "distillation.enabled", "reward.reward_model.enable"
# Where the config keeps the recipe's own values of those two.
AS_STATED = "recipe_models"
# Keys of a model's inference engine that change its scores, with the values that we can honour.
ENGINE_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "dtype": ("auto", "bfloat16", "float32"),
    "name": ("vllm", "sglang", "arctic"),
    "quantization": (),
}
SGLANG_SUPPORTED: dict[str, tuple[Any, ...]] = {"json_model_override_args": ("{}",), "quantization": ()}


def is_on(config: DictConfig, switch: str) -> bool:
    return bool(OmegaConf.select(config, f"{AS_STATED}.{switch}") or OmegaConf.select(config, switch))


def take_over(config: DictConfig) -> None:
    """verl would start inference servers for these models, and its agent loops would call them."""
    for switch in (DISTILLS, HAS_REWARD_MODEL):
        if is_on(config, switch):
            OmegaConf.update(config, f"{AS_STATED}.{switch}", True, force_add=True)
            OmegaConf.update(config, switch, False)
    if is_on(config, HAS_REWARD_MODEL):
        config.reward.num_workers = 0  # they would have nothing to score


def distillation_config(config: DictConfig) -> Any:
    """verl's `DistillationConfig`, after its own checks. It lists the teachers by their routing keys."""
    import_external_libs(config.actor_rollout_ref.model.external_lib)  # which may register a loss
    block: Any = OmegaConf.create(OmegaConf.to_container(config.distillation, resolve=True))
    block.enabled = True
    for teacher in block.teacher_models.values():
        # By default that is the rollout's name, and verl knows of top-k log-probs from its own engines only.
        if OmegaConf.select(teacher, "inference.name") == "arctic":
            teacher.inference.name = "vllm"
    return omega_conf_to_dataclass(block)


def teacher_names(distillation: Any) -> dict[str, str]:
    """Each teacher's name among the client's models, by its routing key."""
    keys = list(distillation.teacher_models)
    return {key: f"teacher_{number}" if len(keys) > 1 else "teacher" for number, key in enumerate(keys, 1)}


def top_k(distillation: Any) -> int:
    """0 for a loss of the sampled tokens alone."""
    loss = distillation.distillation_loss
    return int(loss.topk) if loss.loss_settings.use_topk else 0


def problems(config: DictConfig) -> list[str]:
    found = _teacher_problems(config) if is_on(config, DISTILLS) else []
    if OmegaConf.select(config, "reward_model.enable"):
        found.append(f"reward_model.enable, which verl no longer reads (use {HAS_REWARD_MODEL})")
    return found + (_reward_model_problems(config) if is_on(config, HAS_REWARD_MODEL) else [])


def _engine_problems(config: DictConfig, key: str) -> list[str]:
    tables = {key: ENGINE_SUPPORTED, f"{key}.engine_kwargs.sglang": SGLANG_SUPPORTED}
    tables[f"{key}.engine_kwargs.vllm"] = vllm_settings.SUPPORTED
    return [
        problem
        for prefix, table in tables.items()
        for problem in remote_backend.unsupported(
            table, (OmegaConf.select(config, prefix) or {}).get, f"{prefix}."
        )
    ]


def _teacher_problems(config: DictConfig) -> list[str]:
    block = config.distillation
    # As in verl, the default entry counts only where there is no other.
    entries = [name for name in block.teacher_models if name != "teacher_model"] or ["teacher_model"]
    keys = [f"distillation.teacher_models.{name}.inference" for name in entries]
    found = [problem for key in keys for problem in _engine_problems(config, key)]
    if min(block.nnodes, block.n_gpus_per_node) <= 0:
        found.append("distillation without GPUs for its teachers (as in verl, set distillation.nnodes=1)")
    return found


def _reward_model_problems(config: DictConfig) -> list[str]:
    block, found = config.reward.reward_model, _engine_problems(config, "reward.reward_model.rollout")
    if not block.model_path:
        found.append("a reward model without reward.reward_model.model_path (name a classifier)")
    if config.reward.custom_reward_function.path:
        found.append(
            "a reward model for reward.custom_reward_function to call over HTTP, as a generating judge is "
            "(to score with a classifier alone, set reward.custom_reward_function.path=null; or else serve "
            f"the model yourself, and turn {HAS_REWARD_MODEL} off)"
        )
    if block.enable_resource_pool and min(block.nnodes, block.n_gpus_per_node) <= 0:
        found.append("a reward model's pool without GPUs (as in verl, set reward.reward_model.nnodes=1)")
    # The first two read rewards during the rollout, and the last reads parts that a classifier lacks.
    if OmegaConf.select(config, "algorithm.filter_groups.enable"):
        found.append("a reward model with algorithm.filter_groups (turn that off)")
    if (estimator := config.algorithm.adv_estimator) in ("remax", "gdpo"):
        found.append(f"a reward model with algorithm.adv_estimator={estimator} (use another, such as grpo)")
    return found


def features(config: DictConfig) -> set[Feature]:
    """What the policy's backend must offer for them."""
    count = top_k(distillation_config(config)) if is_on(config, DISTILLS) else 0
    return scoring_features(1, top_k=count, candidates=True) if count else set()


def models(config: DictConfig, *, config_only: bool = False) -> dict[str, dict[str, Any]]:
    """For the client's `models`. Unless `config_only`, their files are checked too."""
    found = _teachers(config, config_only) if is_on(config, DISTILLS) else {}
    if is_on(config, HAS_REWARD_MODEL):
        found[REWARD_MODEL] = _reward_model(config, config_only)
    return found


def _dtype(config: DictConfig, engine: Any) -> str:
    """bfloat16 is verl's default and meant for GPUs, so it becomes float32 on a CPU."""
    is_fp32 = "float32" in (engine.dtype, (engine.engine_kwargs.get("vllm") or {}).get("dtype"))
    return config.remote_backend.get("dtype") or ("float32" if is_fp32 else "auto")


def _teachers(config: DictConfig, config_only: bool) -> dict[str, dict[str, Any]]:
    distillation = distillation_config(config)
    student, rollout = config.actor_rollout_ref.model, config.actor_rollout_ref.rollout
    count = top_k(distillation)
    if distillation.distillation_loss.loss_settings.use_topk and not 0 < count <= MAX_TOP_K:
        remote_backend.refuse([f"distillation.distillation_loss.topk={count} (use 1 to {MAX_TOP_K})"])
    length, found = rollout.prompt_length + rollout.response_length, {}
    for key, name in teacher_names(distillation).items():
        teacher = distillation.teacher_models[key]
        if not teacher.world_size:
            remote_backend.refuse([f"the teacher for {key!r} without replicas (set its num_replicas=1)"])
        if not config_only:
            vocabulary.check_teacher(
                vocabulary.Source(student.path, student.tokenizer_path or student.path),
                vocabulary.Source(teacher.model_path, teacher.model_path),
                gives_ids=count > 0,
                trust_remote_code=student.trust_remote_code,
            )
        found[name] = {
            "model_name": teacher.model_path,
            "gpus": teacher.world_size,
            "dtype": _dtype(config, teacher.inference),
            "max_seq_len": min(length, rollout.max_model_len or length),
        }
    return found


def _reward_model(config: DictConfig, config_only: bool) -> dict[str, Any]:
    block = config.reward.reward_model
    engine, pool = block.rollout, block.nnodes * block.n_gpus_per_node
    if not config_only:
        _check_classifier(block.model_path, config.actor_rollout_ref.model.trust_remote_code)
    # In its own tokenizer a row may be longer than in the policy's, so it gets all its positions, as in verl.
    length = engine.max_model_len or (None if config_only else model_position_limit(block.model_path))
    return {
        "model_name": block.model_path,
        "head": "reward",
        "gpus": pool if block.enable_resource_pool else gpus.num_trainer_gpus(config),
        "dtype": _dtype(config, engine),
        "max_seq_len": length or engine.prompt_length + engine.response_length,
    }


def _check_classifier(path: str, trust_remote_code: bool) -> None:
    from transformers import AutoConfig

    with suppress(OSError):  # the backend reports a model that is missing
        if AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code).num_labels != 1:
            remote_backend.refuse(
                [f"reward.reward_model.model_path={path} (use a classifier with one label)"]
            )
