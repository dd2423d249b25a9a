"""Statuses, errors and incomplete responses."""

import pickle
import sys
import time
import types

import pytest
from helpers import make_response, needs_lazy_imports, run_python
from support import MESSAGE, capture_http_error, make_message

import channels
from channels import HttpChannel


@pytest.mark.parametrize("call", ["post", "messages", "clear"])
@pytest.mark.parametrize("status", [301, 303, 304, 307, 404, 500])
def test_status_outside_2xx_raises(mock_server, call, status):
    server = mock_server(make_response(f"{status} No", b"", "Location: /elsewhere\r\n"))
    assert capture_http_error(server.url, call).response.status_code == status
    assert len(server.requests) == 1


def test_status_error_has_httpx_attributes(mock_server):
    server = mock_server(make_response("403 Forbidden", '{"why": "é"}'.encode(), "X-Why: no\r\n"))
    url = server.url + "/c"
    original = capture_http_error(url, "post")
    for error in original, pickle.loads(pickle.dumps(original)):
        response = error.response
        assert isinstance(error, channels.HTTPStatusError)
        assert str(error) == f"Client error '403 Forbidden' for url '{url}'"
        assert (error.request.method, error.request.url, response.url) == ("POST", url, url)
        assert (response.status_code, response.reason_phrase) == (403, "Forbidden")
        assert response.headers["x-why"] == response.headers["X-WHY"] == "no"
        assert response.text == response.content.decode()
        assert response.json() == {"why": "é"}
        assert response.is_client_error
        assert not response.is_server_error
        assert response.is_error
        assert not response.is_success
    assert channels.HTTPStatusError("text", request=1, response=2).response == 2


@pytest.mark.parametrize(
    "httpx_class", [type("Foreign", (Exception,), {}), Exception, object(), int]
)
def test_error_inherits_from_any_imported_httpx(unreachable_url, monkeypatch, httpx_class):
    monkeypatch.setitem(sys.modules, "httpx", types.SimpleNamespace(ConnectError=httpx_class))
    error = pickle.loads(pickle.dumps(capture_http_error(unreachable_url)))
    assert isinstance(error, channels.ConnectError)
    assert error.request.method == "GET"
    assert httpx_class is int or not isinstance(httpx_class, type) or isinstance(error, httpx_class)


@needs_lazy_imports
@pytest.mark.parametrize(
    "statement, name",
    [("import httpx", "httpx.ConnectError"), ("from httpx import ConnectError", "ConnectError")],
)
def test_first_error_inherits_from_lazily_imported_httpx(
    tmp_path, unreachable_url, statement, name
):
    code = f"""
        sys.path.insert(0, sys.argv[1])
        lazy {statement}
        try:
            HttpChannel(sys.argv[2]).messages()
        except {name}:
            print("caught")
    """
    (tmp_path / "httpx.py").write_text("class ConnectError(Exception): pass")
    assert run_python(code, tmp_path, unreachable_url) == "caught"


@needs_lazy_imports
def test_error_ignores_lazily_imported_httpx_that_is_missing(unreachable_url):
    code = """
        lazy import httpx
        try:
            HttpChannel(sys.argv[1]).messages()
        except ConnectError:
            print("caught")
    """
    assert run_python(code, unreachable_url) == "caught"


def test_client_setting_takes_effect_or_raises(mock_server):
    with HttpChannel(mock_server(lambda handler: time.sleep(0.3)).url) as channel:
        for owner, name in (channel, "url"), (channel.client, "auth"):
            with pytest.raises(AttributeError):
                setattr(owner, name, "other")
        channel.client.timeout = 0.05
        with pytest.raises(channels.TimeoutException):
            channel.clear()


def test_timeout_must_be_a_number():
    with pytest.raises(TypeError, match="timeout"):
        HttpChannel("http://127.0.0.1/c", timeout=types.SimpleNamespace(read=5))


@pytest.mark.parametrize(
    "body", [b"{}", b'""', b"<h1>Log in</h1>", b"", b"[{", b"[1]", b'[{"content": ""}]', b"\xff"]
)
def test_messages_raises_if_body_is_not_a_conversation(mock_server, body):
    error = capture_http_error(mock_server(make_response(body=body)).url)
    assert type(error).__name__ == "HTTPError"
    assert error.response.content == body


