"""Users without write permission, and single-file bind mounts."""

import os
import shutil
import sqlite3
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import (
    SOURCE,
    forbid_writing,
    freeze_stat,
    get_locks,
    linux_only,
    make_other_user_script,
    make_script,
    posix_only,
    post_and_crash,
    root_only,
    run_python,
    start_python,
)
from support import (
    get_contents,
    make_message,
    parse_json_lines,
    read_contents,
    remove_timestamps,
    run_in_threads,
)

from channels import SqliteChannel

POST = "with SqliteChannel(sys.argv[1]) as channel: channel.post('A', 'x')"


@posix_only
@pytest.mark.parametrize("file", ["chat.db", "backup.db"])
@pytest.mark.parametrize("modes", [(0o444, 0o555), (0o666, 0o555), (0o444, 0o777)], ids=str)
def test_read_only_user_creates_no_files(shared_directory, file, modes):
    code = """
        with SqliteChannel(sys.argv[1]) as reader:
            print(reader.list_conversations(reader.path), reader.messages())
            try:
                reader.post("A", "no")
            except sqlite3.OperationalError as error:
                print(error)
    """
    with SqliteChannel(f"{shared_directory}/chat.db") as channel:
        channel.post("A", "saved")
        channel.backup(f"{shared_directory}/backup.db")
    os.chmod(f"{shared_directory}/{file}", modes[0])
    os.chmod(shared_directory, modes[1])
    output = run_python(make_other_user_script(code), f"{shared_directory}/{file}")
    listed, rejection = output.splitlines()
    assert listed == f"['default'] {[make_message('A', 'saved')]}"
    assert "readonly" in rejection
    assert sorted(os.listdir(shared_directory)) == ["backup.db", "chat.db"]


@posix_only
@pytest.mark.parametrize("call", ["messages", "fetch_messages"])
@pytest.mark.parametrize("writer_state", ["closed", "open", "posts during the read"])
def test_read_only_user_sees_later_posts(spy, db, monkeypatch, call, writer_state):
    post = "c = SqliteChannel(sys.argv[1]); c.post('A', 'x' * 9000); "
    run_python(post + "c.close()", db)
    os.utime(db, (0, 0))
    forbid_writing(monkeypatch)
    with SqliteChannel(db) as reader:
        assert len(reader.fetch_messages(limit=5)) == 1
        assert not os.path.exists("/proc/locks") or get_locks(db) == []
        if writer_state == "posts during the read":
            spy.run_before("CAST", lambda: run_python(post + "c.close()", db))
        else:
            run_python(post + ("os._exit(0)" if writer_state == "open" else "c.close()"), db)
        assert len(getattr(reader, call)()) == 2


@posix_only
def test_read_only_user_keeps_wal_during_connect(db, monkeypatch):
    def connect_after_writer_closes(*arguments, **options):
        writer.communicate(b"\n")
        assert os.path.exists(db + "-wal")
        return connect(*arguments, **options)

    connect = sqlite3.connect
    code = "c = SqliteChannel(sys.argv[1]); c.post('A', 'x'); print(flush=True); input(); c.close()"
    SqliteChannel(db).close()
    with start_python(*make_script(code), db) as writer:
        writer.stdout.readline()
        forbid_writing(monkeypatch)
        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", connect_after_writer_closes)
            reader = SqliteChannel(db)
        with reader:
            run_python(POST, db)
            assert get_contents(reader.messages()) == ["x", "x"]


@posix_only
def test_read_only_user_waits_for_shm_file(db, monkeypatch, clock):
    def start_writer():
        assert not os.path.exists(db + "-shm")
        post_and_crash(db)

    run_python("SqliteChannel(sys.argv[1]).close()", db)
    Path(db + "-wal").touch()
    clock.on_sleep = start_writer
    forbid_writing(monkeypatch)
    with SqliteChannel(db) as reader:
        assert get_contents(reader.messages()) == ["crashed"]


@posix_only
def test_read_only_user_detects_wal_created_during_connect(spy, db, monkeypatch):
    run_python("SqliteChannel(sys.argv[1]).close()", db)
    os.utime(db, (0, 0))
    forbid_writing(monkeypatch)
    spy.run_before("table_info", lambda: post_and_crash(db))
    with SqliteChannel(db) as reader:
        assert get_contents(reader.messages()) == ["crashed"]


@linux_only
@pytest.mark.parametrize("has_wal", [False, True])
def test_read_only_user_holds_lock_during_queries(spy, db, monkeypatch, has_wal):
    if has_wal:
        post_and_crash(db)
    else:
        run_python(POST, db)
    locks = []
    forbid_writing(monkeypatch)
    with SqliteChannel(db) as reader:
        spy.run_before("MAX(id)", lambda: locks.extend(get_locks(db)))
        reader.messages()
    assert locks == ["READ"]


