"""Secrets, TLS and proxies."""

import base64
import pickle
import shutil
import socket
import ssl
import subprocess
from pathlib import Path

import pytest
from helpers import make_certificate, make_response
from support import AUTH, TOKEN, capture_http_error, make_message

import channels
from channels import HttpChannel


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
def test_ssl_cert_variables_work_under_libressl(
    tls_server, certificate, tmp_path, monkeypatch, variable
):
    monkeypatch.setattr(ssl.SSLContext, "set_default_verify_paths", lambda context: None)
    name = subprocess.check_output(["openssl", "x509", "-hash", "-noout", "-in", certificate])
    trusted = shutil.copy(certificate, tmp_path / f"{name.decode().strip()}.0")
    monkeypatch.setenv(variable, str(trusted if variable == "SSL_CERT_FILE" else tmp_path))
    with HttpChannel(tls_server.url + "/channels/c", AUTH) as channel:
        assert channel.messages() == []


def test_url_credentials_become_basic_auth(mock_server):
    server = mock_server(make_response())
    with HttpChannel(server.url.replace("//", "//me:p%40ss@")) as channel:
        channel.clear()
    assert server.headers[0]["Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert "http://" + server.headers[0]["Host"] == server.url


def test_errors_and_reprs_omit_secrets(mock_server, unreachable_url):
    shown = []
    for base in (
        mock_server(make_response("401 No", TOKEN.encode())).url,
        mock_server(make_response(body=b"")).url,
        unreachable_url,
    ):
        url = base.replace("//", f"//me:{TOKEN}@") + f"/c?token={TOKEN}"
        error = capture_http_error(url, headers={"X-Key": TOKEN})
        with HttpChannel(url, {"X-Key": TOKEN}) as channel:
            shown += [error, error.request, error.response, channel, channel.client.headers]
    for url, headers in [
        (f"http://me:{TOKEN}/x@h", {}),
        (f"ftp://me:{TOKEN}@h", {}),
        ("http://h", {"X-Key": f"{TOKEN}\r\nX-Forged: 1"}),
        ("http://h", {f"Authorization: {TOKEN}": ""}),
    ]:
        with pytest.raises(ValueError) as caught:
            HttpChannel(url, headers)
        shown.append(caught.value)
    assert TOKEN not in "".join(f"{value} {value!r}" for value in shown)


def test_https_verifies_certificate(tls_server, certificate, monkeypatch):
    url = tls_server.url + "/channels/c"
    error = capture_http_error(url, headers=AUTH)
    assert isinstance(error, channels.ConnectError)
    assert "CERTIFICATE_VERIFY_FAILED" in str(error)
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    error = capture_http_error(url.replace("127.0.0.1", "localhost"), headers=AUTH)
    assert "mismatch" in str(error)
    with HttpChannel(url, AUTH) as channel:
        channel.post("A", "private")
        clients = set(tls_server.clients)
        assert channel.messages() == [make_message("A", "private")]
        assert tls_server.clients >= clients


def test_cafile_applies_to_one_channel(tls_server, certificate, monkeypatch):
    url = tls_server.url + "/channels"
    with monkeypatch.context() as patch:
        patch.chdir(Path(certificate).parent)
        channel = HttpChannel(url + "/c", AUTH, cafile=Path("cert.pem"))
    with channel, pickle.loads(pickle.dumps(channel)) as second_channel:
        channel.post("A", "private")
        assert second_channel.messages() == [make_message("A", "private")]
        assert "CERTIFICATE_VERIFY_FAILED" in str(capture_http_error(url + "/c", headers=AUTH))
    assert HttpChannel.list_conversations(url, AUTH, cafile=certificate) == ["c"]


def test_cafile_replaces_environment_certificates(tls_server, certificate, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    other = make_certificate(tmp_path / "other.pem")
    with pytest.raises(channels.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        HttpChannel.list_conversations(tls_server.url + "/channels", AUTH, cafile=other)


def test_cafile_may_be_temporary(tls_server, certificate, tmp_path):
    trusted = shutil.copy(certificate, tmp_path)
    with HttpChannel(tls_server.url + "/channels/c", AUTH, cafile=trusted) as channel:
        Path(trusted).unlink()
        assert channel.messages() == []


@pytest.mark.parametrize("name", ["missing.pem", "empty.pem"])
def test_cafile_error_is_raised_immediately(tmp_path, name):
    (tmp_path / "empty.pem").touch()
    with pytest.raises(OSError, match=name):
        HttpChannel("https://127.0.0.1/c", cafile=tmp_path / name)


def test_certificate_file_is_reloaded_when_renewed(tls_server, certificate, tmp_path, monkeypatch):
    url = tls_server.url + "/channels/c"
    trusted = tmp_path / "trusted.pem"
    monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
    assert "trusted.pem" in str(capture_http_error(url, headers=AUTH))
    make_certificate(trusted)
    assert "CERTIFICATE_VERIFY_FAILED" in str(capture_http_error(url, headers=AUTH))
    shutil.copy(certificate, trusted)
    with HttpChannel(url, AUTH) as channel:
        assert channel.messages() == []


@pytest.mark.parametrize(
    "host, exempt",
    [
        ("[fd00::1]", "fd00::1"),
        ("[fd00::1]", "[fd00::1]"),
        ("chat.invalid", "localhost, *"),
        ("chat.invalid", "chat.invalid:{port}"),
        ("chat.invalid", "http://chat.invalid"),
    ],
)
def test_no_proxy_bypasses_the_proxy(mock_server, monkeypatch, loopback_names, host, exempt):
    proxy, origin = mock_server(make_response()), mock_server(make_response())
    monkeypatch.setenv("all_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", exempt.format(port=origin.server_port))
    with HttpChannel(f"http://{host}:{origin.server_port}/c", AUTH) as channel:
        channel.clear()
    assert (len(proxy.requests), len(origin.requests)) == (0, 1)


def test_proxy_rejects_socks(monkeypatch):
    monkeypatch.setenv("all_proxy", "socks5://127.0.0.1:1080")
    with pytest.raises(ValueError, match="proxy"):
        HttpChannel("https://chat.invalid/c")


@pytest.mark.parametrize("port", ["x", "99999", "-1"])
def test_proxy_rejects_invalid_port(monkeypatch, port):
    monkeypatch.setenv("https_proxy", f"http://me:{TOKEN}@127.0.0.1:{port}")
    with pytest.raises(ValueError, match="proxy") as caught:
        HttpChannel("https://chat.invalid/c")
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize(
    "proxy", ["proxy.invalid", "proxy.invalid:", "http://me:pw@proxy.invalid/path"]
)
def test_proxy_defaults_to_port_80(monkeypatch, proxy):
    lookups = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: lookups.append(args[:2]) or [])
    monkeypatch.setenv("https_proxy", proxy)
    assert isinstance(capture_http_error("https://chat.invalid/c"), channels.ConnectError)
    assert lookups == [("proxy.invalid", 80)]


def test_proxy_forwards_http_except_to_loopback(mock_server, monkeypatch, loopback_names):
    proxy, origin = mock_server(make_response()), mock_server(make_response())
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:pw@"))
    monkeypatch.setenv("no_proxy", "direct.invalid")
    for host in "chat.invalid", "direct.invalid", "localhost", "127.0.0.1", "127.1", "[::1]":
        with HttpChannel(f"http://{host}:{origin.server_port}/c") as channel:
            channel.clear()
    assert [r.path for r in proxy.requests] == [f"http://chat.invalid:{origin.server_port}/c"]
    assert proxy.headers[0]["Proxy-Authorization"] == "Basic bWU6cHc="
    assert [headers["Proxy-Authorization"] for headers in origin.headers] == [None] * 5


def test_proxy_tunnels_https(mock_server, certificate, monkeypatch, loopback_names):
    inner = []

    def open_tunnel(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(certificate)
        with tls.wrap_socket(handler.connection.dup(), server_side=True) as origin:
            inner.append(origin.recv(9999).decode())
            origin.sendall(make_response())
        handler.close_connection = True

    proxy = mock_server(open_tunnel)
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    monkeypatch.setenv("https_proxy", proxy.url.replace("//", "//me:pw@"))
    with HttpChannel("https://chat.invalid/c", AUTH) as channel:
        assert channel.messages() == []
    assert proxy.requests[0].path == "chat.invalid:443"
    assert proxy.headers[0]["Proxy-Authorization"]
    assert not proxy.headers[0]["Authorization"]
    assert inner[0].startswith("GET /c ")
    assert TOKEN in inner[0]
    assert "Proxy" not in inner[0]
    monkeypatch.setenv("https_proxy", proxy.url.replace("http:", "https:"))
    with pytest.raises(ValueError, match="proxy"):
        HttpChannel("https://chat.invalid/c")
