"""Seeded model tests of what `follow` and `wait` promise, on a virtual clock.

The model gives every message a serial number that no follower can see, so it knows which messages
are really new at each poll. Set SEEDS in the environment for a longer run.
"""

import itertools
import os
import random
import sqlite3
import threading
import time
from collections import namedtuple
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import pytest
from support import ANY_PORT, AUTH, ListChannel, make_message, run_server

import channels

SEEDS = range(int(os.getenv("SEEDS", "45")))
POLLS = 40
# These surround the match lengths (3 and 16), the repost limit (8) and the tails (4 and 128).
SIZES = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 127, 128, 140]
Entry = namedtuple("Entry", "serial id agent_name text created_at")


class Finished(Exception):
    pass


class Simulation:
    """One conversation, and every change that can happen to it between two polls."""

    def __init__(self, seed, connection):
        self.rng = random.Random(seed)
        self.connection = connection
        self.has_ids = connection is not None
        self.repeats_texts = seed % 2
        self.serials = itertools.count()
        self.now = 1_800_000_000.0
        self.entries = []
        self.actions = []
        self.execute("DELETE FROM messages")
        self.interval = self.rng.choice([0, 0, 0.3, 5])
        for _ in range(SIZES[seed % len(SIZES)]):
            self.post()
            self.now += self.interval

    def execute(self, statement, *values):
        return self.has_ids and self.connection.execute(statement, values).lastrowid

    def add_entry(self, agent_name, text, seconds):
        if self.has_ids:
            timestamp = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds))
            insert = "INSERT INTO messages VALUES (NULL, 'default', ?, ?, ?)"
            row_id = self.execute(insert, agent_name, text, timestamp)
        else:
            row_id, timestamp = 0, ""
        self.entries.append(Entry(next(self.serials), row_id, agent_name, text, timestamp))

    def get_messages(self):
        return [make_message(entry.agent_name, entry.text) for entry in self.entries]

    def make_content(self):
        is_repeat = self.repeats_texts and self.rng.random() < 0.5
        return "ok" if is_repeat else f"text {next(self.serials)}"

    def delete_entries(self, entries):
        for entry in entries:
            self.execute("DELETE FROM messages WHERE id = ?", entry.id)
        self.entries = [entry for entry in self.entries if entry not in entries]

    def post(self):
        self.add_entry(self.rng.choice(["User", "Writer"]), self.make_content(), self.now)

    def post_burst(self):
        for _ in range(self.rng.choice(SIZES)):
            self.post()

    def post_to_other_conversation(self):
        self.execute("INSERT INTO messages VALUES (NULL, 'other', 'A', 'x', '')")

    def clear_other_conversation(self):
        self.execute("DELETE FROM messages WHERE channel = 'other'")

    def import_old(self):
        for _ in range(self.rng.randint(1, 5)):
            self.add_entry("User", self.make_content(), 1_000_000_000 + next(self.serials))

    def clear(self):
        self.delete_entries(self.entries)

    def repost_prefix(self):
        prefix = self.entries[:-1][: self.rng.randint(1, 8)]
        self.clear()
        for entry in prefix:
            self.add_entry(entry.agent_name, entry.text, self.now)

    def delete_oldest(self):
        self.delete_entries(self.entries[: -self.rng.choice(SIZES[1:])])

    def remove_newest(self):
        self.delete_entries(self.entries[-self.rng.choice([1, 1, 2, 3, 4, 17]) :])

    def remove_one(self):
        self.delete_entries(self.rng.sample(self.entries, min(1, len(self.entries))))

    def edit_entries(self):
        count = min(self.rng.choice([1, 1, 2, 999]), len(self.entries))
        for index in self.rng.sample(range(len(self.entries)), count):
            text = f"redacted {next(self.serials)}"
            entry = self.entries[index] = self.entries[index]._replace(text=text)
            self.execute("UPDATE messages SET content = ? WHERE id = ?", text, entry.id)

    def get_actions(self):
        common = [self.post] * 6 + [
            self.post_to_other_conversation,
            self.post_burst,
            self.import_old,
        ]
        rare = [
            self.clear,
            self.repost_prefix,
            self.delete_oldest,
            self.remove_newest,
            self.remove_one,
            self.edit_entries,
        ]
        return [*common, *rare, self.clear_other_conversation]

    def apply_actions(self):
        if self.rng.random() < 0.25:  # An idle period lets the follower see no change for a second.
            self.now += self.rng.choice([0.9, 1.1])
            return
        for _ in range(self.rng.choice([0, 1, 1, 2, 3])):
            action = self.rng.choice(self.get_actions())
            self.actions.append(action.__name__)
            action()
            self.now += self.rng.choice([0, self.interval])

    def start_following(self):
        self.before = self.polled = list(self.entries)
        self.history = set(self.before)
        self.changes, self.actions = [], []
        self.changed_at = self.polled_at = self.now
        self.is_settled = False

    def record_poll(self):
        """Note what the follower reads now, and whether it had seen no change for a second."""
        self.is_settled = self.polled_at >= self.changed_at + 1
        self.before = self.polled
        self.polled = list(self.entries)
        self.polled_at = self.now
        self.history.update(self.before)
        self.changes, self.actions = self.actions, []
        if self.polled != self.before:
            self.changed_at = self.now

    def __str__(self):
        return f"seed {self.seed}, poll {self.polls}, after {self.changes}"