@posix_only
def test_read_only_user_sees_write_that_keeps_a_recent_mtime(db, monkeypatch):
    run_python(POST, db)
    freeze_stat(monkeypatch, db, time.time() + 60)
    forbid_writing(monkeypatch)
    with SqliteChannel(db) as reader:
        assert len(reader.messages()) == 1
        run_python(POST, db)
        assert len(reader.messages()) == 2


@posix_only
@pytest.mark.parametrize("has_wal", [False, True])
def test_read_only_conn_returns_current_rows_or_raises(db, monkeypatch, has_wal):
    query = "SELECT COUNT(*) FROM messages"
    if has_wal:
        post_and_crash(db)
    else:
        run_python(POST, db)
    forbid_writing(monkeypatch)
    with SqliteChannel(db) as reader:
        conn = reader.conn
        assert conn.execute(query).fetchall() == [(1,)]
        for _ in range(2):
            run_python(POST, db)
        with suppress(sqlite3.OperationalError):
            assert conn.execute(query).fetchall() == [(3,)]
        assert reader.list_conversations(db) == ["default"]
        assert reader.conn.execute(query).fetchall() == [(3,)]


@posix_only
@pytest.mark.parametrize("write_phase", ["query", "output"])
def test_read_only_export_is_one_snapshot(cli, spy, db, monkeypatch, write_phase):
    def rewrite_database():
        code = """
            with SqliteChannel(sys.argv[1]) as channel:
                channel.conn.executescript(
                    "UPDATE messages SET content = 'new'; VACUUM; PRAGMA wal_checkpoint(FULL)"
                )
        """
        run_python(code, db)

    with SqliteChannel(db) as channel:
        channel.post_many([make_message("A", "old" * 1000)] * 500)
    forbid_writing(monkeypatch)
    if write_phase == "query":
        spy.run_before("WITH chosen", rewrite_database)
    else:
        spy.run_after("FROM snapshot", rewrite_database)
    contents = get_contents(parse_json_lines(cli("read", db, "--all", "--json")))
    assert not spy.hooks
    assert contents == ["new" if write_phase == "query" else "old" * 1000] * 500


@root_only
def test_read_only_user_never_blocks_a_reopening_writer(shared_directory):
    code = """
        SqliteChannel(":memory:").close()  # Finish importing while Python's files are readable.
        from concurrent.futures import ThreadPoolExecutor
        os.setuid(int(sys.argv[2]))
        def reopen_repeatedly(thread_index):
            end = time.monotonic() + float(sys.argv[3])
            count = 0
            while not count or time.monotonic() < end:
                with SqliteChannel(sys.argv[1]) as channel:
                    if os.getuid() == 1001:
                        channel.post("A", "x")
                    elif thread_index:
                        assert channel.list_conversations(channel.path) == ["default"]
                    [row] = channel.fetch_messages(limit=1)
                    assert row["id"] >= count, "a read was stale"
                    count = row["id"]
            return count
        thread_count = 1 if os.getuid() == 1001 else 3
        print(max(ThreadPoolExecutor().map(reopen_repeatedly, range(thread_count))))
    """
    path = f"{shared_directory}/chat.db"
    seconds = os.getenv("STRESS_SECONDS", "1.5")
    run_python(code, path, 1001, 0)
    written_count, read_count = run_in_threads(
        2, lambda user: int(run_python(code, path, 1001 + user, seconds))
    )
    assert written_count >= read_count > 1
    assert {file.stat().st_uid for file in Path(shared_directory).iterdir()} == {1001}


@posix_only
def test_read_only_backup_restarts_after_concurrent_write(spy, db, monkeypatch):
    run_python(POST, db)
    os.utime(db, (0, 0))
    forbid_writing(monkeypatch)
    with SqliteChannel(db) as reader:
        spy.run_before("VACUUM", lambda: run_python(POST, db))
        reader.backup(db + ".copy")
    assert read_contents(db + ".copy") == ["x", "x"]