@pytest.mark.parametrize("call", ["post", "messages"])
@pytest.mark.parametrize(
    "response",
    [
        b"HTTP/1.1 200 OK\r\nContent-Le",
        b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n[]",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n[]\r\n",
        b"SSH-2.0\r\n",
    ],
)
def test_truncated_response_raises(mock_server, call, response):
    error = capture_http_error(mock_server(response, closes_connection=True).url, call)
    assert isinstance(error, channels.TransportError)
    assert not isinstance(error, channels.ConnectError)


def test_messages_skips_interim_responses_and_normalizes_rows(mock_server):
    interim_responses = (
        b"HTTP/1.1 102 Processing\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
    )
    server = mock_server(
        interim_responses + make_response(body=b'[{"agent_name": 1, "content": null, "id": 7}]')
    )
    with HttpChannel(server.url, timeout=None) as channel:
        assert channel.messages() == channel.messages() == [make_message("1", "None")]


def test_status_204_has_no_body_despite_headers(mock_server):
    server = mock_server(b"HTTP/1.1 204 No Content\r\nTransfer-Encoding: chunked\r\n\r\n")
    with HttpChannel(server.url, timeout=2) as channel:
        channel.post("A", "x")
        channel.clear()
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    "status, headers",
    [
        (226, ""),
        (206, ""),
        (200, 'Link: </c?page=2>; rel="next"\r\n'),
        (200, "Link: </style>; rel=preload\r\nLink: </c?page=2>; REL=next\r\n"),
        (200, 'Link: </c?page=1>; rel="first prev"\r\n'),
        (200, 'Link: </2>; rel="create-form next"\r\n'),
        (200, 'Link: </2>; rel="https://chat.invalid/rel/page next"\r\n'),
    ],
)
def test_messages_raises_for_partial_response(mock_server, status, headers):
    url = mock_server(make_response(f"{status} OK", b"[%s]" % MESSAGE, headers)).url
    error = capture_http_error(url)
    assert type(error).__name__ == "HTTPError"
    assert url in str(error)


def test_list_conversations_raises_for_partial_response(mock_server):
    server = mock_server(make_response("206 OK", b'{"conversations": ["a"]}'))
    with pytest.raises(channels.HTTPError, match="206"):
        HttpChannel.list_conversations(server.url)


def test_messages_ignores_unrelated_link(mock_server):
    server = mock_server(make_response(headers='Link: </next>; rel="preview"; title="next"\r\n'))
    with HttpChannel(server.url) as channel:
        assert channel.messages() == []


@pytest.mark.parametrize(
    "status, error_name", [("413 No", "HTTPStatusError"), ("201 OK", "TransportError")]
)
def test_response_during_upload_is_never_a_success(mock_server, status, error_name):
    def respond_to(handler):
        handler.wfile.write(make_response(status))
        handler.close_connection = True

    with (
        HttpChannel(mock_server(respond_to).url) as channel,
        pytest.raises(getattr(channels, error_name)),
    ):
        channel.post("A", "x" * 20_000_000)


def test_response_with_excessive_length_is_rejected_immediately(mock_server):
    server = mock_server(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000000\r\n\r\n")
    assert "over 1 GiB" in str(capture_http_error(server.url))


@pytest.mark.parametrize("status", [200, 500])
def test_endless_response_is_limited(mock_server, monkeypatch, status):
    def send_endlessly(handler):
        handler.wfile.write(b"HTTP/1.1 %d Flood\r\nContent-Length: x\r\n\r\n" % status)
        for _ in range(64):
            handler.wfile.write(b" " * 2**20)
        handler.rfile.read()  # Never finish.

    monkeypatch.setattr(channels, "_MAX_RESPONSE_SIZE", 2**23)
    url = mock_server(send_endlessly).url
    if status == 500:
        assert len(capture_http_error(url).response.content) == 2**20
    else:
        assert "over 1 GiB" in str(capture_http_error(url))
        with HttpChannel(url, timeout=5) as channel:
            channel.post("A", "x")


def test_etag_of_another_server_is_ignored(mock_server):
    server = mock_server(make_response(headers='ETag: "same"\r\n'))
    with HttpChannel(server.url) as channel:
        assert channel.messages() == channel.messages() == []
    assert [headers["If-None-Match"] for headers in server.headers] == [None, None]
