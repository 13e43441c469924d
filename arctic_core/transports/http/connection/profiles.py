"""Snowflake's connection profiles, as the Snowflake Connector finds and reads them."""

import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from arctic_core.errors import ConfigError, suggest

Profile = dict[str, Any]

EXTRA = "arctic-plugins[snowflake]"


class NoConnectorError(ConfigError):
    """The Snowflake Connector is not installed."""


def _read() -> tuple[dict[str, Profile], str, Path]:
    """The profiles, the default one's name, and their folder."""
    try:
        from snowflake.connector.config_manager import CONFIG_MANAGER
    except ImportError as error:
        raise NoConnectorError(f"A Snowflake connection needs {EXTRA} ({error}).") from None
    manager: Any = CONFIG_MANAGER
    folder = manager.file_path.parent
    try:
        manager.read_config()
        tables, default = manager["connections"], str(manager["default_connection_name"])
    except Exception as error:
        said = f"{error} {error.__cause__ or ''}"
    else:
        tables = tables.unwrap() if hasattr(tables, "unwrap") else tables
        profiles = {
            name: {key.lower(): value for key, value in table.items()}
            for name, table in tables.items()
            if isinstance(table, dict)
        }
        return profiles, default, folder
    # A parser may quote the file, so neither its words nor its error are passed on.
    line = re.search(r"line \d+", said)
    reason = (
        "Only you may be able to write to them: use chmod 600"
        if "writable" in said
        else "They must be readable TOML in UTF-8, with no byte order mark and no name given twice"
    )
    raise ConfigError(
        f"Cannot read connections.toml or config.toml in {folder}{f' ({line[0]})' if line else ''}. {reason}."
    )


def read_profile(name: str) -> Profile:
    profiles, _, folder = _read()
    if name not in profiles:
        hint = suggest(name, profiles) if profiles else ""
        raise ConfigError(f"{folder} has no connection {name!r}. {hint}".strip())
    return profiles[name]


def default_profile_name() -> str | None:
    """The one that `cortex-training login` saved, or else Snowflake's default."""
    try:
        profiles, default, folder = _read()
    except NoConnectorError:
        return None
    file = folder / "cortex-training" / "config.json"
    try:
        saved = json.loads(file.read_bytes()).get("profile") if os.path.exists(file) else None
    except (OSError, ValueError, AttributeError):
        raise ConfigError(f'{file} must hold {{"profile": "NAME"}}. Run cortex-training login.') from None
    if saved and str(saved) not in profiles:
        raise ConfigError(f"{file} names the connection {saved!r}, which is gone. Run cortex-training login.")
    return str(saved) if saved else default if default in profiles or default != "default" else None


def https_origin(host: str) -> str:
    host = host.strip().lower().removeprefix("https://").rstrip("/")
    if not re.fullmatch(r"[\w.-]+(:\d+)?", host, re.ASCII):
        raise ConfigError("The Cortex host must look like myorg-myaccount.snowflakecomputing.com.")
    label, dot, rest = host.partition(".")
    # Account names may have underscores; their certificates cover only the spelling with hyphens.
    return f"https://{label.replace('_', '-') if '.snowflakecomputing.' in host else label}{dot}{rest}"


def profile_host(profile: Profile) -> str | None:
    if profile.get("host") or not profile.get("account"):
        return str(profile.get("host", "")).strip().removeprefix("https://").rstrip("/") or None
    account, _, region = str(profile["account"]).partition(".")
    region = str(profile.get("region") or region).lower()
    place = account if region in ("", "us-west-2") else f"{account}.{region}"
    return f"{place}.snowflakecomputing.{'cn' if region.startswith('cn-') else 'com'}"


def profile_origin(profile: Profile) -> str | None:
    if not (host := profile_host(profile)):
        return None
    port = str(profile.get("port", 443))
    origin = https_origin(host if port == "443" or ":" in host else f"{host}:{port}")
    return origin.replace("https", "http", 1) if profile.get("protocol") == "http" else origin


def profile_proxy(profile: Profile, url: str) -> str | None:
    """The proxy that the profile asks for on the way to `url`."""
    if not (profile.get("proxy_host") and profile.get("proxy_port")):
        return None
    exempt = profile.get("no_proxy") or ""
    exempt = exempt if isinstance(exempt, str) else ",".join(exempt)
    if proxy_bypass_environment(urlsplit(url).netloc, {"no": exempt}):
        return None
    user, password = (quote(str(profile.get(key, "")), safe="") for key in ("proxy_user", "proxy_password"))
    host = str(profile["proxy_host"]).rpartition("://")[2]
    return f"http://{f'{user}:{password}@' if user else ''}{host}:{profile['proxy_port']}"
