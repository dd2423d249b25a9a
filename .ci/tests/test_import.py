"""The memory, locking and reports of the import command."""

import json
import os
import random
import sqlite3
from contextlib import closing
from unittest.mock import Mock

import pytest
from helpers import linux_only, posix_only, run_python
from support import (
    MESSAGE,
    TOKEN,
    encode_transcript,
    execute_sql,
    get_contents,
    make_message,
    read_contents,
)

from channels import HttpChannel

IMPORT_MEMORY_SCRIPT = """
    def get_peak_memory():
        return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
    before = get_peak_memory()
    assert main(["import", *sys.argv[1:]]) == 0
    print(get_peak_memory() - before)
"""


@pytest.mark.parametrize("seed", range(4))
def test_import_reports_line_of_malformed_or_truncated_input(cli, seed):
    rng = random.Random(seed)
    texts = [rng.choice(["]", "[{", "\n", "🔋", "x" * 99]) for _ in range(12)]
    items = [json.dumps(make_message("A", text), indent=rng.choice([None, 2])) for text in texts]
    saved = "\n\n".join(items) if seed % 2 else "[" + ",\n".join(items) + "]"
    cli("import", "a.db", stdin=saved.encode())
    assert read_contents("a.db") == texts
    line = saved.count("\n") + 2
    error = cli("import", "a.db", stdin=f"{saved}\noops".encode(), status=1)
    assert f"item 13, line {line}: not JSON" in error
    assert "truncated" in cli("import", "a.db", stdin=saved[:-1].encode(), status=1)


@linux_only
@pytest.mark.parametrize("content", ["hi", "🔋" + "x" * 1000], ids=["tiny", "emoji"])
def test_import_memory_is_linear(tmp_path, content):
    count = 5_000_000 // (len(content) + 60)
    items = ({**make_message("Writer", content), "timestamp": 1700000000 + i} for i in range(count))
    file = tmp_path / "saved"
    file.write_text("\n".join(json.dumps(item, ensure_ascii=False) for item in items), "utf-8")
    for _ in range(2):  # The second import finds only duplicates.
        peak = int(run_python(IMPORT_MEMORY_SCRIPT, tmp_path / "a.db", file))
        assert peak < 9 * file.stat().st_size + 10**7
    assert execute_sql(tmp_path / "a.db", "SELECT COUNT(*) FROM messages") == [(count,)]


def test_import_holds_write_lock_during_duplicate_check(cli, spy, db):
    def write():
        with closing(sqlite3.connect(db, timeout=0)) as other:
            with pytest.raises(sqlite3.OperationalError, match="locked"):
                other.execute("BEGIN IMMEDIATE")

    spy.run_before("LIMIT ?4", write)
    item = {**make_message("A", "x"), "created_at": 1700000000}
    cli("import", db, stdin=encode_transcript([item]))
    assert not spy.hooks
    assert read_contents(db) == ["x"]


@posix_only
def test_import_fails_if_wal_is_deleted(cli, spy, db):
    spy.run_before("INSERT INTO", lambda: os.remove(db + "-wal"))
    assert "WAL" in cli("import", db, stdin=encode_transcript([make_message("A", "x")]), status=1)


def test_import_to_url_reports_stored_count_after_failure(cli, server, channel, monkeypatch):
    monkeypatch.setenv("CHANNELS_TOKEN", TOKEN)
    contents = ["a", "b", "x" * 2**24, "d"]
    transcript = encode_transcript(make_message("A", content) for content in contents)
    error = cli("import", server.url + "/channels/default", stdin=transcript, status=1)
    assert "413" in error
    assert "2 of 4" in error
    assert get_contents(channel.messages()) == ["a", "b"]


def test_import_to_url_reports_stored_count_after_interrupt(cli, spec_server, monkeypatch):
    monkeypatch.setattr(HttpChannel, "post", Mock(side_effect=[None, KeyboardInterrupt]))
    assert "1 of 3" in cli("import", spec_server.url, stdin=MESSAGE * 3, status=130)


def test_import_report_names_ten_conversations_at_most(cli):
    items = [{"channel": f"c{index}", **make_message("A", "x")} for index in range(12)]
    assert "'c9' and 2 more" in cli("import", "a.db", stdin=encode_transcript(items))


def test_import_adds_message_without_timestamp_despite_an_equal_row(cli, channel, db):
    execute_sql(db, "INSERT INTO messages VALUES (NULL, 'default', 'A', 'x', '')")
    cli("import", db, stdin=MESSAGE)
    assert read_contents(db) == ["x", "x"]
