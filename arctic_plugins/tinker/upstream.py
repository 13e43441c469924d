"""All that the adapter takes from the private side of SkyRL's Tinker server.

The API and the engine are separate processes, and each imports only its own part of the server.
"""

from collections.abc import Callable
from typing import Any


def set_engine_command(command: list[str]) -> None:
    """SkyRL's own command needs a `uv run` parent. The engine's config is appended as JSON."""
    from skyrl.tinker import api

    api._build_uv_run_cmd_engine = lambda _, config: [*command, config.model_dump_json()]


def preprocess_tensors(change: Callable[[Any, Any], None]) -> None:
    """`change` gets each tensor's protobuf message and numpy dtype before SkyRL reads it."""
    from skyrl.tinker import proto_serialization

    read = proto_serialization._tensor_from_proto

    def read_changed(tensor: Any) -> Any:
        change(tensor, proto_serialization._PROTO_DTYPE_TO_NUMPY.get(tensor.dtype))
        return read(tensor)

    proto_serialization._tensor_from_proto = read_changed


def set_backend(backend_class: type, config_class: type) -> None:
    """SkyRL's engine knows only its own backends."""
    from skyrl.tinker import engine

    engine.get_backend_classes = lambda *_, **__: (backend_class, config_class)
