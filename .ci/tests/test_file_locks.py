"""Locks that are released by accident, and the stale connections that result."""

import errno
import os
import sqlite3
import tempfile
from contextlib import closing, suppress

import pytest
from helpers import (
    delete_wal_externally,
    from_either_thread,
    get_locks,
    linux_only,
    make_script,
    needs_descriptor_path,
    posix_only,
    post_and_crash,
    run_python,
    start_python,
)
from support import read_contents

from channels import SqliteChannel


@needs_descriptor_path
@pytest.mark.parametrize(
    "suffixes", [[""], ["-wal"], ["-shm"], ["-wal", "-shm"], ["", "-wal", "-shm"]]
)
def test_post_recreates_deleted_files(channel, db, suffixes):
    channel.post("A", "before")
    for suffix in suffixes:
        os.remove(db + suffix)
    channel.post("A", "after")
    received = run_python(
        "print(*[m['content'] for m in SqliteChannel(sys.argv[1]).messages()])", db
    )
    assert received == ("after" if "" in suffixes else "before after")


@posix_only
@from_either_thread
def test_post_raises_if_wal_is_deleted_during_commit(spy, db, caller):
    with SqliteChannel(db) as channel, pytest.raises(OSError, match="may be lost"):
        spy.run_before("INSERT", lambda: os.remove(db + "-wal"))
        caller(lambda: channel.post("A", "x"))


@posix_only
@pytest.mark.parametrize("then", ["pass", "c = SqliteChannel(sys.argv[1]); os._exit(0)"])
def test_post_raises_while_foreign_connection_is_stale(channel, db, then):
    with closing(sqlite3.connect(db)) as other:
        other.execute("SELECT * FROM messages").fetchall()
        delete_wal_externally(db)
        run_python(then, db)
        with pytest.raises(OSError, match="WAL"):
            channel.post("A", "unsafe")
    channel.post("A", "safe")
    assert read_contents(db) == ["safe"]


@posix_only
def test_post_waits_for_file_locks(channel, db, monkeypatch):
    import fcntl

    errors = [BlockingIOError()] * 4
    lockf = fcntl.lockf

    def lockf_after_failures(*arguments):
        if errors:
            assert read_contents(db) == []
            raise errors.pop()
        lockf(*arguments)

    monkeypatch.setattr(fcntl, "lockf", lockf_after_failures)
    channel.post("A", "x")
    assert read_contents(db) == ["x"]
    assert not errors


@linux_only
def test_call_renews_released_locks(channel, db):
    for file in db, db + "-shm":
        open(file, "rb").close()
        assert get_locks(file) == []
        channel.messages()
        assert get_locks(file) == ["READ"]


def test_exclusive_locking_on_conn_loses_nothing(channel, db):
    channel.conn.execute("PRAGMA busy_timeout = 0").fetchall()
    channel.conn.execute("PRAGMA locking_mode = EXCLUSIVE").fetchall()
    # The channel's own connection holds a shared lock on the file.
    with pytest.raises(sqlite3.OperationalError, match="locked"):
        channel.conn.execute("BEGIN IMMEDIATE")
    channel.conn.close()
    channel.post("A", "local")
    run_python("with SqliteChannel(sys.argv[1]) as c: c.post('B', 'external')", db)
    channel.post("A", "local")
    assert read_contents(db) == ["local", "external", "local"]


@linux_only
def test_closed_borrowed_descriptor_locks_no_other_file(tmp_path):
    fd, path = tempfile.mkstemp(dir=tmp_path)
    with SqliteChannel(path) as channel:
        os.close(fd)
        with open(tmp_path / "other", "w+") as other:
            assert other.fileno() == fd
            channel.post("A", "x")
            assert get_locks(other.name) == []
            assert get_locks(path) == ["READ"]
    assert read_contents(path) == ["x"]


def test_post_works_if_file_is_open_for_writing(db):
    with open(db, "a"), SqliteChannel(db) as channel:
        channel.post("A", "x")
    assert read_contents(db) == ["x"]


