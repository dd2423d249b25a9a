"""Connection reuse, concurrency limits and timeouts."""

import gc
import http.client
import socket
import sysconfig
import threading
import time
import urllib.request

import pytest
from helpers import (
    ALARM_SCRIPT,
    INTERRUPT_SCRIPT,
    count_connections,
    make_response,
    posix_only,
    run_python,
    run_python_silently,
    wait_until,
)
from support import (
    AUTH,
    capture_http_error,
    get_contents,
    make_message,
    read_contents,
    run_in_threads,
)

import channels
from channels import HttpChannel


@pytest.mark.parametrize("closes", [False, True])
def test_finalizer_in_a_cycle_can_post(server, db, closes):
    class Owner:
        def __del__(self):
            self.channel.post("A", "goodbye")
            if closes:
                self.channel.close()

    channel = HttpChannel(server.url + "/channels/default", AUTH)
    owner = Owner()
    channel.post("A", "hello")
    owner.channel, owner.cycle = channel, owner
    del channel, owner
    gc.collect()
    assert read_contents(db) == ["hello", "goodbye"]


@posix_only
def test_keyboard_interrupt_does_not_block_later_requests(spec_server):
    code = """
        channel = HttpChannel(sys.argv[1])
        channel.clear()
        interrupt_repeatedly(300, channel.messages, max_delay=0.002)
        interrupt_repeatedly(300, lambda: HttpChannel(sys.argv[1]))
        other = threading.Thread(target=HttpChannel, args=[sys.argv[1]])
        other.start()
        other.join()
        for _ in range(8):
            channel.post("A", "x")
        locks = sys.modules["channels"]._get_recent_locks(sys.argv[1].split("//")[1])
        print(len(locks) >= 4, sum(lock.locked() for lock in locks))
    """
    spec_server.handle_error = lambda *arguments: None
    spec_server.socket.listen(128)
    assert run_python(code, spec_server.url, before=INTERRUPT_SCRIPT) == "True 0"
    assert len(spec_server.conversations["/"]) == 8


def test_requests_share_a_connection_and_use_current_headers(mock_server):
    server = mock_server(make_response())
    with HttpChannel(server.url, {"Authorization": " Bearer old\n"}) as channel:
        channel.post("A", "x")
        channel.client.headers["authorization"] = "Bearer new"
        channel.messages()
        del channel.client.headers["AUTHORIZATION"]
        channel.clear()
        channel.client.headers = {"Authorization": "Bearer own\n"}
        channel.clear()
        assert channel.url == server.url
        assert not channel.client.is_closed
    assert channel.client.is_closed
    assert count_connections(server) == 1
    sent = [headers.get_all("Authorization") for headers in server.headers]
    assert sent == [["Bearer old"], ["Bearer new"], None, ["Bearer own"]]


def test_connection_closed_while_idle_is_replaced(mock_server):
    server = mock_server(make_response(), closes_connection=True)
    with HttpChannel(server.url) as channel:
        for _ in range(3):
            channel.post("A", "x")
            while server.requests[-1].connection.fileno() != -1:
                time.sleep(0.005)
    assert len(server.requests) == count_connections(server) == 3


@pytest.mark.parametrize("close_phase", ["during the call", "after it"])
def test_close_leaves_no_connection(mock_server, close_phase):
    def respond_to(handler):
        if close_phase == "during the call":
            channel.close()
        handler.wfile.write(make_response())

    server = mock_server(respond_to)
    channel = HttpChannel(server.url)
    channel.post("A", "x")
    if close_phase == "after it":
        channel.close()
    wait_until(lambda: server.requests[0].connection.fileno() == -1)


def test_connection_expires_when_idle(mock_server, fast_clock):
    server = mock_server(make_response())
    with HttpChannel(server.url, timeout=None) as channel:
        channel.clear()
        time.sleep(0.02)
        channel.clear()
    assert count_connections(server) == 2


def test_request_is_never_resent(mock_server):
    server = mock_server(make_response())
    with HttpChannel(server.url) as channel:
        channel.post("A", "x")
        server.response, server.closes_connection = b"", True
        with pytest.raises(channels.TransportError) as caught:
            channel.post("A", "x")
    assert not isinstance(caught.value, channels.ConnectError)
    assert len(server.requests) == 2


