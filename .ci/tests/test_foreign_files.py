"""Databases that other programs create or change."""

import os
import sqlite3
from pathlib import Path

import pytest
from helpers import run_python
from support import execute_sql, get_contents, make_message, read_contents

from channels import SqliteChannel


def test_blob_from_another_tool_is_read_as_text(channel, db):
    insert = "INSERT INTO messages (channel, agent_name, content) VALUES ('default', ?, ?)"
    execute_sql(db, insert, b"A", "café".encode())
    assert channel.messages() == [make_message("A", "café")]
    assert get_contents(channel.fetch_messages("A")) == ["café"]


@pytest.mark.parametrize("columns", ["sender, body", "id, channel, agent_name, content"])
def test_foreign_table_is_rejected_and_unchanged(db, columns):
    execute_sql(db, f"CREATE TABLE messages ({columns})")
    before = Path(db).read_bytes()
    for use in SqliteChannel, SqliteChannel.list_conversations:
        with pytest.raises(sqlite3.DatabaseError, match="messages table"):
            use(db)
    assert Path(db).read_bytes() == before
    assert os.listdir(Path(db).parent) == ["chat.db"]


def test_foreign_database_with_wal_is_unchanged(db):
    code = """
        import sqlite3
        connection = sqlite3.connect(sys.argv[1])
        connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE messages (body)")
        os._exit(0)
    """
    run_python(code, db)
    before = Path(db).read_bytes(), Path(db + "-wal").read_bytes()
    with pytest.raises(sqlite3.DatabaseError, match="messages table"):
        SqliteChannel(db)
    assert (Path(db).read_bytes(), Path(db + "-wal").read_bytes()) == before


def test_channel_initializes_file_that_a_command_is_reading(cli, spy, db):
    def open_and_post():
        with SqliteChannel(db) as channel:
            channel.post("A", "x")

    execute_sql(db, "CREATE TABLE other (x)")
    spy.run_before("LIMIT ?4", open_and_post)
    cli("read", db)
    assert read_contents(db) == ["x"]


def test_new_channel_recreates_dropped_table(channel, db):
    execute_sql(db, "DROP TABLE messages")
    with SqliteChannel(db) as later:
        assert later.messages() == []


REBUILD_TABLE = """
    CREATE TABLE rebuilt AS SELECT * FROM messages;
    DROP TABLE messages;
    ALTER TABLE rebuilt RENAME TO messages;
"""


@pytest.mark.parametrize("is_still_open", [False, True])
def test_rebuilt_table_can_be_read_but_not_written(cli, channel, db, is_still_open):
    channel.post("A", "kept")
    channel.conn.executescript(REBUILD_TABLE)
    if is_still_open:
        with pytest.raises(sqlite3.DatabaseError, match="id must be INTEGER PRIMARY KEY"):
            channel.post("A", "rejected")
    else:
        channel.close()
    with pytest.raises(sqlite3.DatabaseError, match="id must be INTEGER PRIMARY KEY"):
        SqliteChannel(db)
    assert "kept" in cli("read", db)
    cli("backup", db, "copy.db")
    assert read_contents(db) == read_contents("copy.db") == ["kept"]


@pytest.mark.parametrize(
    "id_column, constraint, is_accepted",
    [
        ("integer primary key autoincrement", "", True),
        ("INTEGER", ", PRIMARY KEY (id)", True),
        ("INTEGER PRIMARY KEY", ", UNIQUE (content)", True),
        ("INTEGER", "", False),
        ("INT PRIMARY KEY", "", False),
        ("INTEGER PRIMARY KEY DESC", "", False),
        ("INTEGER", ", PRIMARY KEY (id, channel)", False),
    ],
)
def test_table_is_accepted_only_if_sqlite_assigns_ids(db, id_column, constraint, is_accepted):
    columns = f"id {id_column}, channel, agent_name, content, created_at{constraint}"
    execute_sql(db, f"CREATE TABLE messages ({columns})")
    if is_accepted:
        with SqliteChannel(db) as channel:
            channel.post("A", "x")
            assert get_contents(channel.messages()) == ["x"]
    else:
        before = Path(db).read_bytes()
        with pytest.raises(sqlite3.DatabaseError, match="INTEGER PRIMARY KEY"):
            SqliteChannel(db)
        assert Path(db).read_bytes() == before
