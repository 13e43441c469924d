"""Who may use our servers."""

import asyncio
import os
import socket

import pytest

from arctic_core import ConfigError
from arctic_core.server import socket_owner
from arctic_core.server.serving import lock_data_dir
from tests.support.servers import PREFIX, serving, status_for_another_user

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.fixture(params=["kernel", "processes"])
def method(request, monkeypatch):
    if request.param == "processes":
        monkeypatch.setattr(socket_owner, "_user_from_kernel", lambda *_: None)


@pytest.mark.usefixtures("method")
@pytest.mark.parametrize(
    ("listening", "calling"), [("127.0.0.1",) * 2, ("::1",) * 2, ("127.0.0.1", "::ffff:127.0.0.1")]
)
def test_a_connection_is_ours_only_while_a_process_of_ours_holds_it(listening, calling, monkeypatch):
    check = socket_owner.OwnerCheck()
    try:
        listener = socket.create_server((listening, 0), family=socket.getaddrinfo(listening, 0)[0][0])
    except OSError:
        pytest.skip("this machine has no IPv6")
    with listener, socket.create_connection((calling, listener.getsockname()[1])) as client:
        accepted, peer = listener.accept()
        with accepted:
            ends = peer, accepted.getsockname()
            assert asyncio.run(check(*ends))
            with monkeypatch.context() as patch:
                patch.setattr(os, "geteuid", lambda: 54321)
                assert not asyncio.run(check(*ends))
            assert not asyncio.run(check(listener.getsockname(), (listening, 9)))
            client.close()
            assert not asyncio.run(check(*ends))
    assert not asyncio.run(check(None, None))


@needs_root
def test_another_user_is_refused_on_every_route(own_server):
    assert own_server.api.get(PREFIX).status_code == 200
    for path in (PREFIX, PREFIX + "/capacity", "/files/a", "/nothing"):
        assert status_for_another_user(own_server.url + path) == 403


@needs_root
def test_a_token_lets_another_user_in(tmp_path):
    with serving(tmp_path, token="a-long-enough-secret") as server:
        for token, status in (("a-long-enough-secret", 200), ("a-long-enough-secre", 401), ("", 401)):
            headers = {"Authorization": f"Bearer {token}"}
            assert status_for_another_user(server.url + PREFIX, headers) == status


def test_a_forwarded_request_does_not_count_as_the_owners(own_server):
    with socket.create_connection(("127.0.0.1", own_server.api.base_url.port)) as ours:
        reply = own_server.api.get(PREFIX, headers={"X-Forwarded-For": f"127.0.0.1:{ours.getsockname()[1]}"})
    assert reply.status_code == 403
    assert "ARCTIC_RL_TOKEN" in reply.json()["message"]


def test_a_data_folder_is_private_and_has_one_server(tmp_path):
    with lock_data_dir(tmp_path / "data"), pytest.raises(ConfigError, match="Another server"):
        lock_data_dir(tmp_path / "data")
    with lock_data_dir(tmp_path / "data"):
        assert (tmp_path / "data").stat().st_mode & 0o077 == 0