@posix_only
def test_forked_child_uses_its_own_socket(mock_server):
    code = """
        channel = HttpChannel(sys.argv[1])
        channel.clear()
        if os.fork() == 0:
            channel.clear()
            os._exit(0)
        os.wait()
        channel.clear()
    """
    server = mock_server(make_response())
    run_python(code, server.url)
    before, child, after = (request.client_address for request in server.requests)
    assert before == after != child


@posix_only
def test_fork_during_first_import_does_not_deadlock(spec_server):
    code = """
        import faulthandler
        def make_a_channel():
            HttpChannel(sys.argv[1])
        threading.Thread(target=make_a_channel, daemon=True).start()
        time.sleep(0.003)
        if os.fork() == 0:
            faulthandler.dump_traceback_later(10, exit=True)
            HttpChannel(sys.argv[1]).post("A", "child")
            os._exit(0)
        assert os.wait()[1] == 0
    """
    run_python(code, spec_server.url)
    assert spec_server.conversations == {"/": [make_message("A", "child")]}


def test_connection_with_unread_body_is_not_reused(mock_server):
    server = mock_server(b"HTTP/1.1 200 OK\r\nContent-Length: 2000000\r\n\r\n" + b" " * 2**20)
    with HttpChannel(server.url, timeout=2) as channel:
        channel.clear()
        channel.clear()
    assert count_connections(server) == 2


def test_request_uses_urllib_and_http_client_with_one_write(mock_server, monkeypatch):
    calls = []

    def record_calls(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(name) or real(*a, **k))

    record_calls(urllib.request.OpenerDirector, "open")
    record_calls(http.client.HTTPConnection, "putrequest")
    record_calls(http.client.HTTPConnection, "getresponse")
    record_calls(socket.socket, "send")
    with HttpChannel(mock_server(make_response()).url) as channel:
        channel.post("A", "x")
    assert calls == ["open", "putrequest", "getresponse", "send"]


@pytest.mark.parametrize("threads, shared", [(64, True), (32, False)])
def test_concurrent_clients_can_post_to_spec_server(spec_server, threads, shared):
    def post_messages(agent_name):
        with HttpChannel(spec_server.url) as own:
            for index in range(10):
                (common if shared else own).post("A", agent_name * 10 + index)

    with HttpChannel(spec_server.url) as common:
        run_in_threads(threads, post_messages)
        assert sorted(map(int, get_contents(common.messages()))) == list(range(threads * 10))


def test_slow_requests_do_not_block_each_other(mock_server):
    def respond_to(handler):
        time.sleep(1)
        handler.wfile.write(make_response())

    server = mock_server(respond_to)
    server.socket.listen(64)
    with HttpChannel(server.url, timeout=1.25) as channel:
        assert run_in_threads(8, lambda _: channel.messages()) == [[]] * 8


def test_new_connections_are_limited_to_four(mock_server):
    def respond_to(handler):
        time.sleep(0.05)
        arrived.append(len(server.requests))
        handler.wfile.write(make_response())

    arrived = []
    server = mock_server(respond_to)
    # Create the queue first, because threads that create it concurrently may each get one.
    with HttpChannel(server.url) as first:
        first.clear()
    del arrived[:], server.requests[:]
    with HttpChannel(server.url) as channel:
        run_in_threads(8, lambda _: channel.clear())
    assert arrived[0] <= 4
    assert len(arrived) == 8


