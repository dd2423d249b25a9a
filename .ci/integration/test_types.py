"""A caller's code passes both type checkers, and a caller's mistake does not."""

import subprocess
import sys

import pytest

CALLER = """
from typing import Any

from channels import Channel, HttpChannel, HTTPStatusError, Message, SqliteChannel


class Custom(Channel):
    def post(self, agent_name: str, content: str) -> None: ...

    def messages(self) -> list[dict[str, Any]]:
        return []


class Filtered(SqliteChannel):
    def messages(self) -> list[dict[str, Any]]:
        return []


def copy(source: SqliteChannel, target: HttpChannel) -> int:
    plain = [{"agent_name": "A", "content": "x"}]
    typed: list[Message] = source.messages()
    try:
        target.post_many(plain)
        target.post_many(typed)
        target.post_many(source.fetch_messages())
    except HTTPStatusError as error:
        return error.response.status_code
    return len(target.wait("A", after=0)["content"])
"""


@pytest.mark.parametrize("checker", ["mypy --strict", "pyright"])
def test_type_checker_accepts_correct_code_and_rejects_wrong_keys(directory, checker):
    def run_checker(code):
        (directory / "caller.py").write_text(code)
        command = [sys.executable, "-m", *checker.split(), "caller.py"]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True)

    assert (result := run_checker(CALLER)).returncode == 0, result.stdout
    assert "sender" in run_checker(CALLER + 'Custom().wait("A", after=0)["sender"]\n').stdout
    assert "sender" in run_checker(CALLER + 'SqliteChannel("").messages()[0]["sender"]\n').stdout
