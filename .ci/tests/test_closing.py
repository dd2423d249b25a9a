"""The connection is closed after its last use, and no earlier."""

import gc
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from helpers import IMITATE_APPLE_SQLITE, posix_only, run_python, run_python_silently
from support import TOKEN, get_contents, read_contents

from channels import SqliteChannel


def test_channels_share_one_connection_until_last_close(spy, db):
    first, *others = [SqliteChannel(db, index) for index in range(5)]
    for channel in others:
        channel.post("A", "x")
        channel.close()
    assert len(spy.connections) == 1
    assert first.list_conversations(db) == list("1234")
    conn = first.conn
    first.close()
    assert os.listdir(Path(db).parent) == ["chat.db"]
    with pytest.raises(sqlite3.ProgrammingError):
        conn.execute("SELECT 1")


def test_post_does_not_reopen_after_concurrent_close(channel, db):
    class Closer:
        def __str__(self):
            channel.close()
            return "late"

    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        channel.post("A", Closer())
    assert os.listdir(Path(db).parent) == ["chat.db"]


def test_conn_outlives_its_unclosed_channel(db):
    with closing(SqliteChannel(db).conn) as connection:
        assert connection.execute("SELECT COUNT(*) FROM messages").fetchall() == [(0,)]


def test_finalizer_can_post_on_channel_in_same_cycle(db):
    class Owner:
        def __del__(self):
            with self.channel:
                self.channel.post("A", "goodbye")

    owner = Owner()
    owner.channel, owner.cycle = SqliteChannel(db), owner
    del owner
    gc.collect()
    assert read_contents(db) == ["goodbye"]


def test_finalizers_in_cycles_close_their_channels(db):
    code = """
        import gc
        class Owner:
            def __init__(self):
                self.channel, self.cycle = SqliteChannel(sys.argv[1]), self
                self.channel.messages()
            def __del__(self):
                self.channel.close()
        for _ in range(3000):
            Owner()
        gc.collect()
        print(*os.listdir(os.path.dirname(sys.argv[1])))
    """
    assert run_python_silently(code, db) == "chat.db"


@pytest.mark.parametrize("phase", ["before", "after"])
@pytest.mark.parametrize("statement", ["INSERT", "MAX(id)"])
def test_reentrant_close_waits_for_running_call(spy, db, phase, statement):
    channel = SqliteChannel(db)
    spy.hooks[phase, statement] = channel.close
    channel.post("A", "kept")
    if statement != "INSERT":
        assert get_contents(channel.messages()) == ["kept"]
    assert os.listdir(Path(db).parent) == ["chat.db"]
    assert read_contents(db) == ["kept"]


def test_finalizer_can_read_memory_channel():
    class Owner:
        def __del__(self):
            self.channel.post("A", "goodbye")
            read.extend(self.channel.messages())

    read = []
    channel = SqliteChannel(":memory:")
    owner = Owner()
    channel.post("A", "hello")
    owner.channel, owner.cycle = channel, owner
    del channel, owner
    gc.collect()
    assert get_contents(read) == ["hello", "goodbye"]


def test_exit_closes_open_channels_silently(db, server):
    code = """
        import atexit
        atexit.register(lambda: file.post("A", memory.messages()[0]["content"]))
        sys.excepthook = lambda *error: print(error)
        file, memory = SqliteChannel(sys.argv[1]), SqliteChannel(":memory:")
        remote = HttpChannel(sys.argv[2], {"Authorization": "Bearer " + sys.argv[3]})
        class Owner:
            def __init__(self, channel):
                self.channel = channel
            def __del__(self):
                self.channel.close()
        owners = [Owner(SqliteChannel(path)) for path in (sys.argv[1], ":memory:")]
        for channel in file, memory, remote:
            channel.post("A", "hello")
    """
    assert run_python_silently(code, db + "2", server.url + "/channels/c", TOKEN) == ""
    assert not os.path.exists(db + "2-wal")
    assert read_contents(db + "2") == ["hello", "hello"]


@posix_only
def test_apple_sqlite_gets_no_extra_locks(db):
    code = """
        import fcntl
        fcntl.lockf = lambda *arguments: print("locked")
        with SqliteChannel(sys.argv[1]) as channel:
            channel.post("A", "x")
        access = os.access
        os.access = lambda path, mode, **_: mode != os.W_OK and access(path, mode)
        print(len(SqliteChannel(sys.argv[1]).messages()))
    """
    assert run_python(code, db, before=IMITATE_APPLE_SQLITE) == "1"


def test_close_releases_files_that_other_threads_used_without_abiflags(db):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(1) as pool:
            with SqliteChannel(sys.argv[1]) as channel:
                pool.submit(channel.post, "A", "x").result()
            print(*os.listdir(os.path.dirname(sys.argv[1])))
    """
    remove_abiflags = "vars(sys).pop('abiflags', None)"  # Windows has no such attribute.
    assert run_python(code, db, before=remove_abiflags) == "chat.db"


def test_exit_hook_closes_its_file(db):
    code = """
        import atexit
        @atexit.register  # Hooks run in reverse, so this one comes after the module's own.
        def post_goodbye():
            with SqliteChannel(sys.argv[1]) as channel:
                channel.post("A", "goodbye")
            print(*os.listdir(os.path.dirname(sys.argv[1])))
        SqliteChannel(sys.argv[1]).close()
    """
    assert run_python_silently(code, db) == "chat.db"