@pytest.mark.parametrize("start", [b"", b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\n\r\n["])
def test_timeout_limits_a_slow_response(mock_server, start):
    def send_slowly(handler):
        handler.wfile.write(start)
        for _ in range(200):
            time.sleep(0.02)
            handler.wfile.write(b" ")
        handler.close_connection = True

    error = capture_http_error(mock_server(send_slowly).url, timeout=0.1)
    assert isinstance(error, channels.TimeoutException)


def test_timeout_limits_a_stalled_upload_silently():
    code = """
        import gc, socket
        silent = socket.create_server(("127.0.0.1", 0))
        channel = HttpChannel(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.2)
        try:
            channel.post("A", "x" * 30_000_000)
        except TimeoutException:
            print("timed out")
        gc.collect()
    """
    assert run_python_silently(code) == "timed out"


def test_timeout_limits_a_stalled_name_lookup(monkeypatch):
    test_ended = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: test_ended.wait(5) and [])
    error = capture_http_error("http://chat.invalid", timeout=0.1)
    assert isinstance(error, channels.TimeoutException)
    test_ended.set()


@pytest.mark.parametrize("no_threads", [False, True])
def test_post_works_in_exit_hook(spec_server, no_threads):
    code = f"""
        import atexit
        import _thread
        def raise_runtime_error(*arguments):  # As Python does during finalization.
            raise RuntimeError("can't create new thread at interpreter shutdown")
        if {no_threads}:
            _thread.start_new_thread = raise_runtime_error
        atexit.register(HttpChannel(sys.argv[1]).post, "A", "goodbye")
    """
    run_python(code, spec_server.url.replace("127.0.0.1", "localhost"))
    assert spec_server.conversations == {"/": [make_message("A", "goodbye")]}


def test_post_works_in_finalizer_at_exit(spec_server):
    code = """
        class Owner:
            def __del__(self):
                self.channel.post("A", "goodbye")
        owner = Owner()
        owner.channel, owner.cycle = HttpChannel(sys.argv[1], timeout=2), owner
        owner.channel.messages()
        import gc; gc.collect()
        del owner
    """
    run_python(code, spec_server.url)
    assert spec_server.conversations == {"/": [make_message("A", "goodbye")]}


@posix_only
@pytest.mark.parametrize("call", ["post('A', 'x')", "wait('A', after=0)"])
@pytest.mark.parametrize("backend", ["server", "spec_server"])
def test_signal_handler_timeout_reaches_the_caller(request, backend, call):
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        pytest.skip("an abandoned socket is finalized at any later time, and may receive the alarm")
    code = f"""
        channel = HttpChannel(sys.argv[1] + "/channels/c", {AUTH})
        channel.post("A", "x")
        print(count_lost_alarms(300, lambda: channel.{call}, max_delay=0.002))
    """
    server = request.getfixturevalue(backend)
    server.handle_error = lambda *arguments: None
    assert run_python(code, server.url, before=ALARM_SCRIPT) == "0"


def test_new_connections_reuse_a_recent_address(spec_server, monkeypatch, clock):
    def record_lookup(host, *arguments):
        hosts.append(host)
        return getaddrinfo("127.0.0.1", *arguments)

    hosts = []
    getaddrinfo = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", record_lookup)
    with HttpChannel(f"http://chat.invalid:{spec_server.server_port}") as channel:
        for clock.now in 0, 1, 2, 3:
            channel.post("A", "x")
    assert hosts.count("chat.invalid") == 2
    assert len(spec_server.conversations["/"]) == 4


def test_cookie_is_returned_by_its_channel_only(mock_server):
    server = mock_server(make_response(headers="Set-Cookie: backend=1; Path=/\r\n"))
    with HttpChannel(server.url + "/c") as channel, HttpChannel(server.url + "/c") as other:
        channel.post("A", "x")
        server.response = make_response(headers="Set-Cookie: backend=2; Path=/\r\n")
        channel.messages()
        server.response = make_response(headers="Set-Cookie: backend=; Path=/; Max-Age=0\r\n")
        other.clear()
        channel.clear()
        channel.clear()
    cookies = [headers["Cookie"] for headers in server.headers]
    assert cookies == [None, "backend=1", None, "backend=2", None]


def test_cookie_module_is_not_imported_without_a_cookie(spec_server):
    code = "HttpChannel(sys.argv[1]).clear(); print('http.cookiejar' in sys.modules)"
    assert run_python(code, spec_server.url) == "False"


def test_expired_timeout_sends_no_request(mock_server):
    server = mock_server(make_response())
    error = capture_http_error(server.url, "post", timeout=0)
    assert isinstance(error, channels.TimeoutException)
    assert server.requests == []


def test_link_local_address_is_not_reused(spec_server, monkeypatch, loopback_names):
    monkeypatch.setattr(socket.socket, "getpeername", lambda sock: ("fe80::1", 1, 0, 2))
    with HttpChannel(spec_server.url) as channel:
        for _ in range(2):
            channel.post("A", "x")
    assert len(spec_server.conversations["/"]) == 2
