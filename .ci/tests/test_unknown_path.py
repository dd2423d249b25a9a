"""A database is moved on a system that cannot report the new path of an open file."""

import gc
import os
import shutil
import textwrap
from pathlib import Path

import pytest
from helpers import (
    IMITATE_APPLE_SQLITE,
    linux_only,
    post_and_crash,
    run_python,
    run_python_silently,
)
from support import execute_sql, get_contents, make_message, read_contents

from channels import SqliteChannel

pytestmark = linux_only

EARLY = ["x" * 500] * 30
HIDE_PROC = """
def readlink(path, real=os.readlink):
    if path.startswith("/proc/"):
        raise FileNotFoundError(path)
    return real(path)
"""


@pytest.fixture(autouse=True)
def hidden_proc(monkeypatch):
    namespace = {"os": os}
    exec(HIDE_PROC, namespace)
    monkeypatch.setattr(os, "readlink", namespace["readlink"])


def post_and_move(db):
    """Return a channel whose posts are only in the WAL of a database that has been moved."""
    SqliteChannel(db).close()
    channel = SqliteChannel(db)
    channel.post_many(make_message("A", content) for content in EARLY)
    os.rename(db, db + ".old")
    return channel


@pytest.mark.parametrize("ending", ["close", "finalizer", "conn"])
def test_close_keeps_posts_of_another_process(db, ending):
    code = """
        with SqliteChannel(sys.argv[1]) as channel:
            for content in "abc":
                channel.post("B", content)
            channel.conn.execute("PRAGMA wal_checkpoint").fetchall()
    """
    with SqliteChannel(db) as first:
        first.post("A", "first")
    channel = SqliteChannel(db)
    if ending == "conn":
        channel.conn.execute("SELECT * FROM messages").fetchall()
    channel.post_many(make_message("A", content) for content in EARLY)
    os.rename(db, db + ".old")
    run_python(code, db + ".old")
    if ending != "finalizer":
        channel.close()
    del channel
    gc.collect()
    assert execute_sql(db + ".old", "PRAGMA integrity_check") == [("ok",)]
    assert read_contents(db + ".old") == ["first", *"abc"]
    assert os.path.getsize(db + "-wal") > 0


def test_calls_raise_until_database_is_moved_back(db):
    with post_and_move(db) as channel:
        for call in channel.messages, lambda: channel.post("A", "no"), lambda: SqliteChannel(db):
            with pytest.raises(OSError, match="chat.db-wal.* back only if .* delete"):
                call()
        assert not os.path.exists(db)
        os.rename(db + ".old", db)
        channel.post("A", "last")
    assert read_contents(db) == [*EARLY, "last"]


def test_calls_raise_until_wal_is_deleted(db):
    with post_and_move(db) as channel:
        with pytest.raises(OSError, match="chat.db-wal"):
            channel.post("A", "no")
        os.remove(db + "-wal")
        channel.post("A", "new")
        channel.post("A", "newer")
    assert read_contents(db) == ["new", "newer"]


def test_new_channel_raises_after_the_last_one_has_closed(db):
    post_and_move(db).close()
    gc.collect()
    os.chmod(db + "-wal", 0o600)
    with pytest.raises(OSError, match="chat.db-wal"):
        SqliteChannel(db)
    os.rename(db + ".old", db)
    with SqliteChannel(db) as channel:
        assert get_contents(channel.messages()) == EARLY


def test_replacement_does_not_adopt_the_wal(db):
    with SqliteChannel(":memory:") as source:
        source.post("A", "restored")
        source.backup(db + ".new")
    with post_and_move(db):
        os.rename(db + ".new", db)
    assert read_contents(db) == ["restored"]
    os.rename(db + "-wal.unsaved", db + ".old-wal")
    assert read_contents(db + ".old") == EARLY


def test_replacement_keeps_posts_that_another_process_added_to_the_wal(db):
    with SqliteChannel(db) as channel:
        channel.post("A", "first")
    shutil.copy(db, db + ".new")
    with SqliteChannel(db):
        os.rename(db, db + ".old")
        os.rename(db + ".new", db)
        post_and_crash(db)
    assert read_contents(db) == ["first", "crashed"]


def test_database_that_is_moved_with_its_wal_keeps_its_posts(db):
    with post_and_move(db) as channel:
        os.rename(db + "-wal", db + ".old-wal")
        channel.post("A", "new")
    assert read_contents(db + ".old") == EARLY
    assert read_contents(db) == ["new"]


def test_deleted_database_is_recreated(channel, db):
    channel.post("A", "deleted")
    os.remove(db)
    channel.post("A", "new")
    assert get_contents(channel.messages()) == ["new"]


@pytest.mark.parametrize(
    "system, operation",
    [
        (HIDE_PROC + "os.readlink = readlink", "os.rename(path, path + '.old')"),
        (IMITATE_APPLE_SQLITE, "os.rename(path, path + '.old')"),
        (IMITATE_APPLE_SQLITE, "os.link(path, path + '.old'); os.remove(path)"),
    ],
    ids=["no proc", "Apple, moved", "Apple, deleted"],
)
def test_fork_and_exit_leave_the_wal(db, system, operation):
    code = f"""
        channel = SqliteChannel(path := sys.argv[1])
        channel.post("A", "kept")
        {operation}
        pid = os.fork()
        try:
            channel.post("A", "rejected")
        except OSError as error:
            os.write(1, b"raised " * ("chat.db-wal" in str(error)))
        if pid == 0:
            os._exit(0)
        os.wait()
    """
    assert run_python_silently(system + textwrap.dedent(code), db) == "raised raised"
    os.rename(db + ".old", db)
    assert read_contents(db) == ["kept"]


@pytest.mark.parametrize("reported_suffix, expected", [(".old", EARLY), (".other", [])])
def test_path_from_fcntl_is_used_if_its_inode_matches(db, monkeypatch, reported_suffix, expected):
    import fcntl

    def fcntl_on_macos(fd, command, *arguments, real=fcntl.fcntl):
        if command == fcntl.F_GETPATH:
            return os.fsencode(db + reported_suffix).ljust(len(arguments[0]), b"\0")
        return real(fd, command, *arguments)

    monkeypatch.setattr(fcntl, "F_GETPATH", 50, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", fcntl_on_macos)
    Path(db + ".other").touch()
    post_and_move(db).close()
    assert read_contents(db + ".old") == expected
