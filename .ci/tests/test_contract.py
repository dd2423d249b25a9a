"""`ChannelContract` fails a faulty channel on the rule that it breaks."""

import json
import os
import shutil
import subprocess
import sys
import threading
import uuid
from contextlib import ExitStack

import pytest
from helpers import SOURCE
from support import TOKEN, ChannelContract, make_message, parse_json_lines

import channels


class JsonLines(channels.Channel):
    """A channel that keeps the rules, except for one mistake that a beginner might make."""

    lock = threading.Lock()

    def __init__(self, file, mistake):
        self.file = file
        self.mistake = mistake
        self.is_open = True

    def post(self, agent_name, content):
        def convert_value(value):
            is_kept = isinstance(value, str) and self.mistake != "str on an Enum"
            return value if is_kept or self.mistake == "no str" else str(value)

        line = json.dumps(
            make_message(convert_value(agent_name), convert_value(content)), ensure_ascii=False
        )
        errors = "backslashreplace" if self.mistake == "accepts surrogates" else "strict"
        data = f"{line}\n".encode(errors=errors)
        with self.lock, self.open_file("ab") as file:
            file.write(data)

    def messages(self):
        with self.lock, self.open_file("ab+") as file:
            file.seek(0)
            text = file.read().decode()
        lines = text.splitlines() if self.mistake == "splitlines" else text.split("\n")[:-1]
        lines = dict.fromkeys(lines) if self.mistake == "deduplicates" else lines
        extra = {"id": 1} if self.mistake == "third key" else {}
        rows = [{**json.loads(line), **extra} for line in lines]
        match self.mistake:
            case "reverses":
                return rows[::-1]
            case "last 100":
                return rows[-100:]
            case "first 1,000":
                return rows[:1000]
            case "sorts keys as text":
                return [rows[index] for index in sorted(range(len(rows)), key=str)]
        return rows

    def open_file(self, mode):
        if not self.is_open:
            raise RuntimeError("closed")
        return open(self.file, mode)

    def close(self):
        self.is_open = self.mistake == "works when closed"


def run_contract(directory, mistake):
    """Run the contract, and return the message of each test that fails."""

    def open_channel(name):
        file_name = {"shares a file": "all", "unescaped name": name}.get(mistake)
        if mistake == "lowercases names":
            name = name.lower()
        # A name in hexadecimal is also safe on a file system that ignores case.
        file = directory / test_name / f"{file_name or name.encode().hex()}.jsonl"
        file.parent.mkdir(parents=True, exist_ok=True)
        return JsonLines(file, mistake)

    messages = []
    for test_name in dir(ChannelContract):
        # The slow test of large posts has its own test below.
        if test_name.startswith("test_") and "large" not in test_name:
            suite = ChannelContract()
            suite.name, suite.other_name = "one", "two"
            suite.open_channel = open_channel
            suite.channel, suite.other = suite.open_channel("one"), suite.open_channel("two")
            try:
                getattr(suite, test_name)()
            except AssertionError as error:
                messages.append(str(error))
            except pytest.skip.Exception:
                pass
    return messages


@pytest.mark.parametrize(
    "mistake, rule, fix",
    [
        ("deduplicates", 1, "even if it equals"),
        ("last 100", 2, "with no limit"),
        ("first 1,000", 2, "with no limit"),
        ("sorts keys as text", 2, "10 sorts before 2"),
        ("third key", 3, "and no others"),
        ("no str", 4, "through str()"),
        ("str on an Enum", 4, "an Enum's label"),
        ("splitlines", 4, "not with splitlines()"),
        ("accepts surrogates", 5, ".encode()"),
        ("shares a file", 7, "under the conversation's name"),
        ("unescaped name", 7, "escape it"),
        ("lowercases names", 7, "case-sensitive"),
        ("works when closed", 10, "have later calls raise"),
    ],
)
def test_contract_reports_each_mistake_under_its_rule(tmp_path, mistake, rule, fix):
    messages = run_contract(tmp_path / "store", mistake)
    assert {message.partition(":")[0] for message in messages} == {f"Rule {rule}"}
    assert any(fix in message for message in messages)
    assert all(file.parent.parent.name == "store" for file in tmp_path.rglob("*.jsonl"))