@posix_only
@pytest.mark.parametrize("suffixes", [[""], ["", "-wal", "-shm"]])
def test_copying_during_concurrent_opens_loses_nothing(channel, db, suffixes):
    reopen_code = """
        for index in range(20000):
            SqliteChannel(sys.argv[1]).close()
            if index == 0:
                print(flush=True)
    """
    acknowledged = []
    with start_python(*make_script(reopen_code), db) as child:
        child.stdout.readline()
        for index in range(1000):
            with suppress(OSError):
                for suffix in suffixes if index % 10 == 0 else []:
                    open(db + suffix, "rb").close()
                channel.post("A", index)
                acknowledged.append(str(index))
    channel.close()
    assert len(acknowledged) > 990
    assert set(acknowledged) <= set(read_contents(db))


@posix_only
@pytest.mark.parametrize(
    "first, last", [("pass", "del channel"), ("channel.conn; fork_and_wait()", "channel.close()")]
)
def test_stale_close_keeps_wal_of_crashed_writer(db, first, last):
    code = f"""
        import gc
        def fork_and_wait():
            if os.fork() == 0:
                os._exit(0)
            os.wait()
        channel = SqliteChannel(sys.argv[1])
        {first}
        for suffix in "", "-shm":
            open(sys.argv[1] + suffix).close()
        print(flush=True)
        input()
        {last}
        gc.collect()
    """
    with start_python(*make_script(code), db) as child:
        child.stdout.readline()
        run_python("SqliteChannel(sys.argv[1]).close()", db)
        post_and_crash(db)
        assert child.communicate(b"\n") == (b"", b"")
    assert read_contents(db) == ["crashed"]


@posix_only
@pytest.mark.parametrize("later", [[], ["later"]])
def test_stale_conn_is_closed_and_keeps_wal_of_crashed_writer(channel, db, later):
    stale = channel.conn
    delete_wal_externally(db)
    post_and_crash(db)
    for text in later:
        channel.post("A", text)
        assert channel.conn is not stale
    channel.close()
    assert read_contents(db) == ["crashed", *later]


@posix_only
@pytest.mark.parametrize("first_step", ["post", "open", "close"])
def test_wal_deleted_by_last_closer_loses_nothing(channel, db, first_step):
    with SqliteChannel(db) as sibling:
        channel.post("A", "before")
        delete_wal_externally(db)
        assert not os.path.exists(db + "-wal")
        post_and_crash(db)
        if first_step == "close":
            sibling.close()
        with SqliteChannel(db) if first_step == "open" else channel as poster:
            poster.post("A", "after")
            assert run_python("print(len(SqliteChannel(sys.argv[1]).messages()))", db) == "3"
    assert read_contents(db) == ["before", "crashed", "after"]


@posix_only
def test_post_raises_if_database_was_replaced(channel, db):
    channel.post("A", "saved")
    os.chmod(db, 0o600)
    channel.backup(db + ".copy")
    assert os.stat(db + ".copy").st_mode & 0o777 == 0o600
    channel.post("A", "later")
    os.replace(db + ".copy", db)
    with pytest.raises(OSError, match="replaced"):
        channel.post("A", "unsafe")
    os.remove(db + "-wal")
    os.remove(db + "-shm")
    channel.post("A", "restored")
    assert read_contents(db) == ["saved", "restored"]


@posix_only
@from_either_thread
def test_post_is_not_repeated_if_locking_fails_after_commit(spy, db, monkeypatch, caller):
    def fail_once(*arguments):
        monkeypatch.setattr("fcntl.lockf", lambda *arguments: None)
        raise OSError(errno.ENOLCK, "No locks available")

    with SqliteChannel(db) as channel, pytest.raises(OSError):
        spy.run_after("INSERT", lambda: monkeypatch.setattr("fcntl.lockf", fail_once))
        caller(lambda: channel.post("A", "x"))
    assert read_contents(db) == ["x"]
