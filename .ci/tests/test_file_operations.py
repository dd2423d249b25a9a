"""What `mv`, `rm` and `cp` do to an open database, its WAL and its shm file."""

import os
import shutil
import sqlite3
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
from helpers import (
    freeze_stat,
    make_script,
    needs_descriptor_path,
    posix_only,
    post_and_crash,
    run_python,
    start_python,
)
from support import (
    ANY_PORT,
    AUTH,
    execute_sql,
    get_contents,
    make_message,
    read_contents,
    run_server,
)

import channels
from channels import HttpChannel, SqliteChannel

pytestmark = posix_only

EARLY = [f"early {index}" for index in range(10)]
POST_700 = """
    with SqliteChannel(sys.argv[1]) as channel:
        for index in range(700):
            channel.post("B", index)
"""
LATE = [str(index) for index in range(700)]


@pytest.fixture(params=["library", "conn", "server"])
def writer(request, db):
    """A channel that has posted EARLY. Its `stop` closes every connection to `db`."""
    with ExitStack() as stack:
        if request.param == "server":
            url = stack.enter_context(run_server(channels.make_server(db, **ANY_PORT))).url
            channel = stack.enter_context(HttpChannel(url + "/channels/default", AUTH))
        else:
            channel = stack.enter_context(SqliteChannel(db))
        for content in EARLY:
            channel.post("A", content)
        if request.param == "conn":
            channel.conn.execute("SELECT * FROM messages").fetchall()
        channel.stop = stack.close
        yield channel


def finish_writer(writer, last_call):
    """Make `last_call`, stop the writer, and return the contents that the call posted."""
    if last_call == "post":
        writer.post("A", "last")
    elif last_call == "read":
        writer.messages()
    writer.stop()
    return ["last"] * (last_call == "post")


def separate_from_wal(db, operation):
    """Move the database, or delete its other two files. Return the database's path."""
    if operation == "mv":
        os.rename(db, db + ".old")
        return db + ".old"
    os.remove(db + "-wal")
    os.remove(db + "-shm")
    return db


def assert_stored(path, expected):
    assert execute_sql(path, "PRAGMA integrity_check") == [("ok",)]
    assert read_contents(path) == expected


each_last_call = pytest.mark.parametrize("last_call", ["post", "read", "close"])


@needs_descriptor_path
@each_last_call
@pytest.mark.parametrize(
    "suffixes", [[""], ["", "-wal"], ["", "-shm"], ["", "-wal", "-shm"]], ids=str
)
def test_moved_database_keeps_its_posts(writer, db, suffixes, last_call):
    for suffix in suffixes:
        os.rename(db + suffix, db + ".old" + suffix)
    posted = finish_writer(writer, last_call)
    assert_stored(db + ".old", EARLY)
    with SqliteChannel(db) as channel:
        assert get_contents(channel.messages()) == posted


@needs_descriptor_path
@each_last_call
@pytest.mark.parametrize("operation", ["mv", "rm"])
def test_new_database_is_independent_of_the_previous_one(writer, db, operation, last_call):
    if operation == "mv":
        os.rename(db, db + ".old")
    else:
        os.remove(db)
    run_python(POST_700, db)
    posted = finish_writer(writer, last_call)
    assert_stored(db, LATE + posted)
    if operation == "mv":
        assert_stored(db + ".old", EARLY)


@needs_descriptor_path
@pytest.mark.parametrize("suffixes", [[""], ["-wal"], ["-shm"], ["-wal", "-shm"]], ids=str)
def test_two_open_processes_lose_nothing_when_files_are_moved(channel, db, suffixes):
    code = """
        with SqliteChannel(sys.argv[1]) as channel:
            for line in sys.stdin:
                channel.post("B", line.strip())
                print(flush=True)
    """

    def post_in_child(content):
        child.stdin.write(content + b"\n")
        child.stdin.flush()
        assert child.stdout.readline(), child.stderr.read()

    with start_python(*make_script(code), db) as child:
        channel.post("A", "1")
        post_in_child(b"2")
        for suffix in suffixes:
            os.rename(db + suffix, db + ".old" + suffix)
        channel.post("A", "3")
        post_in_child(b"4")
        channel.post("A", "5")
        assert child.communicate() == (b"", b"")
    channel.close()
    moved_contents = read_contents(db + ".old") if "" in suffixes else []
    assert moved_contents + read_contents(db) == list("12345")


