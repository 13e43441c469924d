"""One RL client over any backend. Importing this loads neither torch nor Ray."""

from arctic_core import folders
from arctic_core.api.batch import Batch
from arctic_core.api.config import (
    ArcticRLClientConfig,
    CortexConfig,
    LoraConfig,
    ModelConfig,
    OptimizerConfig,
)
from arctic_core.api.images import Image
from arctic_core.api.jobs import Capabilities, Feature, JobHandles, Role, ServerState
from arctic_core.api.losses import CrossEntropyLoss, Loss, PPOLoss
from arctic_core.api.model_files import model_position_limit
from arctic_core.api.pictures import read_picture
from arctic_core.api.processor import Processor
from arctic_core.api.results import (
    CheckpointResult,
    ForwardResult,
    Generation,
    LossResult,
    StepResult,
    SyncResult,
    WeightNorms,
)
from arctic_core.api.sampler_engine import SamplerEngine, WeightPiece
from arctic_core.api.samples import Prompt, Sample
from arctic_core.api.sampling_params import SamplingParams
from arctic_core.checkpoints import Catalogue, Entry, Fact, Origin, Record
from arctic_core.client.client import ArcticRLClient
from arctic_core.client.create import create_arctic_rl_client
from arctic_core.client.model import Model
from arctic_core.errors import (
    ArcticError,
    BackendError,
    CheckpointError,
    ConfigError,
    DeadlineError,
    InputError,
    LossError,
    ModelError,
    OutcomeUnknownError,
    PluginError,
    StateError,
    UnsupportedError,
    WireError,
)
from arctic_core.futures import OpFuture
from arctic_core.ops.definitions import Op, Request
from arctic_core.ops.transport import Transport
from arctic_core.plugins import (
    Backend,
    Command,
    EntryPoint,
    Framework,
    Launch,
    Sampler,
    hookimpl,
    register_plugin,
)
from arctic_core.server import serving

__all__ = [
    "ArcticError",
    "ArcticRLClient",
    "ArcticRLClientConfig",
    "Backend",
    "BackendError",
    "Batch",
    "Capabilities",
    "Catalogue",
    "CheckpointError",
    "CheckpointResult",
    "Command",
    "ConfigError",
    "CortexConfig",
    "CrossEntropyLoss",
    "DeadlineError",
    "Entry",
    "EntryPoint",
    "Fact",
    "Feature",
    "ForwardResult",
    "Framework",
    "Generation",
    "Image",
    "InputError",
    "JobHandles",
    "Launch",
    "LoraConfig",
    "Loss",
    "LossError",
    "LossResult",
    "Model",
    "ModelConfig",
    "ModelError",
    "Op",
    "OpFuture",
    "OptimizerConfig",
    "Origin",
    "OutcomeUnknownError",
    "PPOLoss",
    "PluginError",
    "Processor",
    "Prompt",
    "Record",
    "Request",
    "Role",
    "Sample",
    "Sampler",
    "SamplerEngine",
    "SamplingParams",
    "ServerState",
    "StateError",
    "StepResult",
    "SyncResult",
    "Transport",
    "UnsupportedError",
    "WeightNorms",
    "WeightPiece",
    "WireError",
    "create_arctic_rl_client",
    "folders",
    "hookimpl",
    "model_position_limit",
    "read_picture",
    "register_plugin",
    "serving",
]