class ContractSimulation(Simulation):
    """A conversation that only `post` and `clear` ever change."""

    def start_new_round(self):
        self.clear()
        for _ in range(self.rng.randint(1, 3)):
            self.post()

    def repost_with_other_conversation(self):
        """Clear both, and post the same messages, with the other's taking the ids in between."""
        reposted = self.entries[: self.rng.choice(SIZES)]
        self.clear()
        self.clear_other_conversation()
        for entry in reposted:
            self.add_entry(entry.agent_name, entry.text, self.now)
            self.post_to_other_conversation()

    def get_actions(self):
        rounds = [
            self.clear,
            self.start_new_round,
            self.repost_prefix,
            self.repost_with_other_conversation,
        ]
        return (
            [self.post] * 4
            + rounds
            + [self.post_burst, self.post_to_other_conversation, self.clear_other_conversation]
        )


class Logging(channels.SqliteChannel):
    def messages(self):
        return super().messages()


class Uppercasing(channels.SqliteChannel):
    def messages(self):
        return [
            make_message(each["agent_name"], each["content"].upper()) for each in super().messages()
        ]


@pytest.fixture
def simulations(store, db, monkeypatch):
    """A generator of simulations and their channels, which calls `check_poll` for each poll.

    A poll is all the reads that a follower makes before it sleeps or yields a message.
    """
    read_rows = channels._read_rows

    def generate_simulations(simulation_class, check_poll):
        def sleep(seconds):
            simulation.now += seconds
            simulation.apply_actions()
            simulation.has_paused = True

        def read(*arguments):
            if simulation.has_paused and threading.current_thread() is threading.main_thread():
                check_poll(simulation)
                simulation.has_paused = False
                simulation.polls += 1
                if simulation.polls >= POLLS:
                    raise Finished
                simulation.record_poll()
            return read_rows(*arguments)

        clock = SimpleNamespace(monotonic=lambda: simulation.now, sleep=sleep, time=time.time)
        for seed in SEEDS:
            simulation = simulation_class(seed, connection)
            simulation.seed = seed
            simulation.polls = 0
            simulation.has_paused = False
            simulation.start_following()
            if not simulation.has_ids:
                channel.messages = simulation.get_messages
            monkeypatch.setattr(channels, "time", clock)
            monkeypatch.setattr(channels, "_read_rows", read)
            yield simulation, channel

    with ExitStack() as stack:
        channel, connection = ListChannel([]), None
        if store != "no ids":
            subclasses = {"logging": Logging, "uppercasing": Uppercasing}
            channel_class = subclasses.get(store, channels.SqliteChannel)
            channel = stack.enter_context(channel_class(db))
            connection = stack.enter_context(closing(sqlite3.connect(db, isolation_level=None)))
            connection.execute("PRAGMA synchronous = OFF")
        if store == "server":
            url = stack.enter_context(run_server(channels.make_server(db, **ANY_PORT))).url
            channel = stack.enter_context(channels.HttpChannel(url + "/channels/default", AUTH))
        yield generate_simulations
        monkeypatch.setattr(channels, "time", time)