@needs_descriptor_path
def test_moved_database_keeps_the_posts_of_a_channel_that_is_never_closed(db):
    run_python(
        "c = SqliteChannel(p := sys.argv[1]); c.post('A', 'x'); os.rename(p, p + '.old')", db
    )
    assert_stored(db + ".old", ["x"])


def test_moved_directory_keeps_its_posts(tmp_path):
    (tmp_path / "data").mkdir()
    with SqliteChannel(tmp_path / "data/chat.db") as channel:
        channel.post("A", "kept")
        (tmp_path / "data").rename(tmp_path / "archive")
        with pytest.raises(sqlite3.OperationalError, match="chat.db"):
            channel.post("A", "rejected")
    assert_stored(tmp_path / "archive/chat.db", ["kept"])


@each_last_call
@pytest.mark.parametrize("operation", ["mv", "rm"])
@pytest.mark.parametrize("suffixes", [["-wal"], ["-shm"], ["-wal", "-shm"]], ids=str)
def test_missing_wal_or_shm_loses_nothing(writer, db, suffixes, operation, last_call):
    for suffix in suffixes:
        if operation == "mv":
            os.rename(db + suffix, db + ".old" + suffix)
        else:
            os.remove(db + suffix)
    posted = finish_writer(writer, last_call)
    assert_stored(db, EARLY + posted)


@each_last_call
@pytest.mark.parametrize("suffixes", [["-shm"], ["-wal", "-shm"]], ids=str)
def test_stale_writer_never_overwrites_another_process(writer, db, suffixes, last_call):
    for suffix in suffixes:
        os.remove(db + suffix)
    run_python(POST_700, db)
    posted = finish_writer(writer, last_call)
    # Once another process has started a new WAL, the posts in the deleted one are unrecoverable.
    assert_stored(db, EARLY * ("-wal" not in suffixes) + LATE + posted)


@each_last_call
def test_deleted_wal_is_recovered_after_another_process_fails_to_open(writer, db, last_call):
    os.remove(db + "-wal")
    with start_python(*make_script(POST_700), db) as child:
        assert child.wait(30) == 1
    posted = finish_writer(writer, last_call)
    assert_stored(db, EARLY + posted)


@each_last_call
def test_deleted_empty_wal_is_not_written_after_another_process_replaces_it(db, last_call):
    run_python("with SqliteChannel(sys.argv[1]) as c: c.post('A', 'first')", db)
    with SqliteChannel(db) as channel:
        os.remove(db + "-wal")
        run_python(POST_700, db)
        channel.stop = channel.close
        posted = finish_writer(channel, last_call)
    assert_stored(db, ["first", *LATE, *posted])


@needs_descriptor_path
def test_database_moved_over_an_open_one_does_not_inherit_its_wal(writer, db):
    with SqliteChannel(":memory:") as source:
        source.post("A", "restored")
        source.backup(db + ".new")
    os.rename(db, db + ".old")
    os.rename(db + ".new", db)
    writer.stop()
    assert_stored(db, ["restored"])
    assert_stored(db + ".old", EARLY)


@pytest.mark.parametrize("suffixes", [[""], ["-wal"], ["-shm"], ["", "-wal", "-shm"]], ids=str)
def test_copying_files_leaves_the_original_complete(writer, db, suffixes):
    for suffix in suffixes:
        shutil.copy(db + suffix, db + ".copy" + suffix)
    run_python(POST_700, db)
    posted = finish_writer(writer, "post")
    assert_stored(db, EARLY + LATE + posted)
    if len(suffixes) == 3:
        assert_stored(db + ".copy", EARLY)


