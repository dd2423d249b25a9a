"""Fixtures for the tests in this directory."""

import os
import shutil
import signal
import socket
import sqlite3
import tempfile
import time
import types
from contextlib import suppress

import pytest
from helpers import make_certificate, mock_server  # noqa: F401
from support import (  # noqa: F401
    TOKEN,
    channel,
    clean_environment,
    cli,
    db,
    run_server,
    server,
    spec_server,
    unreachable_url,
)

import channels


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A PEM file with a key and a self-signed certificate for 127.0.0.1 and chat.invalid."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    return make_certificate(tmp_path_factory.mktemp("tls") / "cert.pem")


@pytest.fixture
def tls_server(db, certificate):  # noqa: F811
    with run_server(channels.make_server(db, token=TOKEN, port=0, certfile=certificate)) as tls:
        tls.url = tls.url.replace("http:", "https:")
        yield tls


@pytest.fixture
def loopback_names(monkeypatch):
    """Resolve every name to 127.0.0.1, so that no bug in proxy selection can leave the machine."""
    lookup = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *args: lookup("127.0.0.1", *args))


@pytest.fixture
def sigint_handler():
    """A test run started in the background ignores SIGINT, and its children would too."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


class Spy:
    """Records the module's SQL statements, and runs a callback once before or after one."""

    def __init__(self):
        self.connections = []
        self.statements = []
        self.hooks = {}

    def run_before(self, substring, callback):
        self.hooks["before", substring] = callback

    def run_after(self, substring, callback):
        self.hooks["after", substring] = callback

    def run_hooks(self, phase, statement):
        for key in list(self.hooks):
            if key[0] == phase and key[1] in statement:
                self.hooks.pop(key, lambda: None)()

    def record_call(self, method, statement, *parameters):
        self.statements.append((statement, *parameters))
        self.run_hooks("before", statement)
        cursor = method(statement, *parameters)
        self.run_hooks("after", statement)
        return cursor

    def count_statements(self, substring):
        return sum(substring in statement for statement, *_ in self.statements)

    def get_read_limits(self):
        """Return the LIMIT parameter of each query that read a conversation."""
        return [call[1][-1] for call in self.statements if "LIMIT ?4" in call[0]]


@pytest.fixture
def spy(monkeypatch):
    spy = Spy()
    connect = sqlite3.connect

    def connect_with_spy(path, factory=sqlite3.Connection, **options):
        class Recording(factory):
            def execute(self, *arguments):
                return spy.record_call(super().execute, *arguments)

            @property
            def executemany(self):
                method = super().executemany
                return lambda *arguments: spy.record_call(method, *arguments)

        if not options.get("uri"):  # This is a test's own connection.
            return connect(path, **options)
        connection = connect(path, factory=Recording, **options)
        for unsafe_default in "synchronous = OFF", "secure_delete = OFF":  # As in some builds.
            with suppress(sqlite3.OperationalError):
                sqlite3.Cursor(connection).execute(f"PRAGMA {unsafe_default}").fetchall()
        spy.connections.append(connection)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_spy)
    return spy


@pytest.fixture
def fast_clock(monkeypatch):
    """Make the module's clock run a hundred times faster."""
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() * 100)


@pytest.fixture
def long_thread_timeout(monkeypatch):
    """Keep queued posts blocked until they are committed, so that the order of events is fixed."""
    monkeypatch.setattr(channels, "_THREAD_TIMEOUT", 5)


@pytest.fixture
def shared_directory():
    """A directory that another user can access, unlike pytest's `tmp_path`."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o777)
        yield directory


@pytest.fixture
def clock(monkeypatch):
    """Give the module a virtual clock. Each sleep advances it, and calls `clock.on_sleep`."""

    def sleep(seconds):
        clock.now += seconds
        clock.on_sleep()

    clock = types.SimpleNamespace(now=0, sleep=sleep, on_sleep=lambda: None, time=time.time)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(channels, "time", clock)
    return clock
