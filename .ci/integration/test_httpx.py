"""The module's errors and URLs, compared with those of httpx and httpx2."""

import pickle
import socket

import httpx
import httpx2
import pytest
from helpers import (
    make_response,
    mock_server,  # noqa: F401
)
from support import AUTH, capture_http_error, make_message

import channels


def assert_caught_as(error, *names):
    for copy in error, pickle.loads(pickle.dumps(error)):
        assert str(copy) == str(error)
        assert copy.request.method == "GET"
        for name in names:
            for module in httpx, httpx2, channels:
                assert isinstance(copy, getattr(module, name, channels.TransportError))


@pytest.mark.parametrize("status", ["302 Found", "404 Not Found", "503 Service Unavailable"])
def test_status_errors_match_httpx(mock_server, status):  # noqa: F811
    server = mock_server(make_response(status, b'{"why": "no"}', "Location: /other\r\n"))
    url = server.url + "/q3 review/é"
    with pytest.raises(httpx.HTTPStatusError) as caught:
        httpx.get(url).raise_for_status()
    actual, expected = capture_http_error(url), caught.value
    assert_caught_as(actual, "HTTPStatusError", "HTTPError")
    assert str(actual) == str(expected).splitlines()[0]
    assert actual.request.url == expected.request.url
    fields = "status_code reason_phrase content text url is_client_error is_server_error"
    for field in fields.split():
        assert getattr(actual.response, field) == getattr(expected.response, field)
    assert actual.response.json() == expected.response.json()
    assert actual.response.headers["location"] == expected.response.headers["location"]


def test_transport_errors_match_httpx():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert_caught_as(capture_http_error(url), "ConnectError", "TransportError", "HTTPError")
        silent.listen()
        error = capture_http_error(url, timeout=0.1)
        assert_caught_as(error, "ReadTimeout", "TimeoutException", "TransportError")


@pytest.mark.parametrize("path", ["/q3 review/é", "/50%/%2F", '/[a]|^{b}`"\\?q=é {x}`&y=/?'])
def test_url_reaches_same_conversation_as_httpx(spec_url, path):
    httpx.post(spec_url + path, json=make_message("A", "x")).raise_for_status()
    with channels.HttpChannel(spec_url + path) as channel:
        assert channel.messages() == [make_message("A", "x")]


def test_server_accepts_httpx_client(built_in_url):
    url = built_in_url + "/channels/c"
    with httpx.Client(headers=AUTH) as client:
        assert client.post(url, json=make_message("A", "x" * 2**24)).status_code == 413
        assert client.post(url, json=make_message("A", "é")).status_code == 201
        assert client.get(url).json() == [make_message("A", "é")]
        assert client.delete(url).status_code == 204
        assert client.get(url).json() == []


@pytest.mark.parametrize(
    "response", [b"", b"SSH-2.0\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n[]"]
)
def test_truncated_response_matches_httpx(mock_server, response):  # noqa: F811
    url = mock_server(response, closes_connection=True).url
    with pytest.raises(httpx.RemoteProtocolError):
        httpx.get(url)
    assert_caught_as(capture_http_error(url), "RemoteProtocolError", "TransportError")


def test_stalled_handshake_is_a_connect_timeout():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"https://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(httpx.ConnectTimeout):
            httpx.get(url, timeout=0.2)
        error = capture_http_error(url, timeout=0.2)
    assert_caught_as(error, "ConnectTimeout", "TimeoutException")
    assert not isinstance(error, httpx.ReadTimeout)


def test_stalled_upload_is_a_write_timeout():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with channels.HttpChannel(url, timeout=0.3) as channel, pytest.raises(httpx.WriteTimeout):
            channel.post("A", "x" * 30_000_000)
