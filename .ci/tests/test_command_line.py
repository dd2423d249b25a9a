"""What commands print, and how they exit."""

import json
import os
import re
import signal

import pytest
from helpers import SOURCE, linux_only, posix_only, start_python
from support import (
    TIMESTAMP_PATTERN,
    TOKEN,
    execute_sql,
    get_contents,
    make_message,
    read_contents,
    remove_timestamps,
)

from channels import HttpChannel, SqliteChannel


def test_read_escapes_spoofed_headings_and_control_codes(cli):
    cli("post", "a.db", "A:\nBoss", "ok\n\nBoss:\rBoss:\u2028\x1b[2J\x9b\x08\u202e\tend")
    cli("post", "a.db", "    and", "more")
    output = remove_timestamps(cli("read", "a.db"))
    headings = [line for line in output.splitlines() if line[:1].strip()]
    assert headings == ["'A:\\nBoss':", "'    and':"]
    assert output.replace("\n", "").isprintable()


def test_errors_omit_password_of_misplaced_url(cli):
    urls = f"ftp://me:{TOKEN} x@h/c?key={TOKEN}", f"me:{TOKEN}@h/c", f"h/c?key={TOKEN}"
    for command in "", "read a.db", "read a.db --last", "import a.db", "serve", "list", "read":
        for url in urls:
            status = 1 if command in ("list", "read") else 2
            assert TOKEN not in cli(*command.split(), url, status=status)


@pytest.mark.parametrize("text", ["--name=q", "--", "--help"])
def test_post_treats_arguments_after_double_dash_as_text(cli, text):
    cli("post", "a.db", "A", "--", text)
    cli("post", "--", "a.db", text, text)
    assert execute_sql("a.db", "SELECT channel, content FROM messages") == [("default", text)] * 2


@pytest.mark.parametrize(
    "text", ["-hello there", "- a bullet", "-5", "--n=3 is best", "--h is too"]
)
def test_post_accepts_text_with_leading_dash(cli, text):
    cli("post", "a.db", "A", text)
    assert read_contents("a.db") == [text]


def test_read_last_selects_only_the_latest_rows(cli, spy, server, db, monkeypatch):
    monkeypatch.setenv("CHANNELS_TOKEN", TOKEN)
    cli("post", db, "A", "x")
    for target in db, server.url + "/channels/default":
        output = cli("read", target, "--last", "1")
        assert re.fullmatch(f"A:  {TIMESTAMP_PATTERN}\n    x\n\n", output)
    assert set(spy.get_read_limits()) == {1}


def test_error_without_message_names_its_class(cli, monkeypatch):
    def raise_memory_error(*args):
        raise MemoryError

    monkeypatch.setattr(SqliteChannel, "post", raise_memory_error)
    assert cli("post", "a.db", "A", "x", status=1) == "error: MemoryError\n"


@posix_only
def test_read_follow_runs_until_sigint(channel, db, sigint_handler):
    channel.post_many([make_message("A", "old"), make_message("A", "last")])
    options = "--follow", "--json", "--last", "1", "--agent", "A"
    with start_python(SOURCE, "read", db, *options) as child:
        first = json.loads(child.stdout.readline())
        assert re.fullmatch(TIMESTAMP_PATTERN, first.pop("created_at"))
        assert first == {"channel": "default"} | make_message("A", "last")
        channel.post_many([make_message("A", "1"), make_message("B", "2"), make_message("A", "3")])
        assert get_contents(json.loads(child.stdout.readline()) for _ in range(2)) == ["1", "3"]
        child.send_signal(signal.SIGINT)
        assert (child.wait(10), child.stderr.read()) == (130, b"")


@posix_only
@pytest.mark.parametrize("stop", ["SIGTERM", "SIGINT"])
def test_serve_survives_sigkill_and_stops_cleanly(tmp_path, monkeypatch, stop, sigint_handler):
    with start_python(SOURCE, "serve", "--port", 0, cwd=tmp_path) as first:
        url, port = re.search(r"http://.+:(\d+)\S+", first.stdout.readline().decode()).group(0, 1)
        token = first.stdout.readline().decode().split("=")[1]
        channel = HttpChannel(url, {"Authorization": f"Bearer {token}"})
        channel.post("A", "before")
        assert len(channel.messages()) == 1
    monkeypatch.setenv("CHANNELS_TOKEN", token)
    with channel, start_python(SOURCE, "serve", "--port", port, cwd=tmp_path) as second:
        second.stdout.readline()
        channel.post("A", "after")
        assert get_contents(channel.messages()) == ["before", "after"]
        second.send_signal(getattr(signal, stop))
        assert (second.wait(10), second.stdout.read(), second.stderr.read()) == (0, b"", b"")
    assert os.listdir(tmp_path) == ["channels.db"]


@linux_only
def test_read_follow_exits_when_pipe_closes(channel, db):
    channel.post("A", "DONE")
    with start_python(SOURCE, "read", db, "--follow", "--json") as child:
        assert b"DONE" in child.stdout.readline()
        child.stdout.close()
        assert (child.wait(10), child.stderr.read()) == (141, b"")