@needs_descriptor_path
@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
def test_follow_continues_after_a_file_is_moved(writer, db, suffix):
    follower = writer.follow(after=len(EARLY), timeout=5)
    os.rename(db + suffix, db + ".old" + suffix)
    with suppress(TimeoutError):
        writer.wait("B", after=0, timeout=0)
    run_python("with SqliteChannel(sys.argv[1]) as c: c.post('B', 'new')", db)
    assert next(follower) == make_message("B", "new")
    writer.stop()
    moved_contents = read_contents(db + ".old") if suffix == "" else []
    assert moved_contents + read_contents(db) == [*EARLY, "new"]


def test_backup_rejects_a_target_with_a_crashed_writers_wal(cli, db):
    cli("post", "saved.db", "A", "saved")
    post_and_crash(db)
    os.remove(db)
    assert "chat.db-wal" in cli("backup", "saved.db", db, status=1)
    assert not os.path.exists(db)


@pytest.mark.parametrize("suffix", ["-wal", "-shm", "-journal"])
def test_backup_rejects_a_target_with_an_auxiliary_file(channel, db, suffix):
    Path(db + ".copy" + suffix).touch()
    with pytest.raises(FileExistsError, match=f"chat.db.copy{suffix}"):
        channel.backup(db + ".copy")


@needs_descriptor_path
@each_last_call
def test_moved_database_is_not_corrupted_after_another_process_writes_to_it(db, last_call):
    run_python(POST_700, db)
    with SqliteChannel(db) as channel:
        channel.post_many([make_message("A", "x" * 500)] * 10)
        os.rename(db, db + ".old")
        run_python(POST_700, db + ".old")
        channel.stop = channel.close
        finish_writer(channel, last_call)
    assert_stored(db + ".old", LATE * 2)


@needs_descriptor_path
@pytest.mark.parametrize("is_reader_open", [False, True])
@pytest.mark.parametrize("operation", ["mv", "rm"])
def test_stale_wal_is_recovered_unless_a_later_reader_is_still_open(db, operation, is_reader_open):
    code = """
        with SqliteChannel(sys.argv[1]) as channel:
            print(len(channel.messages()), flush=True)
            if sys.stdin.readline():
                channel.post("B", "late")
    """
    SqliteChannel(db).close()
    with SqliteChannel(db) as channel:
        channel.post_many(make_message("A", content) for content in EARLY)
        path = separate_from_wal(db, operation)
        with start_python(*make_script(code), path) as reader:
            assert reader.stdout.readline() == b"0\n"
            if is_reader_open:  # A checkpoint would now invalidate the pages that it has cached.
                channel.close()
            reader.communicate(b"\n" * is_reader_open)
    assert_stored(path, ["late"] if is_reader_open else EARLY)


@needs_descriptor_path
def test_moved_database_is_complete_once_an_old_read_ends(channel, db, fast_clock):
    channel.post_many(make_message("A", content) for content in EARLY)
    with closing(sqlite3.connect(db)) as connection:
        cursor = connection.execute("SELECT * FROM messages")
        channel.post("A", "x" * 5000)
        os.rename(db, db + ".old")
        with pytest.raises(OSError, match="chat.db-wal"):
            channel.post("A", "rejected")
        cursor.close()
    channel.close()
    assert_stored(db + ".old", [*EARLY, "x" * 5000])


def test_replaced_wal_is_detected_immediately(channel, db):
    channel.post("A", "before")
    time.sleep(0.03)  # Within one step of the file system's clock, the change could be invisible.
    Path(db + ".other").touch()
    channel.messages()
    time.sleep(0.011)
    os.replace(db + ".other", db + "-wal")
    channel.post("A", "after")
    assert run_python("print(len(SqliteChannel(sys.argv[1]).messages()))", db) == "2"