def follow_all(simulations, simulation_class, check_poll):
    """Follow each simulation, and pass each poll's missed and repeated messages to `check_poll`."""
    received = []

    def compare_poll(simulation):
        start = len(simulation.polled) - len(received)
        expected = [(entry.agent_name, entry.text) for entry in simulation.polled[start:]]
        assert received == expected, str(simulation)
        old_count = len(simulation.polled) - len(get_new_entries(simulation))
        check_poll(
            simulation,
            missed=simulation.polled[old_count:start],
            repeated=simulation.polled[start:old_count],
        )
        received.clear()

    for simulation, channel in simulations(simulation_class, compare_poll):
        with suppress(Finished):
            for message in channel.follow(after=len(simulation.entries)):
                received.append((message["agent_name"], message["content"].lower()))
                simulation.has_paused = True
                # Simulate a busy consumer, while the conversation changes.
                if simulation.rng.random() < 0.02:
                    simulation.now += simulation.rng.choice([0, 90])
                    simulation.apply_actions()


def wait_on_all(simulations, simulation_class, check_poll):
    """Wait for the Writer repeatedly. Call `check_poll` with each poll's result, if it has one."""
    result_count = 0
    for simulation, channel in simulations(
        simulation_class, lambda simulation: check_poll(simulation, None)
    ):
        with suppress(Finished):
            while True:
                simulation.start_following()
                message = channel.wait("Writer", after=len(simulation.entries))
                check_poll(simulation, message["content"].lower())
                result_count += 1
    assert result_count > len(SEEDS)


def get_new_entries(simulation):
    old = {entry.serial for entry in simulation.before}
    return [entry for entry in simulation.polled if entry.serial not in old]


def get_new_responses(simulation):
    return [entry for entry in get_new_entries(simulation) if entry.agent_name == "Writer"]


def is_first_response(simulation, text):
    return text == next((entry.text for entry in get_new_responses(simulation)), None)


# --- Only posts and clears ---

EVERY_STORE = pytest.mark.parametrize(
    "store", ["file", "server", "no ids", "logging", "uppercasing"]
)


def repeats_previous_round(simulation, skipped):
    """Return whether this is the one exception, where ids and timestamps cannot show a clear."""
    if get_new_entries(simulation) != simulation.polled or not simulation.before:
        return False
    old = [entry[1:] for entry in simulation.before]  # This is all that a follower can see.
    reposted = [entry[1:] for entry in skipped if entry[1:] in old]
    return old[-1] in reposted or len(reposted) > 8


@EVERY_STORE
def test_follow_is_exact_with_only_post_and_clear(simulations):
    def check_poll(simulation, missed, repeated):
        assert not repeated, str(simulation)
        assert not missed or repeats_previous_round(simulation, missed), str(simulation)

    follow_all(simulations, ContractSimulation, check_poll)


@EVERY_STORE
def test_wait_is_exact_with_only_post_and_clear(simulations):
    def check_poll(simulation, text):
        if not is_first_response(simulation, text):
            skipped = simulation.polled[: len(simulation.before)]
            assert repeats_previous_round(simulation, skipped), str(simulation)
            new_texts = [entry.text for entry in get_new_responses(simulation)]
            assert text in [None, *new_texts], str(simulation)

    wait_on_all(simulations, ContractSimulation, check_poll)