@root_only
@pytest.mark.parametrize("name", ["chat.db", "my chät.db"])
def test_single_file_bind_mount_is_read_only(tmp_path, db, name):
    def run_in_container(*command, source=db, target=tmp_path / "app" / name):
        mount = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
        start = ["unshare", "-m", "sh", "-c", mount, "sh", source, target, sys.executable, SOURCE]
        result = subprocess.run([*start, *command], cwd=tmp_path, capture_output=True, text=True)
        return result.stdout + result.stderr

    if subprocess.run(["unshare", "-m", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    mounted = f"app/{name}"
    (tmp_path / "app").mkdir()
    (tmp_path / mounted).touch()
    Path(db).touch()
    # The mount's source is safe to write to.
    assert run_in_container("post", db, "A", "host") == ""
    for command in (
        ["post", mounted, "A", "lost"],
        ["clear", mounted],
        ["serve", mounted, "--port=0"],
    ):
        assert "bind mount" in run_in_container(*command)
    assert remove_timestamps(run_in_container("read", mounted)) == "A:\n    host\n\n"
    assert run_in_container("list", mounted) == "default\n"
    assert run_in_container("backup", mounted, "copy.db") == ""
    assert read_contents(str(tmp_path / "copy.db")) == ["host"]
    assert os.listdir(tmp_path / "app") == [name]
    assert run_in_container("post", "app/chat.db", "A", "safe", source=".", target="app") == ""
    assert read_contents(db) == ["host", "safe"]


@posix_only
def test_read_only_user_can_post_after_gaining_permission(db, monkeypatch):
    post_and_crash(db)
    with monkeypatch.context() as patch:
        forbid_writing(patch)
        channel = SqliteChannel(db)
    with channel:
        os.chmod(db, 0o666)
        channel.post("A", "x")
    assert read_contents(db) == ["crashed", "x"]


@posix_only
def test_read_only_user_can_close_while_a_writer_opens(db, monkeypatch):
    run_python(POST, db)
    forbid_writing(monkeypatch)
    with SqliteChannel(db):
        Path(db + "-wal").touch()
    assert sorted(os.listdir(Path(db).parent)) == ["chat.db", "chat.db-wal"]


@posix_only
def test_read_only_conn_survives_a_checkpoint(db, monkeypatch):
    code = """
        with SqliteChannel(sys.argv[1]) as channel:
            for _ in range(2):
                channel.post("A", "x")
                channel.conn.execute("PRAGMA wal_checkpoint")
                print(flush=True)
                input()
    """
    with start_python(*make_script(code), db) as writer:
        writer.stdout.readline()
        forbid_writing(monkeypatch)
        with SqliteChannel(db) as reader:
            conn = reader.conn
            os.write(writer.stdin.fileno(), b"\n")
            writer.stdout.readline()
            assert reader.conn is conn
            assert len(conn.execute("SELECT * FROM messages").fetchall()) == 2


@posix_only
def test_read_only_user_sees_overwritten_file(db, monkeypatch):
    for path in db, db + ".new", db + ".new":
        run_python(POST, path)
    for path in db, os.path.dirname(db):
        os.utime(path, (1, 1))
    forbid_writing(monkeypatch)
    with SqliteChannel(db) as reader:
        assert len(reader.messages()) == 1
        shutil.copy(db + ".new", db)
        assert len(reader.messages()) == 2


@posix_only
def test_read_only_user_retries_an_error_that_a_writer_caused(spy, db, monkeypatch):
    def write_and_fail():
        post_and_crash(db)
        raise sqlite3.DatabaseError("database disk image is malformed")

    run_python(POST, db)
    forbid_writing(monkeypatch)
    with SqliteChannel(db) as reader:
        spy.run_before("MAX(id)", write_and_fail)
        assert get_contents(reader.messages()) == ["x", "crashed"]


@linux_only
def test_read_only_call_keeps_its_lock_during_a_call_on_another_thread(spy, db, monkeypatch):
    def list_in_another_thread():
        pool.submit(SqliteChannel.list_conversations, db)
        time.sleep(0.2)
        locks.extend(get_locks(db))

    run_python(POST, db)
    locks = []
    forbid_writing(monkeypatch)
    with SqliteChannel(db) as reader, ThreadPoolExecutor() as pool:
        spy.run_before("MAX(id)", list_in_another_thread)
        reader.messages()
    assert locks == ["READ"]


@posix_only
def test_read_only_user_connects_only_with_the_lock(spy, db, monkeypatch, clock):
    code = """
        import fcntl
        with open(sys.argv[1], "r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            print(flush=True)
            input()
    """

    def release_lock_on_second_retry():
        connection_counts.append(len(spy.connections))
        if len(connection_counts) == 2:
            lock_holder.communicate(b"\n")

    run_python(POST, db)
    connection_counts = []
    clock.on_sleep = release_lock_on_second_retry
    forbid_writing(monkeypatch)
    with start_python(*make_script(code), db) as lock_holder:
        assert lock_holder.stdout.readline()
        SqliteChannel(db).close()
    assert connection_counts == [0, 0]
    assert len(spy.connections) == 1


@posix_only
def test_read_only_conn_does_not_keep_the_cache_after_close(db, monkeypatch):
    with SqliteChannel(db) as channel:
        channel.post("A", "x" * 1_000_000)
    os.utime(db, (0, 0))
    forbid_writing(monkeypatch)
    tracemalloc.start()
    with SqliteChannel(db) as reader:
        conn = reader.conn
        reader.messages()
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 500_000
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        conn.execute("SELECT 1")