@pytest.mark.skipif(os.process_cpu_count() < 2, reason="a read must overlap a write")
def test_contract_requires_a_lock_for_large_posts(tmp_path):
    class Unlocked(channels.Channel):
        def __init__(self, file):
            self.file = file

        def post(self, agent_name, content):
            with open(self.file, "a") as file:
                file.write(json.dumps(make_message(agent_name, content)) + "\n")

        def messages(self):
            return parse_json_lines(self.file.read_text())

    suite = ChannelContract()
    with pytest.raises(AssertionError, match="^Rule 8"):
        for attempt in range(10):  # The race depends on the scheduler.
            suite.channel = Unlocked(tmp_path / str(attempt))
            suite.test_rule_8_supports_large_concurrent_posts()


def test_contract_reports_wrong_order_under_rule_2(tmp_path):
    assert any(message.startswith("Rule 2: ") for message in run_contract(tmp_path, "reverses"))


def test_contract_passes_a_correct_channel(tmp_path):
    assert run_contract(tmp_path, mistake=None) == []


@pytest.fixture
def truncated_suite(tmp_path):
    """Return a function that runs the suite up to its Helpers banner, with code appended."""

    def run_truncated_suite(added, *options):
        source = SOURCE.with_name("test_channels.py").read_text("utf-8")
        contract_source = source[: source.index("# --- Helpers ---")]
        (tmp_path / "test_truncated.py").write_text(contract_source + added, "utf-8")
        return subprocess.check_output([sys.executable, "-m", "pytest", *options], cwd=tmp_path)

    shutil.copy(SOURCE, tmp_path)
    return run_truncated_suite


@pytest.mark.parametrize("fixture", ["a_directory", "setup_directory"])
def test_contract_runs_inside_subclass_fixture(truncated_suite, fixture):
    subclass_source = f"""
class TestCustomChannel(ChannelContract):
    @pytest.fixture(autouse=True)
    def {fixture}(self, tmp_path):
        self.directory = tmp_path
        yield
        del self.directory

    def open_channel(self, name):
        return channels.SqliteChannel(self.directory / "chat.db", name)
"""
    assert b"17 passed" in truncated_suite(subclass_source)


def test_contract_checks_a_running_server(truncated_suite, server, monkeypatch):
    monkeypatch.setenv("CHANNELS_TEST_URL", server.url + "/channels")
    monkeypatch.setenv("CHANNELS_TOKEN", TOKEN)
    assert b"17 passed" in truncated_suite("", "-k", "YourServer")


@pytest.mark.parametrize("is_lock_shared", [False, True])
def test_contract_requires_a_lock_shared_by_channels(tmp_path, is_lock_shared):
    file = tmp_path / "chat.json"
    shared_lock = threading.Lock()
    file.write_text("[]")

    class JsonFile(channels.Channel):
        def __init__(self, name):
            self.lock = shared_lock if is_lock_shared else threading.Lock()

        def post(self, agent_name, content):
            with self.lock:
                temporary_file = tmp_path / uuid.uuid4().hex
                temporary_file.write_text(
                    json.dumps([*self.messages(), make_message(str(agent_name), str(content))])
                )
                temporary_file.replace(file)

        def messages(self):
            return json.loads(file.read_text())

    suite = ChannelContract()
    suite.name = "one"
    suite.open_channel = JsonFile
    suite.channel = JsonFile("one")
    with ExitStack() if is_lock_shared else pytest.raises(AssertionError):
        suite.test_rule_8_supports_threads_on_several_channels()
