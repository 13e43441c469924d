"""Where the service is, and where its token may and may not go."""

import json
import logging
import pickle
import socket
import sys
import traceback

import psutil
import pytest

from arctic_core import ArcticError, ArcticRLClientConfig, BackendError, CheckpointError, ConfigError
from arctic_core.transports.http.connection import rest
from arctic_core.transports.http.connection.clients import Connection
from arctic_core.transports.http.connection.endpoint import find_endpoint
from tests.support.servers import Reply, proxying

pytestmark = pytest.mark.usefixtures("quick_polls")

TOKEN = "eyJraWQ.s3cr3t-t0ken"


def endpoint(**cortex):
    return find_endpoint(ArcticRLClientConfig(model_name="m", backend="cortex", cortex=cortex))


def url(host, database, schema="PUBLIC"):
    return (
        f"https://{host}.snowflakecomputing.com/api/v2/databases/{database}/schemas/{schema}/cortex-training"
    )


@pytest.mark.parametrize("prefix", ["CORTEX_", "CORTEX_TRAINING_", "ARCTIC_CORTEX_", "SNOWFLAKE_"])
def test_config_beats_variables_and_neither_needs_the_connector(prefix, monkeypatch):
    monkeypatch.setitem(sys.modules, "snowflake.connector.config_manager", None)
    with pytest.raises(ConfigError, match=r"needs a host.*arctic-plugins\[snowflake\]"):
        endpoint()
    with pytest.raises(ConfigError, match=r"connection needs arctic-plugins\[snowflake\]"):
        endpoint(connection="default")
    monkeypatch.setenv(prefix + "HOST", "https://my_env.snowflakecomputing.com/")
    assert endpoint().url == url("my-env", "CORTEX_TRAINING_DB")
    with pytest.raises(ConfigError, match="CORTEX_PAT must hold"):
        endpoint().token()
    for name, value in {"PAT": " other\n", "DATABASE": "FROM_ENV", "SCHEMA": "S"}.items():
        monkeypatch.setenv(prefix + name, value)
    assert (endpoint().url, endpoint().token()) == (url("my-env", "FROM_ENV", "S"), "other")
    given = endpoint(cortex_host="a.snowflakecomputing.com", schema="A/B?")
    assert given.url == url("a", "FROM_ENV", "A%2FB%3F")
    assert endpoint(base_url="http://127.0.0.1:9").token() is None


@pytest.mark.parametrize(
    ("cortex", "message"),
    [
        ({"host": f"user:{TOKEN}@a.example", "database": "D"}, "must look like"),
        ({"base_url": f"https://user:{TOKEN}@a.example"}, "no password"),
        ({"pat": TOKEN}, "Unknown key 'pat'"),
        ({"pat_env_var": TOKEN}, "not the token itself"),
        ({"host": "a", "cortex_host": "b"}, "Both host and cortex_host"),
        ({"hardware": "A100"}, "H200"),
        ({"base_url": "http://server.invalid", "pat_env_var": "MY_PAT"}, "unencrypted"),
    ],
)
def test_bad_settings_are_named_without_showing_the_token(cortex, message, monkeypatch):
    monkeypatch.setenv("MY_PAT", TOKEN)
    with pytest.raises(ConfigError, match=message) as caught:
        endpoint(**cortex).token()
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


@pytest.fixture
def with_token(monkeypatch, make_client):
    monkeypatch.setenv("MY_PAT", TOKEN)
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:9")  # loopback traffic must not go through it
    return lambda url, **cortex: make_client(
        backend="cortex", cortex={"base_url": url, "pat_env_var": "MY_PAT"} | cortex
    )


def test_the_token_goes_to_the_service_and_nowhere_else(cortex_server, with_token, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    with proxying(cortex_server.url) as proxy, with_token(proxy.url, hardware="b200") as client:
        client.export_hf(tmp_path / "export").result()
        config = client.reconnect_config()
        shown = [
            repr(config),
            config.model_dump_json(),
            str(pickle.dumps(config)),
            repr(vars(client._transport)),
        ]
        shown += [str(process.info["cmdline"]) for process in psutil.process_iter(["cmdline"])]
    assert not any(TOKEN in text for text in (*shown, caplog.text))
    for call in proxy.calls:
        assert call.headers.get("Authorization") == (
            None if call.path.startswith("/files/") else f"Bearer {TOKEN}"
        )
    assert any(call.path.startswith("/files/") for call in proxy.calls)
    assert proxy.calls[0].headers["X-Snowflake-Authorization-Token-Type"] == "PROGRAMMATIC_ACCESS_TOKEN"
    created = json.loads(next(call for call in proxy.calls if call.method == "POST").body)
    assert (created["hardware"], created["idle_timeout_seconds"]) == ("B200", 1800)


def test_a_redirect_is_not_followed_and_an_echoed_token_is_not_shown(cortex_server, with_token):
    with proxying(cortex_server.url) as elsewhere:
        reply = Reply.of(
            {"message": f"\x1b[2Jbad {TOKEN}"}, 307, Location=elsewhere.url, x_snowflake_request_id="r-1"
        )
        with (
            proxying(None, lambda _: reply) as proxy,
            pytest.raises(ArcticError, match=r"r-1.*not followed") as caught,
        ):
            with_token(proxy.url)
    assert not elsewhere.calls
    assert not {TOKEN, "\x1b"} & {
        part for part in (TOKEN, "\x1b") if part in "".join(traceback.format_exception(caught.value))
    }


def test_a_wrong_address_is_reported(cortex_server, with_token, monkeypatch):
    with pytest.raises(BackendError, match=r"HTTP 404.*request id [0-9a-f-]{36}.*Check the address"):
        with_token(cortex_server.url, endpoint="cortex-trainng")
    monkeypatch.setattr(rest, "FIRST_CONTACT_PATIENCE_S", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(BackendError, match=r"ConnectError.*Check the address"):
            with_token(f"http://127.0.0.1:{closed.getsockname()[1]}")


def test_a_download_cannot_write_outside_its_folder(cortex_server, make_client, tmp_path):
    def handle(call):
        reply = call.forward()
        if call.route.endswith(":export"):
            reply.body = reply.body.replace(b'"filename":"config.json"', b'"filename":"../escaped"')
        return reply

    with (
        proxying(cortex_server.url, handle) as proxy,
        make_client(**cortex_server.settings(proxy.url)) as client,
        pytest.raises(CheckpointError, match="outside the folder"),
    ):
        client.export_hf(tmp_path / "deep" / "export").result()
    assert not list(tmp_path.glob("deep/*"))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("SSL_CERT_FILE", "missing.pem", "SSL_CERT_FILE=missing.pem must name a PEM file"),
        ("REQUESTS_CA_BUNDLE", __file__, "REQUESTS_CA_BUNDLE=.* must name a PEM file"),
        ("https_proxy", f"ftp://me:{TOKEN}@127.0.0.1:9", "Cannot use the proxy settings"),
    ],
)
def test_a_bad_certificate_file_or_proxy_is_named(name, value, message, monkeypatch):
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message) as caught:
        Connection(endpoint(base_url="https://service.invalid"))
    assert TOKEN not in "".join(traceback.format_exception(caught.value))
