"""What the built-in adapters need of the core besides its top-level names. A user's program needs none."""

from arctic_core.api.jobs import scoring_features
from arctic_core.api.model_files import read_text_config
from arctic_core.api.outputs import MAX_TOP_K
from arctic_core.api.pictures import require_vision_extra
from arctic_core.api.plan import describe_plan
from arctic_core.api.processor import refuse_other_media
from arctic_core.api.row_keys import row_key
from arctic_core.cli.recipes import read_overrides
from arctic_core.errors import suggest
from arctic_core.run_events import (
    RUN_FOLDER_VARIABLE,
    RunSummary,
    StepReport,
    report_activity,
    report_config,
    report_notice,
)
from arctic_core.transports.ray.cluster import existing_ray_address, gpus_at_hand, usable_cores
from arctic_core.wire.cortex import KL_ESTIMATORS

__all__ = [
    "KL_ESTIMATORS",
    "MAX_TOP_K",
    "RUN_FOLDER_VARIABLE",
    "RunSummary",
    "StepReport",
    "describe_plan",
    "existing_ray_address",
    "gpus_at_hand",
    "read_overrides",
    "read_text_config",
    "refuse_other_media",
    "report_activity",
    "report_config",
    "report_notice",
    "require_vision_extra",
    "row_key",
    "scoring_features",
    "suggest",
    "usable_cores",
]
