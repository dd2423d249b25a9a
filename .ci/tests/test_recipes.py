"""The README's `ask_writer` and `run_writer`, run as printed, on a file and over HTTP."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from helpers import make_script, start_python, wait_until
from support import ANY_PORT, AUTH, get_readme_block, make_message, run_server

import channels
from channels import HttpChannel, SqliteChannel

RECIPE = get_readme_block("def ask_writer(")
# The model prints each question, and waits for a line of input if the question says so.
WORKER_SCRIPT = f"""
def call_model(question):
    print(question, flush=True)
    if question.startswith("slow"):
        input()
    if question == "raise":
        raise ValueError("secret \\ud83d")
    if question == "too large":
        return "x" * 2**24
    return "\\ud83d" if question == "not encodable" else question.swapcase()

target = sys.argv[1]
is_url = target.startswith("http")
run_writer(HttpChannel(target, {AUTH!r}) if is_url else SqliteChannel(target), call_model)
"""


@pytest.fixture
def ask_writer():
    namespace = {}
    exec(RECIPE, namespace)
    return namespace["ask_writer"]


@pytest.fixture(params=["file", "server"])
def target(request, db):
    if request.param == "file":
        return db
    return request.getfixturevalue("server").url + "/channels/default"


@pytest.fixture
def caller(target):
    is_url = target.startswith("http")
    with HttpChannel(target, AUTH) if is_url else SqliteChannel(target) as channel:
        yield channel


@contextmanager
def start_worker(target):
    with start_python(*make_script(RECIPE + WORKER_SCRIPT), target, text=True) as worker:
        yield worker


def finish_slow_question(worker):
    print(file=worker.stdin, flush=True)


def count_responses(channel):
    return sum(message["agent_name"].startswith("Writer/") for message in channel.messages())


def test_overlapping_callers_receive_their_own_responses(ask_writer, target, caller):
    questions = ["slow first", "second", "second", "third"]
    with start_worker(target) as worker, ThreadPoolExecutor(len(questions)) as pool:
        asking = []
        for question in questions:
            asking.append(pool.submit(ask_writer, caller, question))
            time.sleep(0.2)
        finish_slow_question(worker)
        assert [future.result() for future in asking] == [text.upper() for text in questions]


def test_late_response_is_not_given_to_the_next_question(ask_writer, target, caller):
    with start_worker(target) as worker, ThreadPoolExecutor() as pool:
        with pytest.raises(TimeoutError):
            ask_writer(caller, "slow", timeout=0.1)
        asking = pool.submit(ask_writer, caller, "next")
        wait_until(lambda: len(caller.messages()) == 2)
        finish_slow_question(worker)
        assert asking.result() == "NEXT"
        assert ask_writer(caller, "last") == "LAST"


def test_restarted_worker_responds_only_to_pending_questions(ask_writer, target, caller):
    with ThreadPoolExecutor() as pool:
        with start_worker(target) as worker:  # Leaving this block kills it.
            assert ask_writer(caller, "finished") == "FINISHED"
            interrupted = pool.submit(ask_writer, caller, "slow")
            assert [worker.stdout.readline() for _ in range(2)] == ["finished\n", "slow\n"]
        missed = pool.submit(ask_writer, caller, "missed")

        with start_worker(target) as worker:
            finish_slow_question(worker)
            assert (interrupted.result(), missed.result()) == ("SLOW", "MISSED")
            assert [worker.stdout.readline() for _ in range(2)] == ["slow\n", "missed\n"]
    assert count_responses(caller) == 3


@pytest.mark.parametrize(
    "question, error_name",
    [("raise", "ValueError"), ("not encodable", "UnicodeEncodeError"), ("too large", "ValueError")],
)
def test_model_failure_raises_in_the_caller(ask_writer, target, caller, question, error_name):
    with start_worker(target):
        with pytest.raises(RuntimeError, match=error_name):
            ask_writer(caller, question)
        assert ask_writer(caller, "next") == "NEXT"
    assert "secret" not in str(caller.messages())

    with start_worker(target) as worker:  # The failed question is not retried.
        assert ask_writer(caller, "last") == "LAST"
        assert worker.stdout.readline() == "last\n"


@pytest.mark.parametrize("question", ["", "FAILED: no", "OK: OK: ", " a\n"])
def test_response_may_resemble_a_status(ask_writer, target, caller, question):
    with start_worker(target):
        assert ask_writer(caller, question) == question.swapcase()


def test_worker_ignores_other_agents_and_repeated_questions(ask_writer, target, caller):
    names = ["User", "Critic/1", "User/1", "User/1"]
    caller.post_many(make_message(name, "x") for name in names)
    with start_worker(target):
        assert ask_writer(caller, "last") == "LAST"
    assert count_responses(caller) == 2


def test_supervised_worker_responds_after_the_server_restarts(ask_writer, db):
    with ExitStack() as servers, ThreadPoolExecutor() as pool:
        server = servers.enter_context(run_server(channels.make_server(db, **ANY_PORT)))
        url = server.url + "/channels/default"
        with HttpChannel(url, AUTH) as caller:
            with start_worker(url) as worker:
                asking = pool.submit(ask_writer, caller, "slow")
                assert worker.stdout.readline() == "slow\n"
                time.sleep(0.2)  # `wait` retries only if its first read has succeeded.
                servers.close()
                finish_slow_question(worker)
                assert worker.wait(30) == 1
                assert "ConnectError" in worker.stderr.read()

            options = {**ANY_PORT, "port": server.server_port}
            servers.enter_context(run_server(channels.make_server(db, **options)))
            with start_worker(url) as worker:
                finish_slow_question(worker)
                assert asking.result() == "SLOW"
            assert count_responses(caller) == 1
