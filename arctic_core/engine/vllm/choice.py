"""What the three built-in values of `sampler` create."""

import importlib.metadata
import logging
from typing import Any

from packaging.version import Version

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import SAMPLER_FEATURES, require_features
from arctic_core.api.sampler_engine import SamplerEngine
from arctic_core.engine.vllm.arguments import FEATURES
from arctic_core.errors import ArcticError, ConfigError, ModelError

logger = logging.getLogger(__name__)

OLDEST_VERSION = Version("0.24.0")


def installed_version() -> str:
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        raise ConfigError("vLLM is not installed. Install arctic-plugins[vllm].") from None
    if Version(version) < OLDEST_VERSION:
        raise ConfigError(f"vLLM {version} is too old. Install {OLDEST_VERSION} or later.")
    return version


def vllm_sampler(config: ArcticRLClientConfig, device: Any) -> SamplerEngine:
    installed_version()
    require_features(config.features & SAMPLER_FEATURES, FEATURES)
    from arctic_core.engine.vllm.sampler import VllmSampler

    return VllmSampler(config, device)


def arctic_sampler(config: ArcticRLClientConfig, device: Any) -> SamplerEngine:
    from arctic_core.engine.sampler import Sampler

    return Sampler(config, device)


def auto_sampler(config: ArcticRLClientConfig, device: Any) -> SamplerEngine:
    """vLLM on a GPU where it is installed and can honour the config, and otherwise ours."""
    reason = "there is no GPU."
    if device.type == "cuda":
        try:
            sampler = vllm_sampler(config, device)
        except ModelError:
            raise
        except ArcticError as error:
            reason = str(error)
        else:
            logger.warning('sampler="auto" picked vLLM %s, since there is a GPU.', installed_version())
            return sampler
    if config.sampling_tp_size > 1:
        raise ConfigError(
            f"sampling_tp_size={config.sampling_tp_size} needs vLLM, which cannot be used: {reason}"
        )
    # On a GPU the choice changes the speed several times over, so it is shown by default.
    logger.log(
        logging.WARNING if device.type == "cuda" or config.sampler_options else logging.INFO,
        'sampler="auto" picked our own sampler and not vLLM%s: %s',
        f", so {', '.join(config.sampler_options)} will have no effect" if config.sampler_options else "",
        reason,
    )
    return arctic_sampler(config, device)
