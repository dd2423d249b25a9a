"""The README's examples and figures, checked as printed."""

import os
import random
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support import (
    AUTH,
    ROOT,
    encode_transcript,
    execute_sql,
    extract_sections,
    find_free_port,
    get_contents,
    get_readme_block,
    make_message,
    read_contents,
    remove_timestamps,
    start_process,
    wait_for_port,
)

import channels
from channels import HttpChannel, SqliteChannel

README = (ROOT / "README.md").read_text("utf-8")


@pytest.fixture(autouse=True)
def python_on_path(monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)


def run_shell(block):
    command = ["bash", "-eo", "pipefail", "-c", block]
    return remove_timestamps(subprocess.check_output(command, text=True))


@contextmanager
def run_serve_command(port, *options):
    command = get_readme_block("serve chat.db").split()
    with start_process(*command, "--port", port, *options) as server:
        wait_for_port(port)
        yield server


def test_rules_match_the_module_docstring():
    pattern = r"(?m)^\d+\. .*"
    assert re.findall(pattern, README) == re.findall(pattern, channels.__doc__) != []


def test_line_counts_match_the_sections():
    rows = re.findall(r"(?m)^\| .+ \| (Contract.*) \| ([\d,]+) \|$", README)
    assert len(rows) == 5
    for sections, line_count in rows:
        actual = len(extract_sections(*sections.split(", ")).splitlines())
        assert abs(actual - int(line_count.replace(",", ""))) < 25, sections


def test_shell_examples_post_and_export():
    output = run_shell(get_readme_block("cheap again"))
    assert output == "Researcher:\n    Lithium is cheap again.\n\n"
    for _ in range(2):
        run_shell(get_readme_block("--all --json >"))
    with SqliteChannel("chat.db") as source, SqliteChannel("other.db") as target:
        assert target.fetch_messages() == source.fetch_messages() != []


@pytest.mark.parametrize("marker", ['name="batteries"', "channels/report"])
def test_python_examples_print_their_comments(marker):
    port = find_free_port()
    block = get_readme_block(marker).replace("8765", str(port))
    with run_serve_command(port):
        output = subprocess.check_output([sys.executable, "-c", block], text=True)
    assert output.splitlines() == re.findall(r"^ *# (.*)", block, re.M) != []


def test_memory_channel_passes_the_contract(directory):
    shutil.copy(ROOT / "test_channels.py", directory)
    (directory / "memory_channel.py").write_text(get_readme_block("class MemoryChannel"))
    (directory / "test_mine.py").write_text(get_readme_block("class TestMine"))
    assert "16 passed, 1 skipped" in run_shell("pytest test_mine.py")


def test_pruning_deletes_only_conversations_that_are_certainly_idle():
    timestamps = {
        "idle": ["2020-01-01 00:00:00"],
        "active": ["2020-01-01 00:00:00", "2999-01-01 00:00:00"],
        "unparsed": ["01/03/2999 10:00"],
        "partly unparsed": ["2020-01-01 00:00:00", "0"],
    }
    SqliteChannel("chat.db").close()
    insert = "INSERT INTO messages VALUES (NULL, ?, 'A', 'x', ?)"
    for name, values in timestamps.items():
        for created_at in values:
            execute_sql("chat.db", insert, name, created_at)
    subprocess.run([sys.executable, "-c", get_readme_block("-30 days")], check=True)
    assert SqliteChannel.list_conversations("chat.db") == ["active", "unparsed", "partly unparsed"]
    assert len(read_contents("chat.db")) == 5


def test_unix_times_are_parsed_from_september_2001(directory):
    items = [{**make_message("A", "x"), "created_at": value} for value in (10**9 - 1, 10**9)]
    (directory / "saved.json").write_bytes(encode_transcript(items))
    assert channels.main(["import", "chat.db", "saved.json"]) == 0
    stored = execute_sql("chat.db", "SELECT created_at FROM messages")
    assert stored == [("999999999",), ("2001-09-09 01:46:40",)]


def test_listed_timestamp_forms_are_parsed(directory):
    paragraph = README.partition("These ISO 8601 forms")[2].partition("\n\n")[0]
    timestamps = re.findall(r"`(\d[^`]+)`", paragraph)
    timestamps += ["2024-01-31T10:00" + zone for zone in re.findall(r"`(Z|\+.*?)`", paragraph)]
    items = [{**make_message("A", "x"), "created_at": timestamp} for timestamp in timestamps]
    (directory / "saved.json").write_bytes(encode_transcript(items))
    assert channels.main(["import", "chat.db", "saved.json"]) == 0
    assert len(timestamps) == 10
    for (created_at,) in execute_sql("chat.db", "SELECT created_at FROM messages"):
        assert re.fullmatch("2024-01-31 (00|08|10):00:00", created_at)


@pytest.mark.parametrize("seed", range(5))
def test_erasure_works_on_an_open_file(directory, seed):
    rng = random.Random(seed)
    port = find_free_port()
    with SqliteChannel("chat.db", "private") as private, SqliteChannel("chat.db") as public:
        for _ in range(300):
            private.post("A", "SECRET " * rng.randint(1, 200))
            public.post("A", "x" * rng.randint(1, 900))
        with run_serve_command(port):
            private.clear()
            for statement in re.search(r"run `(.+?)` and then\s`(.+?)`", README).groups():
                result = private.conn.execute(statement).fetchall()
            files = list(map(str, directory.glob("chat.db*")))
            assert result[0][0] == 0
            assert len(files) == 3
            # Reading the files in this process would release its locks.
            assert subprocess.run(["grep", "-l", "SECRET", *files]).returncode == 1
            public.post("A", "later")
            assert get_contents(public.messages())[300:] == ["later"]
            assert private.messages() == []


def test_certificate_secures_the_server():
    run_shell(get_readme_block("openssl req").replace("chat.example", "localhost"))
    port = find_free_port()
    with run_serve_command(port, "--certfile", "server.pem"):
        url = f"https://localhost:{port}/channels"
        run_shell(f"SSL_CERT_FILE=cert.pem python3 channels.py post {url}/default A private")
        assert HttpChannel.list_conversations(url, AUTH, cafile="cert.pem") == ["default"]
    assert run_shell("python3 channels.py read chat.db") == "A:\n    private\n\n"


def test_server_contract_leaves_other_conversations_unchanged(directory):
    shutil.copy(ROOT / "test_channels.py", directory)
    run_shell(get_readme_block("cheap again"))
    command = re.search("CHANNELS_TEST_URL=.*", (ROOT / "test_channels.py").read_text("utf-8"))[0]
    port = find_free_port()
    with run_serve_command(port):
        assert "17 passed" in run_shell(command.replace("8765", str(port)))
    assert SqliteChannel.list_conversations("chat.db") == ["default"]