@needs_descriptor_path
@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
def test_deletion_is_detected_in_a_directory_that_was_unchanged_for_long(channel, db, suffix):
    os.utime(Path(db).parent, (1, 1))
    channel.post("A", "before")
    os.remove(db + suffix)
    channel.post("A", "after")
    assert run_python("print(SqliteChannel(sys.argv[1]).messages()[-1]['content'])", db) == "after"


@needs_descriptor_path
@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
def test_deletion_is_detected_within_one_step_of_the_file_systems_clock(db, monkeypatch, suffix):
    freeze_stat(monkeypatch, os.path.dirname(db), time.time() + 60)
    with SqliteChannel(db) as channel:
        channel.post("A", "before")
        os.remove(db + suffix)
        channel.post("A", "after")
        code = "print(SqliteChannel(sys.argv[1]).messages()[-1]['content'])"
        assert run_python(code, db) == "after"


@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
def test_hard_link_does_not_interrupt_posts(spy, db, suffix):
    with SqliteChannel(db) as channel:
        spy.run_before("INSERT", lambda: os.link(db + suffix, db + ".link"))
        channel.post("A", "linked")
        spy.run_before("INSERT", lambda: os.remove(db + ".link"))
        channel.post("A", "unlinked")
    assert read_contents(db) == ["linked", "unlinked"]


@needs_descriptor_path
def test_move_within_one_step_of_the_clock_is_detected_afterwards(channel, db, monkeypatch):
    freeze_stat(monkeypatch, os.path.dirname(db), time.time() + 0.2)
    channel.post("A", "before")
    os.rename(db, db + ".old")
    time.sleep(0.25)
    channel.post("A", "after")
    assert (read_contents(db + ".old"), read_contents(db)) == (["before"], ["after"])


def test_stale_close_keeps_posts_to_the_replacement_database(db):
    run_python(POST_700, db)
    shutil.copy(db, db + ".new")
    with SqliteChannel(db):
        os.rename(db + ".new", db)
        post_and_crash(db)
    assert_stored(db, [*LATE, "crashed"])


@needs_descriptor_path
def test_moved_database_leaves_an_empty_wal(writer, db):
    os.rename(db, db + ".old")
    writer.stop()
    assert os.path.getsize(db + "-wal") == 0  # SQLite would apply it to any later file at `db`.


@needs_descriptor_path
def test_moved_database_keeps_its_posts_despite_row_factory(channel, db):
    channel.post("A", "kept")
    channel.conn.row_factory = lambda cursor, values: dict(enumerate(values, 1)) | {0: None}
    os.rename(db, db + ".old")
    channel.close()
    assert_stored(db + ".old", ["kept"])


@each_last_call
@pytest.mark.parametrize("operation", ["mv", "rm"])
def test_stale_writer_keeps_posts_that_another_process_checkpointed(db, operation, last_call):
    code = """
        with SqliteChannel(sys.argv[1]) as channel:
            channel.post_many({"agent_name": "B", "content": index} for index in range(100))
            channel.conn.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    """
    SqliteChannel(db).close()
    with SqliteChannel(db) as channel:
        channel.post_many(make_message("A", content) for content in EARLY)
        path = separate_from_wal(db, operation)
        run_python(code, path)
        channel.stop = channel.close
        posted = finish_writer(channel, last_call)
    assert_stored(path, LATE[:100] + (posted if path == db else []))


@needs_descriptor_path
def test_partial_checkpoint_is_not_attributed_to_another_writer(db, clock):
    SqliteChannel(db).close()
    with SqliteChannel(db) as channel, closing(sqlite3.connect(db)) as connection:
        channel.post_many(make_message("A", content) for content in EARLY)
        cursor = connection.execute("SELECT * FROM messages")
        channel.post("A", "last")
        os.rename(db, db + ".old")
        run_python("SqliteChannel(sys.argv[1]).close()", db + ".old")  # This leaves an empty WAL.
        clock.on_sleep = cursor.close
        channel.close()
    assert_stored(db + ".old", [*EARLY, "last"])