# --- Edits, deletions and imports too ---

PLAIN_STORES = pytest.mark.parametrize("store", ["file", "server", "no ids"])


def has_duplicate(entry, simulation):
    """Return whether an earlier message looked the same in every field that a follower can see."""
    return entry[1:] in [old[1:] for old in simulation.history]


def get_max_repeats(simulation):
    """Return how many old messages `follow` may repeat."""
    retained = simulation.polled[: len(simulation.polled) - len(get_new_entries(simulation))]
    if retained[-3:] == simulation.before[-3:] and len({entry[1:] for entry in retained[-3:]}) == 3:
        return 0 if simulation.has_ids or not simulation.repeats_texts else 16
    if simulation.has_ids:  # It may go back as far as the start of the newest second.
        timestamps = [entry.created_at for entry in simulation.before]
        ambiguous = (max(timestamps), timestamps[-1]) if timestamps else ()
        newest = [index for index, entry in enumerate(retained) if entry.created_at in ambiguous]
        return len(retained) - min(newest, default=len(retained))
    sequences = zip(simulation.before, simulation.before[1:], simulation.before[2:], strict=False)
    sequences = {each for each in sequences if len({entry[1:] for entry in each}) == 3}
    ends = [
        end for end in range(9, len(retained) + 1) if tuple(retained[end - 3 : end]) in sequences
    ]
    # With no more than eight unedited messages up to the match, it is treated as a repost.
    ends = [end for end in ends[-1:] if len(set(retained[:end]) & set(simulation.before)) > 8]
    # Where texts repeat, the match may be confused with an earlier, equal one.
    return len(retained) - max(ends, default=0) + 16 * simulation.repeats_texts


@PLAIN_STORES
def test_follow_is_exact_once_settled_and_otherwise_repeats(simulations, store):
    totals = {"new": 0, "missed": 0, "exact": 0}

    def check_poll(simulation, missed, repeated):
        if simulation.has_ids and simulation.is_settled:
            assert missed == repeated == [], str(simulation)
            totals["exact"] += simulation.before != simulation.polled
        assert len(repeated) <= get_max_repeats(simulation), str(simulation)
        assert not missed or has_duplicate(missed[-1], simulation), str(simulation)
        totals["new"] += len(get_new_entries(simulation))
        totals["missed"] += len(missed)

    follow_all(simulations, Simulation, check_poll)
    assert totals["missed"] < totals["new"] / 100, totals
    assert store == "no ids" or totals["exact"] > len(SEEDS), totals


@PLAIN_STORES
def test_wait_is_exact_once_settled_and_otherwise_returns_old_message(simulations):
    def could_be_an_edit(entry, simulation):
        """Return whether this replaced its agent's message within a second, with no clear."""
        keys = [(old.id, old.agent_name, old.created_at) for old in simulation.before]
        no_clear = (
            simulation.polled[0] not in get_new_entries(simulation)
            or "import_old" in simulation.changes
        )
        has_same_key = (entry.id, entry.agent_name, entry.created_at) in keys
        return simulation.has_ids and no_clear and has_same_key

    def check_poll(simulation, text):
        if is_first_response(simulation, text):
            return
        assert not (simulation.has_ids and simulation.is_settled), str(simulation)
        old_contents = [
            entry.text for entry in simulation.polled if entry not in get_new_entries(simulation)
        ]
        if text in old_contents and get_max_repeats(simulation):
            return
        new_texts = [entry.text for entry in get_new_responses(simulation)]
        assert text in [None, *new_texts], str(simulation)
        if not any(has_duplicate(new, simulation) for new in get_new_entries(simulation)):
            skipped = itertools.takewhile(
                lambda entry: entry.text != text, get_new_responses(simulation)
            )
            assert all(could_be_an_edit(entry, simulation) for entry in skipped), str(simulation)

    wait_on_all(simulations, Simulation, check_poll)
