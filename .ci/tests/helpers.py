"""Subprocesses, mock servers and other helpers for the tests in this directory."""

import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import TOKEN, run_in_threads, run_server

import channels


def can_find_moved_file():
    """Return whether the module has a descriptor on each database, and can get its path."""
    with closing(sqlite3.connect(":memory:")) as connection:
        (source_id,) = connection.execute("SELECT sqlite_source_id()").fetchone()
    has_path = sys.platform == "darwin" or os.path.exists("/proc/self/fd")
    return has_path and not source_id.endswith("aapl")


SOURCE = Path(channels.__file__).resolve()
posix_only = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and POSIX signals")
linux_only = pytest.mark.skipif(not os.path.exists("/proc/locks"), reason="reads /proc")
needs_descriptor_path = pytest.mark.skipif(
    not can_find_moved_file(), reason="recovery needs the new path of an open database"
)
needs_lazy_imports = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")
root_only = pytest.mark.skipif(sys.platform != "linux" or os.getuid(), reason="needs root on Linux")


def make_response(status="200 OK", body=b"[]", headers=""):
    return f"HTTP/1.1 {status}\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


@pytest.fixture
def mock_server():
    """A function that starts a server, which logs requests and sends or calls `response`."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def log_message(self, *args):
            pass

        def handle_request(self):
            self.server.requests.append(self)
            self.server.headers.append(self.headers)
            with suppress(OSError):
                if callable(self.server.response):
                    return self.server.response(self)
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                self.close_connection = self.server.closes_connection
                self.wfile.write(self.server.response)

        do_GET = do_POST = do_DELETE = do_CONNECT = handle_request

    def start_mock_server(response, closes_connection=False):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.response = response
        server.closes_connection = closes_connection
        server.requests = []
        server.headers = []
        server.handle_error = lambda *args: None
        return stack.enter_context(run_server(server))

    with ExitStack() as stack:
        yield start_mock_server


@contextmanager
def start_python(*arguments, **options):
    """Run Python with these arguments, and kill it afterwards."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, *map(str, arguments)], **{**pipes, **options}) as child:
        try:
            yield child
        finally:
            child.kill()


def make_script(code, before=""):
    """Return the arguments that run `code` on a bare Python with the module's names imported."""
    root = str(SOURCE.parent)
    prelude = f"import os, sys, threading, time\n{before}\nsys.path.insert(0, {root!r})\n"
    return "-I", "-S", "-c", f"{prelude}from channels import *\n{textwrap.dedent(code)}"


def run_python(code, *arguments, before=""):
    with start_python(*make_script(code, before), *arguments) as child:
        output, errors = child.communicate(timeout=60)
    assert child.returncode == 0, errors.decode()
    return output.decode().strip()


def run_python_silently(code, *arguments):
    """Like `run_python`, but also fail on an error that was only printed, as a finalizer's is."""
    with start_python(*make_script(code), *arguments) as child:
        output, errors = child.communicate(timeout=60)
    assert (child.returncode, errors.decode()) == (0, "")
    return output.decode().strip()


INTERRUPT_SCRIPT = """
import random, signal
def interrupt_repeatedly(count, function, max_delay=0.0003):
    "Call `function` repeatedly, and raise KeyboardInterrupt in it `count` times."
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    rng = random.Random(1)
    for _ in range(count):
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, max_delay))
            for _ in range(1000):  # Python drops an interrupt that is raised in a finalizer.
                function()
        except KeyboardInterrupt:
            pass
"""


ALARM_SCRIPT = """
import random, signal
def count_lost_alarms(count, function, max_delay):
    "Raise TimeoutError from a signal handler in `function`, and count the times it is lost."
    raised = []
    lost = 0
    rng = random.Random(1)
    def raise_timeout(*arguments):
        raised.append(TimeoutError("timed out"))
        raise raised[0]
    signal.signal(signal.SIGALRM, raise_timeout)
    def record_unraisable(report):  # Python drops an exception that is raised in a finalizer.
        if report.exc_value in raised:
            raised.insert(0, None)
    sys.unraisablehook = record_unraisable
    for _ in range(count):
        function()  # What the last alarm abandoned is finalized now, and not under the next.
        raised.clear()
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, max_delay))
            while not raised:
                function()
            lost += raised[0] is not None
        except Exception as error:
            lost += error is not raised[0]
    return lost
"""


IMITATE_APPLE_SQLITE = """
import sqlite3
def connect(*arguments, real=sqlite3.connect, **options):
    connection = real(*arguments, **options)
    connection.create_function("sqlite_source_id", 0, lambda: "2023-10-10 1b37c1aapl")
    return connection
sqlite3.connect = connect
"""


def hide_modules(*modules):
    return f"sys.modules.update(dict.fromkeys({modules!r}))"


def post_and_crash(db):
    run_python("c = SqliteChannel(sys.argv[1]); c.post('B', 'crashed'); os._exit(0)", db)


def delete_wal_externally(db):
    for file in db, db + "-shm":  # This releases the process's locks.
        shutil.copy(file, file + ".copy")
    run_python("SqliteChannel(sys.argv[1]).close()", db)


def make_certificate(path):
    key = path.with_suffix(".key")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext"
    options = ["subjectAltName=IP:127.0.0.1,DNS:chat.invalid", "-keyout", key, "-out", path]
    subprocess.run(command.split() + options, check=True, capture_output=True)
    path.write_text(path.read_text() + key.read_text())
    return str(path)


def count_connections(server):
    return len({request.client_address for request in server.requests})


def connect_to(server):
    return socket.create_connection(("127.0.0.1", server.server_port), timeout=5)


def make_request_head(line="POST /channels/default", headers="", token=TOKEN):
    return f"{line} HTTP/1.1\r\nAuthorization: Bearer {token}\r\n{headers}\r\n".encode()


def make_request(body, **options):
    return make_request_head(headers=f"Content-Length: {len(body)}\r\n", **options) + body


def start_posts(pool, channel, texts):
    """Post each text from a thread of its own, and give them all time to queue up."""
    posting = [pool.submit(channel.post, "A", text) for text in texts]
    time.sleep(0.2)
    return posting


def run_in_thread(function):
    return run_in_threads(1, lambda _: function())[0]


from_either_thread = pytest.mark.parametrize(
    "caller", [lambda function: function(), run_in_thread], ids=["main", "worker"]
)


def wait_until(condition):
    for _ in range(1000):
        if condition():
            return
        time.sleep(0.005)
    pytest.fail("the condition did not become true")


def get_locks(path):
    """Return the kinds of lock, READ or WRITE, that this process holds on a file."""
    pattern = rf"(READ|WRITE) {os.getpid()} \w+:\w+:{os.stat(path).st_ino} "
    return re.findall(pattern, Path("/proc/locks").read_text())


AS_ANOTHER_USER = """
import sqlite3
SqliteChannel(":memory:").close()  # Finish importing while Python's files are readable.
if os.getuid() == 0:
    os.seteuid(65534)
"""


def make_other_user_script(code):
    return AS_ANOTHER_USER + textwrap.dedent(code)


def forbid_writing(patch):
    """Make the module treat this process as a read-only user, even if it runs as root."""
    access = os.access
    patch.setattr(os, "access", lambda path, mode, **_: mode != os.W_OK and access(path, mode))


def freeze_stat(patch, path, mtime):
    """Make `path` keep `mtime` through changes, as within one step of a file system's clock."""
    stat = os.stat
    os.utime(path, (mtime, mtime))
    result = stat(path)
    patch.setattr(
        os, "stat", lambda file, **options: result if file == path else stat(file, **options)
    )
