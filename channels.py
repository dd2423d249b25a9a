"""A shared conversation for LLM agents, stored in SQLite or reached over HTTP.

A channel is one conversation. An agent takes a turn by calling `messages` and then `post`.
Every channel follows this contract:

1. When `post` returns, the message is stored exactly once. Equal messages are all kept.
2. `messages` returns the complete conversation, oldest first. A new conversation is empty.
3. A message has exactly two keys, `agent_name` and `content`, and both values are strings.
4. Strings are returned unchanged, and a str Enum is stored as its value. Other values use `str()`.
5. A string that is not encodable as UTF-8 raises ValueError, and nothing is stored.
6. The result of `messages` belongs to the caller: mutating it changes nothing else.
7. Channels on one conversation share its messages, and see none from another conversation.
8. Threads may use a conversation concurrently, through one channel or through several.
9. `clear`, if the channel implements it, empties this conversation and no other.
10. `close`, which `with` calls, keeps the messages and is idempotent. Later use raises.

You may delete any section of this file on which no remaining section depends.

    Section        Public names                    Depends on
    Contract       `Channel`, `Message`            nothing
    SQLite         `SqliteChannel`                 Contract
    HTTP           `HttpChannel` and its errors    Contract
    Server         `make_server`                   the three sections above
    Command line   `main`                          the four sections above
"""

# Modules that are slow to import, or missing from small Python builds, are imported where used.
import errno
import io
import json
import os
import re
import sys
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import UserDict, deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar, copy_context
from copy import copy
from functools import cache, lru_cache, partial
from itertools import starmap
from operator import add, call, itemgetter
from types import MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any, Final, Literal, NamedTuple, Self, TypedDict

_ = t"channels.py needs Python 3.14 or later."  # Older versions print this line as a syntax error.
__version__ = "0.6.0"

# --- Contract ---

__all__ = ["Channel", "Message"]

if TYPE_CHECKING:
    from concurrent.futures import Executor


class Message(TypedDict):
    """One message: the name of the agent that posted it, and its content."""

    agent_name: str
    content: str


type _Messages = list[Message] | Any  # `Any` lets an override declare a list of plain dicts.
type _Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class Channel(ABC):
    """One conversation. A subclass implements `post` and `messages`, and inherits the rest.

    A subclass of a built-in channel should call `super().post()` and `super().messages()`. The
    other methods then use its overrides, except for `conn` and `backup`.
    """

    # Names that start with `_channel_` are private to this module, and cannot collide with those of
    # a subclass. They have defaults here, because a subclass need not call `super().__init__()`.
    _channel_is_closed = False
    _channel_is_local = False  # If true, the read hook is cheap enough for an additional read.

    if TYPE_CHECKING:  # Only the built-in channels have this read hook.

        def _channel_read_rows(self, agent_name: str | None, limit: int) -> "_Rows": ...

    @abstractmethod
    def post(self, agent_name: str, content: str) -> None:
        """Append a message from `agent_name` with `content`, and return once it is stored."""

    @abstractmethod
    def messages(self) -> _Messages:
        """Return a new list of every message, oldest first."""

    def clear(self) -> None:
        """Delete every message. Raises NotImplementedError unless a subclass overrides it."""
        raise NotImplementedError(f"{type(self).__name__} does not implement clear()")

    def close(self) -> None:
        """Close the channel and end any `follow` or `wait`. An override must call `super()`."""
        self._channel_is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def post_many(self, messages: Iterable[Mapping[str, object]]) -> None:
        """Post the `agent_name` and `content` of each mapping in `messages`, in order.

        Raises ValueError, and posts nothing, if any item is invalid. If a post fails for another
        reason, the earlier items remain stored, and a note on the exception gives their count.
        """
        pairs = _validate_messages(messages)
        for index, pair in enumerate(pairs):
            try:
                self.post(*pair)
            except BaseException as error:
                error.add_note(f"the first {index} of {len(pairs)} messages were stored")
                raise

    def fetch_messages(
        self, agent_name: str | None = None, limit: int | None = None
    ) -> list[dict[str, Any]]:
        """Return the latest `limit` messages of `agent_name`, oldest first. None means all.

        Each result has the keys `id`, `agent_name`, `content` and `created_at`. The id and the
        timestamp are None if the store does not record them, or if an override of `messages`
        returns anything but the stored messages.
        """
        rows = _read_rows(self, *_validate_filters(agent_name, limit))
        return [
            {"id": row_id, "agent_name": name, "content": content, "created_at": created_at}
            for row_id, name, content, created_at in rows
        ]

    def follow(self, after: int = 0, timeout: float | None = None) -> Iterator[Message]:
        """Skip the first `after` messages, and yield the rest and then each new one.

        Iteration ends when the channel is closed, or after `timeout` seconds with no new message.

        After a `clear`, it yields the new conversation from the start. It misses a clear only if,
        by the next poll, the new conversation has repeated the last message or more than eight
        earlier ones, and no id or timestamp distinguishes them.

        It recognizes edits and deletions in a store with ids, once no message has arrived for a
        second. It treats any ambiguous change as a clear, and so repeats messages. It can miss a
        deleted message that is reposted unchanged, or imported again with its old timestamp.

        An error in the first read is raised immediately. A later transient error is retried for
        60 seconds, or until `timeout` if that is sooner.
        """

        def generate_messages() -> Iterator[Message]:
            _check_not_closed(self)
            yield from _generate_messages(follower, timeout)

        follower = _Follower(self, after, "repeat")
        # A generator runs nothing before its first `next`, and would miss a clear until then.
        follower.set_first_read(_read_rows(self))
        return generate_messages()

    async def afollow(self, after: int = 0, timeout: float | None = None) -> AsyncIterator[Message]:
        """Yield the same messages as `follow`, for `async for`.

        Reads run in a thread pool, and no thread is occupied between them. The first read, to which
        `after` applies, happens when the `async for` starts.
        """
        import asyncio

        _check_not_closed(self)
        polls = _generate_polls(_Follower(self, after, "repeat"), timeout)
        # An override of `messages` sees the context variables of the calling task.
        poll = partial(copy_context().run, lambda: next(polls, None))
        # In the loop's default executor, stalled reads would block every `asyncio.to_thread` call.
        executor = _get_read_executor(os.getpid())

        while (rows := await asyncio.wrap_future(executor.submit(poll))) is not None:
            for message in _convert_to_messages(rows):
                yield message
            if not rows:
                await asyncio.sleep(_POLL_INTERVAL)

    def wait(self, agent_name: str, *, after: int, timeout: float | None = None) -> Message:
        """Skip the first `after` messages, and block until there is one from `agent_name`.

        That agent's next message need not be a response to yours. To match them, put a request id
        in the agent names: post as "User/<id>", and wait for "Writer/<id>" with `after=0`.

        Raises TimeoutError after `timeout` seconds in total. A read in progress finishes first, so
        a stalled server can delay this. Raises RuntimeError if the channel is closed meanwhile.

        Changes and errors are handled as in `follow`, so an edit that resembles a clear can return
        an old message. If the change cannot be a clear, it skips a message whose content alone
        has changed. It can miss a clear if a server's store is a subclass that changes `messages`.
        """
        agent_name = _convert_to_str(agent_name)
        follower = _Follower(self, after, "skip", agent_name)
        if message := next(_generate_messages(follower, timeout), None):
            return message

        if self._channel_is_closed:
            raise RuntimeError(f"the channel was closed before a message from {agent_name!r}")
        # The repr of another class may include a password, or every message.
        description = repr(self) if _is_built_in(self, self.__repr__) else type(self).__name__
        raise TimeoutError(
            f"no message from {agent_name!r} in {timeout} s on {description}, "
            f"with after={after} and a message count of {len(follower.previous_rows)}"
        )


_NO_LIMIT = sys.maxsize


def _convert_to_str(value: object) -> str:
    """Apply rule 4. For a member of a str Enum, `str()` would return the label, not the value."""
    return str.__str__(value) if isinstance(value, str) else str(value)


def _validate_text(value: object, parameter: str) -> str:
    """Return `value` as a string that is encodable as UTF-8 (rules 4 and 5)."""
    text = _convert_to_str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{parameter} is not encodable as UTF-8 at index {error.start}") from None
    return text


def _validate_message(agent_name: object, content: object) -> tuple[str, str]:
    return _validate_text(agent_name, "agent_name"), _validate_text(content, "content")


def _validate_messages(messages: Iterable[Mapping[str, object]]) -> list[tuple[str, str]]:
    """Return the `agent_name` and `content` of each item of `messages`."""
    pairs = []
    for index, message in enumerate(messages):
        try:
            pairs.append(_validate_message(message["agent_name"], message["content"]))
        except (LookupError, TypeError) as error:
            raise ValueError(f"messages[{index}] needs the keys agent_name and content") from error
    return pairs


def _validate_count(value: object, parameter: str) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{parameter} must be an int >= 0, got {value!r}")
    return min(value, _NO_LIMIT)


def _validate_filters(agent_name: object, limit: object) -> tuple[str | None, int]:
    limit = _NO_LIMIT if limit is None else _validate_count(limit, "limit")
    return None if agent_name is None else _convert_to_str(agent_name), limit


def _check_not_closed(channel: Channel) -> None:
    if channel._channel_is_closed:
        channel.messages()  # This raises the channel's own error, if it has one.
        raise RuntimeError("the channel is closed")


# Internally a message is a row: a tuple of id, agent_name, content and created_at. A list of rows
# is never mutated, so caches and followers share it. Callers receive new dicts (rule 6).
#
# A built-in channel implements one read hook, `_channel_read_rows(agent_name, limit)`, which can
# return ids and read only the latest rows. A subclass may hide messages in `messages` or redact
# them in `post`, so a shortcut such as this hook is used only if `_is_built_in` finds no override.

type _Row = tuple[int | None, str, str, str | None]
type _Rows = list[_Row]
_ID: Final = 0
_AGENT_NAME: Final = 1
_CONTENT: Final = 2
_CREATED_AT: Final = 3

_built_in_methods: set[object] = set()
# While an override of `messages` runs, this receives the rows that `super().messages()` reads.
_capture: ContextVar[SimpleNamespace | None] = ContextVar("capture", default=None)


class _View(list[_Row]):
    """The rows, without ids, that an override of `messages` returns in place of the stored rows."""

    def __init__(self, rows: _Rows, stored_rows: _Rows | None = None) -> None:
        super().__init__(rows)
        self.stored_rows = stored_rows  # They may be unknown, as for an override on a server.


def _register_built_in[T](method: T) -> T:
    _built_in_methods.add(method)
    return method


def _is_built_in(channel: Channel, method: object) -> bool:
    """Return whether `method` of `channel` is registered, and neither overridden nor patched."""
    if type(method) is not MethodType:  # A tracer's proxy object would satisfy `isinstance`.
        return False
    return method.__self__ is channel and method.__func__ in _built_in_methods


def _read_rows(channel: Channel, agent_name: str | None = None, limit: int = _NO_LIMIT) -> _Rows:
    """Return the latest `limit` rows of `agent_name` in any channel, with ids if possible."""
    if _is_built_in(channel, channel.messages):
        return channel._channel_read_rows(agent_name, limit)

    capture = SimpleNamespace(channel=channel, rows=None)
    with _capture.set(capture):
        rows = _convert_to_rows(channel.messages())

    stored_rows = capture.rows
    if stored_rows is None and channel._channel_is_local:
        # The override may have used SQL. Reading more rows than it returned shows whether it
        # returned them all. Each limit has a cache entry, so the limit is a power of two.
        stored_rows = channel._channel_read_rows(None, 2 ** len(rows).bit_length())

    if stored_rows is not None and rows == _remove_ids(stored_rows):
        rows = stored_rows  # The override changed nothing, so the ids apply.
    elif hasattr(channel, "_channel_read_rows"):
        rows = _View(rows, capture.rows)
    return _filter_rows(rows, agent_name, limit)


def _read_stored_messages(channel: Channel) -> list[Message]:
    """Implement `messages` with the read hook, and pass the rows to an enclosing `_read_rows`."""
    rows = channel._channel_read_rows(None, _NO_LIMIT)
    capture = _capture.get()
    if capture and capture.channel is channel:
        capture.rows = rows
    return _convert_to_messages(rows)


def _filter_rows(rows: _Rows, agent_name: str | None, limit: int = _NO_LIMIT) -> _Rows:
    """Return the last `limit` rows of `agent_name`, or of every agent if that is None."""
    if agent_name is not None:
        rows = [row for row in rows if row[_AGENT_NAME] == agent_name]
    return rows[len(rows) - limit :] if limit < len(rows) else rows


def _convert_to_rows(messages: Iterable[Message]) -> _Rows:
    pairs = map(itemgetter("agent_name", "content"), messages)
    return [(None, _convert_to_str(name), _convert_to_str(text), None) for name, text in pairs]


def _convert_to_messages(rows: _Rows) -> list[Message]:
    return [{"agent_name": agent_name, "content": content} for _, agent_name, content, _ in rows]


def _remove_ids(rows: _Rows) -> _Rows:
    if isinstance(rows, _View):  # A follower would otherwise rebuild a view at every poll.
        return rows
    return [(None, agent_name, content, None) for _, agent_name, content, _ in rows]


# `follow` and `wait` poll the conversation, and compare each read with the previous one:
#
# 1. If the last previous row is retained, the rows after it are new.
# 2. Otherwise, if the change could be a clear, every row is new.
# 3. Otherwise the rows after the retained ones are new.
#
# In the examples each letter is a row, and a capital is one that the previous read lacked:
#
#     Step   Change       Condition                       New rows
#     1      abc -> bcD                                   D
#     2      abc -> XY                                    X and Y
#     2      abc -> abX   a could have been reposted      a, b and X
#     3      abc -> abX   a is from an earlier second     X
#
# A count could not record the position, because rows can be deleted. Nor could an id, because
# SQLite reuses the ids of deleted rows. Timestamps are whole seconds, so for one second a new row
# can have both the id and the timestamp of a deleted one. One second after its first read, or after
# the last new row that it saw, a follower is settled: an id and a timestamp then identify a row,
# so an edited row counts as retained.

# In step 3, X may be a new message or an edit of c. `follow` returns it, at the risk of a repeat.
# `wait` skips it if only its content differs from c, because an old response is the worse result.
type _Policy = Literal["repeat", "skip"]

_TIMESTAMP_RESOLUTION = 1  # Posts at 10:00:00.1 and 10:00:00.9 have the same timestamp.
_SHORT_MATCH = 3  # In `abcde -> aXcde`, cde is too long for a coincidence, so X is an edit.
_LONG_MATCH = 16  # Without ids, a short match can be ambiguous, as abc is in `abcdabce`.
_MAX_REPOSTED_ROWS = 8  # `abcdefghij -> abcdefgh` could be a repost. With i too, it is a deletion.
_TAIL_LENGTHS = (4, 128, 4096)  # For `abc -> abcD`, four rows hold a short match and the new row.

_POLL_INTERVAL = 0.075
_MAX_POLL_INTERVAL = 10
_IDLE_RATIO = 9  # If polls take 0.1 s, the interval is 0.9 s, so a follower uses 10% of a core.
_RETRY_INTERVAL = 0.5
_RETRY_TIMEOUT = 60
_MAX_READ_THREADS = 32


class _Follower:
    """The position of one `follow` or `wait` call in a conversation."""

    def __init__(
        self, channel: Channel, after: int, policy: _Policy, agent_name: str | None = None
    ) -> None:
        self.channel = channel
        self.previous_rows: _Rows = []
        self.has_read = False
        self._next_index = _validate_count(after, "after")  # It may be past the last row.
        self._policy: _Policy = policy
        self._agent_name = agent_name
        self._settles_at = 0.0
        self._is_settled = False

    def set_first_read(self, rows: _Rows) -> None:
        """Apply `after` to `rows`, which the caller has read, instead of to the first poll."""
        self.previous_rows = rows[: self._next_index]
        if isinstance(rows, _View):  # Slicing a view gives a plain list.
            self.previous_rows = _View(self.previous_rows, rows.stored_rows)
        self.has_read = True
        self._settles_at = _compute_deadline(_TIMESTAMP_RESOLUTION)

    def read_new_rows(self) -> _Rows:
        """Read the conversation once, and return the new rows of `agent_name`, or of any agent."""
        started_at = time.monotonic()
        rows = _extend_rows(self.channel, self.previous_rows) or _read_rows(self.channel)
        old_count = _count_old_rows(self.previous_rows, rows, self._is_settled, self._policy)

        if old_count < len(self.previous_rows):  # Rows were deleted, so the position moves back.
            self._next_index = old_count
        new_rows = rows[self._next_index :]
        self._next_index = max(self._next_index, len(rows))
        self.previous_rows = rows
        self.has_read = True

        if len(rows) > old_count:
            self._settles_at = _compute_deadline(_TIMESTAMP_RESOLUTION)
        self._is_settled = started_at >= self._settles_at
        return _filter_rows(new_rows, self._agent_name)


def _generate_messages(follower: _Follower, timeout: float | None) -> Iterator[Message]:
    for rows in _generate_polls(follower, timeout):
        yield from _convert_to_messages(rows)
        if not rows:
            time.sleep(_POLL_INTERVAL)


def _generate_polls(follower: _Follower, timeout: float | None) -> Iterator[_Rows]:
    """Yield the new rows of each poll, until there are none for `timeout` seconds.

    This never sleeps, so that async code can use it. It yields [] to request a `_POLL_INTERVAL`.
    """
    channel = follower.channel
    deadline = _compute_deadline(timeout)
    retry_deadline = None
    previous_duration = 0.0
    is_extra_poll = False

    while not channel._channel_is_closed:
        started_at = time.monotonic()
        try:
            new_rows = follower.read_new_rows()
        except Exception as error:
            if channel._channel_is_closed:
                return  # Another thread closed the channel during the read.
            # An error class declares itself worth retrying with this attribute.
            if not (follower.has_read and getattr(error, "_is_transient", False)):
                raise
            retry_deadline = retry_deadline or _compute_deadline(_RETRY_TIMEOUT)
            if time.monotonic() >= min(deadline, retry_deadline):
                raise
            yield from _request_sleeps(channel, min(_compute_deadline(_RETRY_INTERVAL), deadline))
            continue
        retry_deadline = None

        # One slow poll may be due to lock contention, so only two in sequence cause a backoff.
        duration = time.monotonic() - started_at
        backoff = min(duration, previous_duration) * _IDLE_RATIO
        next_poll_at = _compute_deadline(min(backoff, _MAX_POLL_INTERVAL))
        previous_duration = duration

        if new_rows:
            yield new_rows
            deadline = _compute_deadline(timeout)
        elif time.monotonic() >= deadline:
            return

        # After new rows, poll once more without sleeping, to see the caller's response before
        # anyone clears it. An identical next task would otherwise look old. Never sleeping in a
        # busy conversation would occupy a core.
        is_extra_poll = bool(new_rows) and not is_extra_poll
        if not is_extra_poll:
            yield from _request_sleeps(channel, min(next_poll_at, deadline))


def _request_sleeps(channel: Channel, deadline: float) -> Iterator[_Rows]:
    """Yield [] once, and then until `deadline`. Short sleeps let `close` end the wait early."""
    yield []
    while time.monotonic() < deadline and not channel._channel_is_closed:
        yield []


def _extend_rows(channel: Channel, previous_rows: _Rows) -> _Rows | None:
    """Read only the conversation's tail, and append the rows that follow `previous_rows`.

    Returns None if a full read is needed: there are no ids, or the last rows are not in the tail.
    """
    last_rows = previous_rows[-_SHORT_MATCH:]
    if not (last_rows and last_rows[-1][_ID] and _is_built_in(channel, channel.messages)):
        return None

    for tail_length in _TAIL_LENGTHS:
        tail = _read_rows(channel, None, tail_length)
        if end := _index_sequences(tail, _SHORT_MATCH).get(tuple(last_rows)):
            rows = previous_rows + tail[end:] if tail[end:] else previous_rows
            # A full read at each doubling of the length frees rows that have been deleted since.
            return rows if len(rows).bit_length() == len(previous_rows).bit_length() else None
        if len(tail) < tail_length:  # The tail is the complete conversation.
            break
    return None


def _count_old_rows(previous_rows: _Rows, rows: _Rows, is_settled: bool, policy: _Policy) -> int:
    """Return the index of the first new row in `rows`. Either read may be a view."""
    match_rows = partial(_match_rows, is_settled=is_settled, policy=policy)
    if not (isinstance(previous_rows, _View) or isinstance(rows, _View)):
        return match_rows(previous_rows, rows, may_be_clear=True)

    # A view that ends with a reminder r changes as `abr -> abCr`, which resembles a clear. So the
    # stored rows, `ab -> abC`, decide whether it is one.
    previous_stored_rows = getattr(previous_rows, "stored_rows", previous_rows)
    stored_rows = getattr(rows, "stored_rows", rows)
    if previous_stored_rows and stored_rows is not None:  # An empty store cannot show a clear.
        stored_count = match_rows(previous_stored_rows, stored_rows, may_be_clear=True)
        if stored_count == 0:  # `ab -> X` is a clear.
            return 0

    # If the stored rows are unknown, `follow` assumes a clear where it can, and `wait` does not.
    may_be_clear = None in (previous_stored_rows, stored_rows) and policy == "repeat"
    return match_rows(_remove_ids(previous_rows), _remove_ids(rows), may_be_clear=may_be_clear)


def _match_rows(
    previous_rows: _Rows, rows: _Rows, *, is_settled: bool, policy: _Policy, may_be_clear: bool
) -> int:
    """Apply the follower's three steps, and return the index of the first new row in `rows`."""
    if rows is previous_rows:  # `abc -> abc`: this makes an idle poll O(1).
        return len(rows)
    rows = rows[: len(previous_rows)]  # `abc -> abcD`: any row beyond the old length is new.
    if rows == previous_rows:
        return len(rows)

    # Step 1, `abc -> bcD`: the last previous row is retained.
    ambiguous_timestamps = _find_ambiguous_timestamps(previous_rows, is_settled)
    retained_count, is_last_retained = _match_keys(
        _make_keys(previous_rows, ambiguous_timestamps), _make_keys(rows, ambiguous_timestamps)
    )
    if is_last_retained:
        return retained_count

    # Step 2, `abc -> XY` or `abc -> abX`: no row is retained, or the first could be a repost.
    if may_be_clear and (retained_count == 0 or rows[0][_CREATED_AT] in ambiguous_timestamps):
        previous_set = set(previous_rows)
        equal_count = sum(row in previous_set for row in rows[:retained_count])
        return retained_count if equal_count > _MAX_REPOSTED_ROWS else 0

    # Step 3, `abc -> abX` where a is from an earlier second, and so is not a repost.
    if policy == "repeat":
        return retained_count
    # X is skipped if it could be an edit, because it has the id, agent and timestamp of c.
    edited_count = _count_retained(_remove_content(previous_rows), _remove_content(rows))
    return max(retained_count, edited_count)


def _find_ambiguous_timestamps(previous_rows: _Rows, is_settled: bool) -> set[str | None]:
    """Return the timestamps that a new row could share with a previous one. None always is one."""
    if is_settled:
        return {None}
    # An imported row keeps its timestamp, so the last row need not have the latest one.
    timestamps = [row[_CREATED_AT] or "" for row in previous_rows]
    return {None, timestamps[-1], max(timestamps)}


def _make_keys(rows: _Rows, ambiguous_timestamps: set[str | None]) -> list[object]:
    """Identify each row by its id and timestamp, which an edit keeps, or else by all its fields."""
    return [
        row if row[_CREATED_AT] in ambiguous_timestamps else (row[_ID], row[_CREATED_AT])
        for row in rows
    ]


def _match_keys(old_keys: list[object], new_keys: list[object]) -> tuple[int, bool]:
    """Return how many leading `new_keys` are retained, and whether the last of `old_keys` is."""
    # `abcdefg -> aXcdegH`: skip to the end of the latest consecutive match, cde, past the edit X.
    skipped_count = 0
    for length in _LONG_MATCH, _SHORT_MATCH:
        old_ends = _index_sequences(old_keys, length)
        new_ends = _index_sequences(new_keys[: len(old_keys)], length)
        matches = [(old_ends[keys], new_ends[keys]) for keys in old_ends.keys() & new_ends]
        old_end, new_end = max(matches, default=(0, 0))
        old_keys = old_keys[old_end:]
        new_keys = new_keys[new_end:]
        skipped_count += new_end

    # That leaves `fg -> gH`. The last old key is retained if omitting it lowers the count.
    retained_count = _count_retained(old_keys, new_keys)
    is_last_retained = not old_keys or retained_count > _count_retained(old_keys[:-1], new_keys)
    return skipped_count + retained_count, is_last_retained


def _index_sequences[T](keys: list[T], length: int) -> dict[object, int]:
    """Map each sequence of `length` consecutive `keys` to the last index at which it ends."""
    ends: dict[object, int] = {}
    for end in range(length, len(keys) + 1):
        sequence = tuple(keys[end - length : end])
        # A short sequence with a duplicate, such as "ok, ok, ok", can match by coincidence.
        if length == _LONG_MATCH or len(set(sequence)) == length:
            ends[sequence] = end
    return ends


def _count_retained(old_keys: Iterable[object], new_keys: Iterable[object]) -> int:
    """Count the leading `new_keys` that occur in order in `old_keys`: 2 for `abcd -> acXd`."""
    unmatched = iter(old_keys)  # Each `in` resumes at the last match, and a miss exhausts this.
    return sum(key in unmatched for key in new_keys)


def _remove_content(rows: _Rows) -> list[object]:
    return [(row_id, agent_name, created_at) for row_id, agent_name, _, created_at in rows]


@lru_cache(maxsize=1)
def _get_read_executor(pid: int) -> "Executor":
    """Return the thread pool of `afollow`. Threads do not survive a fork, so each `pid` has one."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_MAX_READ_THREADS)


# Both channels use the remaining helpers.


class _Retry(Exception):
    """Another thread or process blocks the operation for the moment."""


def _compute_deadline(timeout: float | None) -> float:
    try:
        return float("inf") if timeout is None else time.monotonic() + timeout
    except TypeError:
        raise TypeError(f"timeout must be a number of seconds or None, got {timeout!r}") from None


def _call_with_lock[T](
    lock: threading.RLock, function: Callable[..., T], *arguments: object, timeout: float = -1
) -> T:
    """Call `function` with `lock` held, or raise _Retry if acquiring it exceeds `timeout`."""
    try:  # On Python 3.14, `with lock` can leave the lock held if KeyboardInterrupt is raised.
        if not lock.acquire(True, timeout):
            raise _Retry
        return function(*arguments)
    finally:
        try:  # `suppress` is Python code, which could be interrupted before the release.
            lock.release()
        except RuntimeError:
            pass  # The lock was not acquired.


@contextmanager
def _suppress_os_error() -> Iterator[None]:
    """Suppress any OSError except TimeoutError, which the caller's signal handler may raise."""
    try:
        yield
    except TimeoutError:
        raise
    except OSError:
        pass


# --- SQLite ---

__all__ += ["SqliteChannel"]

if TYPE_CHECKING:
    import fcntl
    from sqlite3 import Connection, Cursor
else:
    Connection = Any  # Tool frameworks evaluate public annotations, so the name must exist.
    try:  # Under `suppress`, Python 3.15 could make the import lazy, and so raise later.
        import fcntl
    except ImportError:
        pass  # Windows neither has nor needs it.


class SqliteChannel(Channel):
    """A conversation in a SQLite file, which the threads and processes of one machine can share.

    `path` is the file, which is created if it is missing, or ":memory:" for a private database.
    `name` selects one of its conversations. A user without write permission can still read.

    Raises sqlite3.OperationalError for a missing directory, a full disk, or a lock that another
    writer holds for 30 seconds. Raises sqlite3.ProgrammingError for use after `close`. Raises
    OSError if the file is a single-file bind mount, or is replaced without its WAL.
    """

    _channel_may_create = True
    _channel_is_local = True

    def __init__(self, path: _Path, name: str = "default") -> None:
        if name is None:  # As the string "None", it would merge every unnamed conversation.
            raise TypeError("name cannot be None")
        self.path = os.fsdecode(path)
        self.name = _validate_text(name, "name")
        self._channel_handle = _Handle(_get_database(self.path, self._channel_may_create))

    @_register_built_in
    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.path!r}, name={self.name!r})"

    @_register_built_in
    def post(self, agent_name: str, content: str) -> None:
        """Append a message from `agent_name` with `content`, and return once it is on disk.

        If the database was moved or deleted before the call, a new one is created. The posts that
        were only in the WAL are first saved to the old one, unless another process has begun to use
        it. If its new path cannot be found, as with Apple's build of SQLite, this raises OSError.
        So does a move or a deletion during the commit, because the message may be lost.
        """
        row = self.name, *_validate_message(agent_name, content)
        self._channel_handle.database.insert_rows([row])

    def post_many(self, messages: Iterable[Mapping[str, object]]) -> None:
        """Post the items of `messages` in one transaction, unless a subclass overrides `post`."""
        if not _is_built_in(self, self.post):
            super().post_many(messages)
            return
        rows = [(self.name, *pair) for pair in _validate_messages(messages)]
        self._channel_handle.database.insert_rows(rows)

    @_register_built_in
    def messages(self) -> _Messages:
        """Return every committed message, oldest first. Other processes do not block this."""
        if _capture.get():  # An override is running for a caller that needs the ids.
            return _read_stored_messages(self)

        rows = self._channel_call(_Connection.read_conversation, self.name)
        if rows and len(rows[0]) > 2:  # These are complete rows, and not pairs.
            return _convert_to_messages(rows)
        return [{"agent_name": agent_name, "content": content} for agent_name, content in rows]

    def clear(self) -> None:
        """Delete the messages of this conversation only, and return once that is on disk."""
        self._channel_handle.database.call_write(_Connection.delete_rows, self.name)

    def close(self) -> None:
        """Close `conn`, and also the file if nothing else in this process is using it.

        If another database has replaced this one, whose new path cannot be found, the posts that
        were only in the WAL are kept in a file whose name ends in "-wal.unsaved".
        """
        super().close()
        self._channel_handle.close()

    @property
    def conn(self) -> Connection:
        """A separate connection for your own SQL. Posts wait until you commit your changes.

        Do not fork during a transaction. In a forked child, after the files are moved, or for a
        read-only user after any write, it can raise sqlite3.Error: read this attribute again.
        """
        handle = self._channel_handle
        return self._channel_call(handle.database.get_conn, handle)  # type: ignore[no-any-return]

    @classmethod
    def list_conversations(cls, path: _Path) -> list[str]:
        """Return the names in the file at `path` (if it exists), in order of first message."""
        database = _get_database(os.fsdecode(path), may_create=False)
        return database.call_function(_Connection.list_names) if _stat_file(path) else []

    def backup(self, path: _Path) -> None:
        """Copy a snapshot of every conversation to a new file at `path`, while writers continue.

        Raises FileExistsError if `path` exists, or has a -wal, -shm or -journal file. A process
        that is killed midway leaves only temporary files, with ".part" in their names.
        """
        self._channel_handle.database.create_backup(_resolve_path(os.fsdecode(path)))

    def _channel_read_rows(self, agent_name: str | None, limit: int) -> _Rows:
        return self._channel_call(_Connection.read_rows, self.name, agent_name, limit)

    def _channel_call[T](self, function: Callable[..., T], *arguments: object) -> T:
        return self._channel_handle.database.call_function(function, *arguments)


# In write-ahead log (WAL) mode, SQLite appends each commit to FILE-wal and syncs it. A checkpoint
# later copies it into the database. The shm file, FILE-shm, is an index of the WAL that all
# processes share. Each process holds a shared lock on the database and on the shm file. A process
# that closes and finds no other lock is the last one, so it runs a checkpoint and deletes both
# extra files. After any of the three files is moved or deleted, a connection is stale: its commits
# still succeed, but into a WAL that no other process can find.
#
# A call passes through these layers, which are defined in this order:
#
#     _Handle                is one channel's reference, which keeps the database open
#     _Database              is shared by a process's channels on one file. It runs one call at a
#                            time, retries while the file is locked, and replaces a stale connection
#     _Connection            runs the SQL, and caches what it reads. It is one of these two:
#       _WritableConnection  renews its file locks, and saves its WAL if it becomes stale
#       _ReadOnlyConnection  reads without creating any file
#
# Every call starts with `revalidate_files`. A post then commits in `_Connection.insert_rows`, and
# checks the files again before it returns. A read continues in `_Connection.read_conversation`.

_BUSY_TIMEOUT = 30
_BUSY_INTERVAL = 0.005
_THREAD_TIMEOUT = 0.05
# A read-only user gets these READONLY errors while a writer initializes the shm file.
_BUSY_ERROR_PATTERN = "SQLITE_(BUSY|LOCKED|READONLY_(RECOVERY|CANTINIT|CANTLOCK))"

type _NewRow = tuple[str, str, str]  # These are the conversation, agent_name and content.


class _Handle:
    """One channel's reference to a database. A deep copy or a pickle is another reference."""

    def __init__(self, database: "_Database") -> None:
        self._database: _Database | None = database
        # An unclosed channel is released when it is collected, or at exit. It remains usable even
        # then, because the `__del__` of the object that owns it may still post. The collector can
        # run in a thread that holds another file's lock, so the release has a timeout.
        release = partial(database.release_reference, id(self), timeout=_THREAD_TIMEOUT)
        self._finalizer = weakref.finalize(self, release)
        database.call_function(database.acquire_reference, id(self))

    def __reduce__(self) -> tuple[object, ...]:
        return _Handle, (self.database,)

    @property
    def database(self) -> "_Database":
        if database := self._database:
            return database
        from sqlite3 import ProgrammingError

        raise ProgrammingError("the channel is closed")

    def close(self) -> None:
        if database := self._database:
            self._database = None
            database.close_conn(self)
            # Calling the finalizer would do nothing once the exit hook of `weakref` has run.
            if self._finalizer.detach():  # Otherwise it has already released the reference.
                database.release_reference(id(self))


class _Database:
    """The state that the channels of one process share for one file. It is thread-safe."""

    def __init__(self, path: str, may_create: bool, is_in_memory: bool) -> None:
        self._path = path
        self._may_create = may_create  # If false, a missing file or table is not created.
        self._is_in_memory = is_in_memory
        self._queue: list[_PendingPost] = []
        self._handle_ids: set[int] = set()

        self._lock = threading.RLock()  # It guards the attributes below.
        self._is_in_call = False
        self._connection: _Connection | None = None
        # These are the values of `SqliteChannel.conn`, which serve only the user's own SQL.
        self._conns: weakref.WeakKeyDictionary[_Handle, Any] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[object, ...]:
        if self._is_in_memory:
            raise TypeError("a ':memory:' channel cannot be pickled: give it a path")
        return _get_database, (self._path, self._may_create)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def call_function[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Return `function(connection, *arguments)`, and retry while the database is locked."""
        # SQLite's own busy handler can starve a writer, and is ignored when switching to WAL mode.
        deadline = _compute_deadline(_BUSY_TIMEOUT)
        while time.monotonic() < deadline:
            try:
                # Acquire with a timeout: an interrupted thread may never release the lock.
                return _call_with_lock(  # type: ignore[no-any-return]
                    self._lock, self._call_once, function, arguments, timeout=_THREAD_TIMEOUT
                )
            except _Retry:
                pass
            except Exception as error:
                if not (error_name := getattr(error, "sqlite_errorname", None)):
                    raise
                if not re.match(_BUSY_ERROR_PATTERN, error_name):
                    _add_path_to_error(error, self._path)
                    raise
            time.sleep(_BUSY_INTERVAL)  # The lock is free meanwhile, so reads continue.
        raise _make_busy_error(self._path)

    def _call_once(self, function: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
        """Call `function` on the current connection if its files are valid, or on a new one."""
        if self._is_in_call:
            # A reentrant call, from a signal handler or finalizer, uses a temporary connection.
            database = _Database(self._path, self._may_create, self._is_in_memory)
            return database.call_function(function, *arguments)

        try:
            self._is_in_call = True
            connection = self._connection
            if isinstance(connection, _WritableConnection) and connection.revalidate_files():
                return function(connection, *arguments)
            if _is_read_only(self._path, self._may_create):
                return self._call_read_only(function, arguments)
            return function(self._reconnect_writable(), *arguments)
        finally:
            self._is_in_call = False
            self._close_if_unused()

    def _reconnect_writable(self) -> "_Connection":
        """Close any previous connection, which saves a stale WAL, and return a new one."""
        if isinstance(self._connection, _WritableConnection):
            self._connection.check_not_replaced()
        self._close_connection()

        self._connection = _WritableConnection(self._path, self._may_create, self._is_in_memory)
        if not self._connection.revalidate_files():
            raise _Retry
        return self._connection

    def _call_read_only(self, function: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
        """Call `function` under SQLite's shared lock, so a WAL can appear but not disappear."""
        with open(self._path, "rb") as file:
            is_locked = _acquire_file_lock(file.fileno(), _DATABASE_LOCK_RANGE)
            if not (is_locked and self._connection and self._connection.revalidate_files()):
                self._close_connection()  # This releases the lock.
                if not _acquire_file_lock(file.fileno(), _DATABASE_LOCK_RANGE):
                    raise _Retry
                self._connection = _ReadOnlyConnection(self._path)
            return function(self._connection, *arguments)

    def call_write(self, function: Callable[..., bool], *arguments: object) -> None:
        """Call `function`, which commits and returns whether the files are still valid."""
        if not self.call_function(function, *arguments):
            raise OSError(f"{self._path} or its WAL was removed during a write, which may be lost")

    def insert_rows(self, rows: list[_NewRow]) -> None:
        """Insert `rows`. Concurrent threads share one commit, and so one sync to disk."""
        # KeyboardInterrupt is raised only in the main thread. Just after a shared commit, it would
        # make the other threads commit their rows again. So the main thread commits alone.
        if threading.current_thread() is threading.main_thread():
            self.call_write(_Connection.insert_rows, rows)
            return

        post = _PendingPost(rows)
        try:
            self._queue.append(post)
            if next(iter(self._queue), None) is not post:
                # The first post's thread commits the queue, unless it is interrupted.
                post.completion_lock.acquire(timeout=_THREAD_TIMEOUT)
            if not post.is_stored:
                self.call_write(self._commit_queue, post)
        finally:
            post.rows = []  # If this call failed, a later commit must not store the rows.

    def _commit_queue(self, connection: "_Connection", own_post: "_PendingPost") -> bool:
        """Commit every queued post, wake their threads, and return whether `own_post` is stored."""
        batch: list[_PendingPost] = []
        with suppress(IndexError):
            while True:  # With atomic pops, a reentrant call cannot put a post in two batches.
                batch.append(self._queue.pop(0))

        # If the shared commit fails, each thread commits alone and receives only its own error.
        with suppress(Exception):
            are_files_valid = connection.insert_rows([row for post in batch for row in post.rows])
            for post in batch:
                post.is_stored = are_files_valid
                post.is_committed = True
        for post in batch:
            post.completion_lock.release()

        if own_post.is_committed:
            return own_post.is_stored
        return connection.insert_rows(own_post.rows)

    def create_backup(self, target: str) -> None:
        if self._is_in_memory:
            self.call_function(_copy_database, target, 0o666)
            return
        source = _get_database(self._path, may_create=False, is_for_backup=True)
        # Other users get no more access to the copy than they have to the original.
        source.call_function(_copy_database, target, os.stat(self._path).st_mode | 0o600)

    def acquire_reference(self, connection: "_Connection", handle_id: int) -> None:
        """Keep the connection open for `handle_id`, and recreate the table if it was dropped."""
        if self._may_create and not connection.check_table():
            connection.create_table()
        self._handle_ids.add(handle_id)

    def release_reference(self, handle_id: int, timeout: float = -1) -> None:
        self._handle_ids.discard(handle_id)
        with suppress(_Retry):  # The call or the fork that has the lock closes the connection.
            self._close_if_unused(timeout)

    def _close_if_unused(self, timeout: float = -1) -> None:
        if not (self._handle_ids or self._is_in_call):  # Closing during a call could crash Python.
            _call_with_lock(self._lock, self._close_connection, timeout=timeout)

    def _close_connection(self) -> None:
        if connection := self._connection:
            if self._conns and connection.is_stale():  # Each `conn` has the same stale files.
                for handle in list(self._conns):
                    self.close_conn(handle)
            connection.close()

    def get_conn(self, connection: "_Connection", handle: _Handle) -> Any:
        return self._conns.get(handle) or self._conns.setdefault(handle, connection.open_conn())

    def close_conn(self, handle: _Handle) -> None:
        def close_locked() -> None:
            if (conn := self._conns.pop(handle, None)) and self._connection:
                _call_with_lock(conn.lock, self._connection.close_raw, conn)

        if handle in self._conns:
            _call_with_lock(self._lock, close_locked)

    def prepare_fork(self, hold_lock: Callable[[threading.RLock], None]) -> None:
        """Wait for every thread to leave SQLite, and close the connection."""
        hold_lock(self._lock)
        self._close_connection()
        for conn in self._conns.values():  # Closing one would roll back the user's transaction.
            hold_lock(conn.lock)

    def reset_after_fork(self) -> None:
        self._queue = []  # The parent commits these posts.
        for handle, conn in list(self._conns.items()):
            with suppress(conn.ProgrammingError):  # The user may have closed it.
                if conn.in_transaction:
                    # Closing it would erase the parent's uncommitted pages from the shm file.
                    _inherited_conns.append(self._conns.pop(handle))
            self.close_conn(handle)


class _PendingPost:
    """One thread's rows in the queue of a `_Database`, which another thread may commit."""

    def __init__(self, rows: list[_NewRow]) -> None:
        self.rows = rows
        self.is_committed = False
        self.is_stored = False  # It is committed, and the files were still valid afterwards.
        # The committing thread releases this. An Event would be slower.
        self.completion_lock = threading.Lock()
        self.completion_lock.acquire()


_databases: weakref.WeakValueDictionary[object, _Database] = weakref.WeakValueDictionary()
_databases_lock = threading.RLock()  # A fork holds this, so that no database is added meanwhile.


def _get_database(path: str, may_create: bool, is_for_backup: bool = False) -> _Database:
    """Return the shared object for `path`. Backups use another, so that they block no posts."""
    if path.startswith("file:"):
        raise ValueError("path must be a file's path or ':memory:', not a file: URI")
    is_in_memory = path == ":memory:"
    path = os.urandom(16).hex() if is_in_memory else _resolve_path(path)

    key: object = path, may_create, is_for_backup
    if database := _databases.get(key):
        return database
    if not _has_access(path, os.W_OK) and _has_access(path, os.R_OK):
        key = path  # Each read-only call releases the process's locks, so none may overlap.
    database = _Database(path, may_create or is_in_memory, is_in_memory)
    return _call_with_lock(_databases_lock, _databases.setdefault, key, database)


def _add_path_to_error(error: Exception, path: str) -> None:
    cause = "" if _stat_file(os.path.dirname(path) or ".") else " (its directory is missing)"
    error.args = (f"{error}: {path}{cause}",)


def _make_busy_error(path: str) -> Exception:
    import sqlite3

    error = sqlite3.OperationalError(
        f"database is locked: another writer held {path} for {_BUSY_TIMEOUT} s. "
        "If that is an open transaction on `conn`, commit it. "
        "A read-only user also gets this error if there is a -wal file but no -shm file"
    )
    error.sqlite_errorcode = sqlite3.SQLITE_BUSY
    error.sqlite_errorname = "SQLITE_BUSY"
    return error


# Connections

_SETTINGS = """
PRAGMA synchronous = FULL;  -- Sync the WAL at every commit, so that a post survives power loss.
PRAGMA fullfsync = ON;  -- On macOS, a plain sync stops at the drive's cache.
PRAGMA secure_delete = ON;  -- Overwrite deleted rows.
PRAGMA journal_size_limit = 8388608;  -- Shrink the WAL again after a large commit.
"""
_SCHEMA = """PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS messages (
    id INTEGER PRIMARY KEY,
    channel TEXT NOT NULL,
    agent_name TEXT NOT NULL,
    content TEXT NOT NULL,
    created_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
);
CREATE INDEX IF NOT EXISTS messages_channel ON messages (channel, id)"""
_INSERT = "INSERT INTO messages (channel, agent_name, content) VALUES (?, ?, ?)"
_DELETE = "DELETE FROM messages WHERE channel = ?"
# The casts decode text that another tool stored as a BLOB.
_ROW_COLUMNS = "id, CAST(agent_name AS TEXT), CAST(content AS TEXT), CAST(created_at AS TEXT)"
# SQLite gives each new row the largest id plus one, so this selects the last ?1 inserted rows.
_IS_RECENT = "id > (SELECT MAX(id) FROM messages) - ?1"
_SELECT_PAIRS = f"""SELECT CAST(agent_name AS TEXT), CAST(content AS TEXT) FROM messages
    WHERE {_IS_RECENT} AND channel = ?2 ORDER BY id"""
_SELECT_ROWS = f"""SELECT {_ROW_COLUMNS} FROM messages WHERE {_IS_RECENT} AND channel = ?2
    AND (?3 IS NULL OR ?3 = CAST(agent_name AS TEXT)) ORDER BY id DESC LIMIT ?4"""
# This seeks from name to name in the index, where GROUP BY would scan every row.
_SELECT_NAMES = """WITH RECURSIVE names(name) AS (
    SELECT MIN(channel) FROM messages UNION ALL
    SELECT (SELECT MIN(channel) FROM messages WHERE channel > name) FROM names WHERE name NOTNULL
) SELECT CAST(name AS TEXT) FROM names WHERE name NOTNULL
ORDER BY (SELECT MIN(id) FROM messages WHERE channel = names.name)"""
_DATA_VERSION = "PRAGMA data_version"  # The result changes whenever another connection commits.

_PAIR_CONTENT: Final = 1  # A pair is a tuple of agent_name and content.
_NO_CHECKPOINT_ON_CLOSE = 1006  # This is `sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE`.


class _Connection:
    """One connection and its cache. It is used by one call at a time, and replaced when stale.

    "Raw" names a `sqlite3.Connection`. `uri_query` has SQLite's options for opening the file.
    """

    def __init__(self, path: str, file_ids: "_FileIds", uri_query: str, may_create: bool) -> None:
        from urllib.parse import quote

        self._path = path
        self._file_ids = file_ids
        self._uri = f"file:{quote(os.fsencode(path))}?{uri_query}"
        self._may_create = may_create
        self._is_open = True
        self._is_reusable = True
        self._checked_schema_version: object = None

        self._cache = _Cache()
        self._insert_count = 0  # This connection has inserted this many rows.
        # The cache is valid until another connection commits, which changes the data version, or
        # this one makes any change but an insert, as `clear` does.
        self._data_version: object = None
        self._other_change_count = 0

        self._raw: Connection = self._open_raw(timeout=0, isolation_level=None)
        # This closes a database in memory, but not at exit, when the program's hooks may post.
        weakref.finalize(self, self._raw.close).atexit = False
        try:
            self._initialize_database()
        except BaseException:
            # A WAL that existed already may belong to another program.
            self._raw.setconfig(_NO_CHECKPOINT_ON_CLOSE, bool(self._file_ids.wal))
            self._raw.close()
            raise

    def _open_raw(self, **options: Any) -> Any:
        from sqlite3 import connect

        # Without the GIL, another thread's cached statement keeps the files open after `close`.
        options["cached_statements"] = 0 if "free-threading" in sys.version else 128
        return connect(self._uri, check_same_thread=False, uri=True, **options)

    def _initialize_database(self) -> None:
        # A scan is faster if it reuses a few page buffers, and a large post if it keeps many.
        self._raw.executescript(_SETTINGS + "PRAGMA cache_size = 64; PRAGMA cache_spill = 500")
        self.check_table()
        if self._may_create:
            self.create_table()
        self._evict_outdated_cache()  # This is also a read, after which a database's WAL exists.

    def create_table(self) -> None:
        self._raw.executescript(_SCHEMA)

    def check_table(self) -> bool:
        """Return whether the table exists, or raise DatabaseError if it is unsuitable."""
        schema_version = self.run_query("PRAGMA schema_version")
        if schema_version == self._checked_schema_version:
            return True
        columns = self.run_query("PRAGMA table_info(messages)")
        if not columns:
            return False

        names = [name for _, name, *_ in columns[:5]]
        if names != ["id", "channel", "agent_name", "content", "created_at"]:
            raise self._raw.DatabaseError(f"{self._path} has another program's messages table")

        if self._may_create:
            # SQLite assigns ids only to a primary key that needs no index. Otherwise the id of a
            # post is NULL, and no read returns it.
            *_, is_primary_key = columns[0]
            indexes = self.run_query("PRAGMA index_list(messages)")
            if not is_primary_key or any(origin == "pk" for _, _, _, origin, _ in indexes):
                raise self._raw.DatabaseError(
                    f"cannot write to {self._path}: messages.id must be INTEGER PRIMARY KEY"
                )
        self._checked_schema_version = schema_version
        return True

    def open_conn(self) -> Any:
        """Open a raw connection to the same files, for `SqliteChannel.conn`."""
        conn = self._open_raw(timeout=_BUSY_TIMEOUT, factory=self._get_conn_class())
        # The last setting matters only in memory, where an open cursor would block posts.
        conn.executescript(_SETTINGS + "PRAGMA read_uncommitted = ON")
        return conn

    def _get_conn_class(self) -> type:
        return _make_conn_class(check_result=None)

    def is_stale(self) -> bool:
        return _get_file_ids(self._path) != self._file_ids

    def revalidate_files(self) -> bool:
        """Renew this connection's file locks, if it has any, and return whether it can be used."""
        return self._is_reusable and not self.is_stale()

    def run_query(self, sql: str, *parameters: object) -> list[Any]:
        return _fetch_uninterrupted(self._raw, sql, parameters)

    def stream_query(self, sql: str, *parameters: object) -> Iterator[Any]:
        """Iterate over one snapshot of the result, without holding it in memory."""
        return self._raw.execute(sql, parameters)

    def insert_rows(self, rows: list[_NewRow]) -> bool:
        """Commit `rows` atomically, and return whether the files are still valid."""
        self.check_table()
        if len(rows) == 1:
            cursor = self._raw.execute(_INSERT, rows[0])  # One statement commits by itself.
        else:
            cursor = _commit_uninterrupted(self._raw, _INSERT, rows)
        self._insert_count += cursor.rowcount
        return self.revalidate_files()

    def delete_rows(self, name: str) -> bool:
        """Delete the conversation `name`, and return whether the files are still valid."""
        self._raw.execute(_DELETE, (name,))
        return self.revalidate_files()

    def list_names(self) -> list[str]:
        rows = self.run_query(_SELECT_NAMES) if self.check_table() else []
        return [name for (name,) in rows]

    def read_conversation(self, name: str) -> list[Any]:
        """Return the rows of `name` if they are cached. Otherwise return pairs, which is faster."""
        if (name, None, _NO_LIMIT) in self._cache and not self._evict_outdated_cache():
            return self.read_rows(name, None, _NO_LIMIT)
        return self._read_cached(_SELECT_PAIRS, (name,), add, _PAIR_CONTENT)

    def read_rows(self, name: str, agent_name: str | None, limit: int) -> _Rows:
        """Return the latest `limit` rows of `agent_name` in the conversation `name`."""

        def append_rows(rows: _Rows, newest_first: _Rows) -> _Rows:
            return _filter_rows(rows + newest_first[::-1], None, limit)

        if agent_name is None and limit == _NO_LIMIT:
            self._cache.pop((name,), None)  # The rows replace the pairs, so that there is one copy.
        return self._read_cached(_SELECT_ROWS, (name, agent_name, limit), append_rows, _CONTENT)

    def _read_cached(
        self,
        sql: str,
        parameters: tuple[object, ...],
        append_rows: Callable[[list[Any], list[Any]], list[Any]],
        content_index: int,
    ) -> list[Any]:
        """Return the result of `sql`. If it is cached, read only the rows inserted since then."""
        rows, insert_count = self._cache.get(parameters, ([], None))
        new_count = _NO_LIMIT if insert_count is None else self._insert_count - insert_count
        new_rows = self.run_query(sql, new_count, *parameters) if new_count else []

        # Check afterwards, because another connection can commit just before the query.
        was_outdated = self._evict_outdated_cache()
        if was_outdated and insert_count is not None:
            return self._read_cached(sql, parameters, append_rows, content_index)

        if new_rows:
            rows = append_rows(rows, new_rows)
        if new_count and not was_outdated:
            self._cache.set_entry(parameters, (rows, self._insert_count), new_rows, content_index)
        return rows

    def _evict_outdated_cache(self) -> bool:
        """Evict everything, and return True, after any change but this connection's inserts."""
        data_version = self.run_query(_DATA_VERSION)
        other_change_count = self._raw.total_changes - self._insert_count
        if data_version == self._data_version and other_change_count == self._other_change_count:
            return False

        self._cache = _Cache()
        self._data_version = data_version
        self._other_change_count = other_change_count
        return True

    def close(self) -> None:
        if self._is_open:
            self._is_reusable = False
            self.close_raw(self._raw)  # If this raises, the next call tries again.
            self._is_open = False
            self._cache.clear()

    def close_raw(self, raw: Connection) -> None:
        """Close this object's raw connection, or one that `open_conn` returned."""
        raw.close()


class _WritableConnection(_Connection):
    """A connection that notices when its files are moved or deleted, and then saves its posts."""

    def __init__(self, path: str, may_create: bool, is_in_memory: bool) -> None:
        self._directory = os.path.dirname(path)
        self._is_in_memory = is_in_memory
        # Only a database in WAL mode has these locks, and only where SQLite uses POSIX locks.
        self._shm_lock: _BorrowedLock | None = None
        self._database_lock: _BorrowedLock | None = None
        # These two are as they were at the last successful `revalidate_files`.
        self._checked_directory: object = None
        self._checked_mtime: int | None = None

        _check_no_unsaved_wal(path)
        file_ids = _get_file_ids(path)
        if may_create and file_ids.shm and not file_ids.database:
            with suppress(FileNotFoundError):  # A process may still use it for a moved database.
                os.remove(path + "-shm")

        uri_query = "mode=rwc" if may_create else "mode=rw"
        if is_in_memory:
            uri_query = "mode=memory&cache=shared"  # This lets `conn` open the same database.
        super().__init__(path, file_ids, uri_query, may_create)

    def _initialize_database(self) -> None:
        super()._initialize_database()
        if self.run_query("PRAGMA journal_mode") == [("wal",)]:
            self._file_ids = ids = _get_file_ids(self._path)  # All three files exist by now.
            if _uses_posix_locks():
                self._shm_lock = _BorrowedLock(self._path, ids.shm, _SHM_LOCK_RANGE)
                self._database_lock = _BorrowedLock(self._path, ids.database, _DATABASE_LOCK_RANGE)

    def revalidate_files(self) -> bool:
        """Acquire SQLite's shared locks again, and return whether the files are still the same."""
        if self._is_in_memory:
            return True
        if not (self._shm_lock and self._database_lock):
            return super().revalidate_files()

        # POSIX releases the locks whenever this process closes the file for any purpose, as
        # `shutil.copy` does. The next process to close would then delete the WAL.
        if not (self._is_reusable and self._shm_lock.renew_lock()):
            return False
        if not (status := self._database_lock.renew_lock()):
            return False

        # A `stat` of the WAL slows the next commit, so compare the files only if their directory
        # has changed. A recent version can hide a change, so compare again once it has settled.
        # Until then, probe for a deleted WAL, which is cheaper than comparing all three files.
        version = _get_file_version(self._directory)
        is_settled = _is_version_settled(version)
        may_have_wal = is_settled or os.access(self._path + "-wal", os.F_OK)
        directory_state = version, is_settled, may_have_wal
        if directory_state != self._checked_directory and self.is_stale():
            return False

        self._checked_directory = directory_state
        self._checked_mtime = status.st_mtime_ns
        return True

    def check_not_replaced(self) -> None:
        """Raise OSError if another database has the path, because it would adopt this WAL."""
        ids = _get_file_ids(self._path)
        is_replaced = ids.database not in (None, self._file_ids.database)
        if self._is_open and is_replaced and ids.wal and ids.shm == self._file_ids.shm:
            raise OSError(f"{self._path} was replaced, but its -wal and -shm files were not")

    def close(self) -> None:
        if not self._is_in_memory:  # Closing would erase it.
            super().close()

    def close_raw(self, raw: Connection) -> None:
        if self.is_stale():
            # SQLite's checkpoint would skip a moved database, or overwrite another writer's data.
            with suppress(raw.Error):
                raw.setconfig(_NO_CHECKPOINT_ON_CLOSE, True)
                raw.row_factory = None  # The user may have set one on `conn`.
                self._save_stale_wal(raw)
        raw.close()

    def _save_stale_wal(self, raw: Connection) -> None:
        """Copy the posts in this stale WAL to their database, unless that could overwrite others.

        `raw` still has both files open, so a checkpoint reaches them wherever they are now.

        1. A database and this WAL are both at the path, and another process has committed. The
           pages may belong to a replacement of this database, so do nothing.
        2. The database was deleted. There is nothing to overwrite, so continue with case 5. Only a
           borrowed descriptor shows this, so without POSIX locks a deletion is case 3.
        3. It was moved to an unknown path, where another writer could not be detected. Keep the
           WAL for the user to recover.
        4. Another process has written to it, or has it open, with a new WAL. A checkpoint would
           corrupt that process's data, so do nothing. The posts in this WAL are then lost.
        5. Otherwise run a checkpoint. If an old read blocks that, start again, for up to 30 s.
        """
        deadline = _compute_deadline(_BUSY_TIMEOUT)
        while True:
            ids = _get_file_ids(self._path)
            is_same_shm = ids.shm == self._file_ids.shm
            if is_same_shm and ids.wal and ids.database:  # Case 1
                has_other_commit = self.run_query(_DATA_VERSION) != self._data_version
                if has_other_commit:
                    return

            status = self._database_lock and self._database_lock.stat_file()
            if not (status and status.st_nlink == 0):  # Case 2
                database_path = self._find_database()
                if database_path is None:  # Case 3
                    self._keep_unsaved_wal(is_replaced=is_same_shm and ids.database is not None)
                    return
                if self._may_have_other_writer(database_path):  # Case 4
                    return

            # Case 5. Empty the WAL, so that no later database at this path adopts the posts. But
            # if the shm file has changed, such a database may be using the WAL already.
            if self._run_checkpoint(raw, "TRUNCATE" if is_same_shm else "FULL"):
                return
            if time.monotonic() > deadline:  # Stay open, so that a later call can finish the copy.
                raise OSError(f"a reader blocks saving {self._path}-wal to its moved database")
            time.sleep(_BUSY_INTERVAL)

    def _keep_unsaved_wal(self, is_replaced: bool) -> None:
        """If the WAL is still at the path, prevent another database from deleting or using it."""
        wal_path = self._path + "-wal"
        status = _stat_file(wal_path)
        if not status or (status.st_ino, status.st_dev) != self._file_ids.wal:
            return

        if is_replaced:  # The next process to open the replacement would copy these pages into it.
            with _suppress_os_error():
                os.rename(wal_path, wal_path + ".unsaved")
                os.remove(self._path + "-shm")
        else:
            _unsaved_wals[self._path] = (status.st_ino, status.st_mtime_ns), self._file_ids.database

    def _find_database(self) -> str | None:
        """Return the path that this connection's database has now, or None if it is unknown."""
        for path in self._path, self._database_lock and self._database_lock.get_path():
            if path and _get_file_id(path) == self._file_ids.database:
                return path
        return None

    def _may_have_other_writer(self, path: str) -> bool:
        """Return whether another process may have changed the database at `path` with a new WAL."""
        if _get_file_id(path + "-shm") == self._file_ids.shm or not _stat_file(path + "-wal"):
            return False
        # An exclusive lock fails while another process has the database open.
        if not (self._database_lock and self._database_lock.renew_lock(is_shared=False)):
            return True
        # A checkpoint can leave the new WAL empty, but it modifies the database.
        is_modified = os.stat(path).st_mtime_ns != self._checked_mtime
        return is_modified or os.path.getsize(path + "-wal") > 0

    def _run_checkpoint(self, raw: Connection, mode: str) -> bool:
        """Copy as much of the WAL into the database as possible, and return whether that is all."""
        [(is_busy, page_count, copied_count)] = raw.execute(f"PRAGMA wal_checkpoint({mode})")
        if status := self._database_lock and self._database_lock.stat_file():
            self._checked_mtime = status.st_mtime_ns  # This change is not another writer's.
        return not is_busy or bool(0 <= page_count == copied_count)


# By path: the inode and mtime of a WAL that could not be saved, and the id of its database.
_unsaved_wals: dict[str, tuple[tuple[int, int], object]] = {}


def _check_no_unsaved_wal(path: str) -> None:
    """Raise OSError if opening `path` would delete posts that a stale connection could not save."""
    if path in _unsaved_wals and (status := _stat_file(path + "-wal")):
        wal_state, database_id = _unsaved_wals[path]
        is_moved_back = _get_file_id(path) == database_id
        if (status.st_ino, status.st_mtime_ns) == wal_state and not is_moved_back:
            raise OSError(
                f"{path}-wal may hold posts of a database that was moved or deleted. "
                "Move the database back only if nothing has written to it since. "
                "Otherwise delete the WAL"
            )
    _unsaved_wals.pop(path, None)


class _ReadOnlyConnection(_Connection):
    """A connection that creates no -wal or -shm file, which the writer could then not open.

    Without a WAL, it opens the database as immutable. SQLite then acquires no locks and detects no
    changes, so each result is checked against the database's version.
    """

    def __init__(self, path: str) -> None:
        file_ids = _get_file_ids(path)
        if file_ids.wal and not file_ids.shm:
            raise _Retry  # The writer has created the WAL, and creates the shm file next.
        self._is_immutable = not file_ids.wal
        self._version = _get_file_version(path)
        # A write could leave a recent version unchanged, so that is trusted for only one call.
        is_reusable = not self._is_immutable or _is_version_settled(self._version)

        uri_query = "mode=ro&immutable=1" if self._is_immutable else "mode=ro"
        super().__init__(path, file_ids, uri_query, may_create=False)
        self._is_reusable = is_reusable

    def is_stale(self) -> bool:
        if not self._is_immutable:
            return super().is_stale()
        has_wal = _stat_file(self._path + "-wal") is not None
        return has_wal or _get_file_version(self._path) != self._version

    def run_query(self, sql: str, *parameters: object) -> list[Any]:
        try:
            rows = super().run_query(sql, *parameters)
        except self._raw.Error:  # In `finally`, _Retry could replace a KeyboardInterrupt.
            self._check_snapshot()
            raise
        self._check_snapshot()
        return rows

    def _check_snapshot(self) -> None:
        if self._is_immutable and self.is_stale():
            raise _Retry  # A writer has appeared, so the result may be outdated or inconsistent.

    def stream_query(self, sql: str, *parameters: object) -> Iterator[Any]:
        if not self._is_immutable:
            return super().stream_query(sql, *parameters)
        # A writer could invalidate the read midway, and rows that were used cannot be retried.
        self.run_query(f"CREATE TEMP TABLE snapshot AS {sql}", *parameters)
        return super().stream_query("SELECT * FROM snapshot")

    def _get_conn_class(self) -> type:
        return _make_conn_class(self._check_conn_result)

    def _check_conn_result(self) -> None:
        if self.is_stale():  # `conn` holds no file lock, and its queries cannot be retried.
            raise self._raw.OperationalError("the file has changed: read `conn` again")


def _fetch_uninterrupted(raw: Connection, sql: str, parameters: tuple[object, ...]) -> list[Any]:
    """Return `list(raw.execute(sql, parameters))`, with no bytecode between the two calls.

    Signal handlers and finalizers run only between bytecodes. If one posted while this statement
    held a lock, it would wait for a statement that cannot continue.
    """
    (rows,) = map(list, starmap(raw.execute, [(sql, parameters)]))
    return rows


def _commit_uninterrupted(raw: Connection, sql: str, rows: list[_NewRow]) -> "Cursor":
    """Execute `sql` for all `rows` in one transaction, with no bytecode between its steps.

    A signal handler or finalizer that posted midway would wait for its own thread's write lock.
    """
    steps: list[Any] = [
        partial(raw.execute, "BEGIN"),
        partial(raw.executemany, sql, rows),
        raw.commit,
    ]
    with raw:  # This rolls back on error.
        _, cursor, _ = map(call, steps)
    return cursor  # type: ignore[no-any-return]


_CACHE_SIZE = 128_000_000
_ROW_OVERHEAD = 420  # These are the bytes that a row or a cache entry takes beyond its content.

type _CacheEntry = tuple[list[Any], Any]  # These are rows, and the state that the owner needs.


class _Cache(dict[object, _CacheEntry]):
    """Results by query. At the size limit, every entry but the latest is evicted."""

    def __init__(self) -> None:
        self._size = 0

    def set_entry(
        self, key: object, entry: _CacheEntry, new_rows: list[Any], content_index: int
    ) -> None:
        """Store `entry`, which has `new_rows` more than its predecessor."""
        if key not in self:
            self._size += _ROW_OVERHEAD + len(repr(key))
        contents = map(itemgetter(content_index), new_rows)
        self._size += sum(map(str.__sizeof__, contents)) + len(new_rows) * _ROW_OVERHEAD

        if self._size > _CACHE_SIZE:
            self.clear()
            self._size = 0  # The latest entry is not counted, so even a huge one stays cached.
        self[key] = entry


_CURSOR_METHODS = "execute executemany executescript fetchone fetchmany fetchall __next__"
_CONNECTION_METHODS = "executemany executescript commit rollback backup close __exit__"


def _make_conn_class(check_result: Callable[[], None] | None) -> type:
    """Return a class for one `conn`. Its `lock` makes a fork or a close wait for a query.

    `check_result` is called after each method but `close`, and raises to reject the result.
    """
    import sqlite3

    def wrap_method(method: Callable[..., object]) -> object:
        def call_method(*arguments: object, **options: object) -> object:
            try:
                return _call_with_lock(Conn.lock, partial(method, *arguments, **options))
            finally:
                if check_result and method.__name__ != "close":
                    check_result()

        return call_method

    def wrap_class(base: type, method_names: str) -> Any:
        methods = {name: wrap_method(getattr(base, name)) for name in method_names.split()}
        return type(base.__name__, (base,), methods)

    cursor_class = wrap_class(sqlite3.Cursor, _CURSOR_METHODS)

    class Conn(wrap_class(sqlite3.Connection, _CONNECTION_METHODS)):  # type: ignore[misc]
        lock = threading.RLock()

        def cursor(self, factory: type = cursor_class) -> Any:
            return super().cursor(factory)

        def execute(self, *arguments: object) -> object:
            return self.cursor().execute(*arguments)

    return Conn


# Files

type _FileId = tuple[int, int]  # These are the inode and the device, which a move does not change.
type _FileVersion = tuple[float, float, int]  # These are the mtime, the ctime and the inode.
type _LockRange = tuple[int, int]  # These are the length and the offset.

# The file format defines the bytes that SQLite's shared locks cover.
_SHM_LOCK_RANGE = 1, 128
_DATABASE_LOCK_RANGE = 510, 0x40000002
_MAX_FD = 1_048_576
_FINE_MTIME_RESOLUTION = 0.02  # A modern file system's clock advances with the kernel's timer.
_COARSE_MTIME_RESOLUTION = 2  # Others record whole seconds, and FAT only even ones.


class _FileIds(NamedTuple):
    """The identity of a database's three files. A missing one is None."""

    shm: _FileId | None
    wal: _FileId | None
    database: _FileId | None


class _BorrowedLock:
    """SQLite's shared lock on one file, through a descriptor that is open already.

    The descriptor is borrowed, because closing a new one would release the process's locks.
    """

    def __init__(self, database_path: str, file_id: _FileId | None, lock_range: _LockRange) -> None:
        self._file_id = file_id
        self._lock_range = lock_range
        for fd in range(_MAX_FD if file_id else 0):
            if _get_file_id(fd) == file_id and not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_WRONLY:
                self._fd = fd
                return
        # SQLite reused a deleted shm file, which another connection in this process has open.
        raise OSError(f"the WAL of {database_path} was deleted: close the other connections to it")

    def stat_file(self) -> os.stat_result | None:
        """Return the file's status, or None if the descriptor has been closed or reused."""
        status = _stat_file(self._fd)
        return status if status and (status.st_ino, status.st_dev) == self._file_id else None

    def renew_lock(self, is_shared: bool = True) -> os.stat_result | None:
        """Acquire the lock and return the file's status. Return None if it fails or is deleted."""
        status = self.stat_file()
        if status and status.st_nlink and _acquire_file_lock(self._fd, self._lock_range, is_shared):
            return status
        return None

    def get_path(self) -> str | None:
        """Return the descriptor's current path, if the system reports it."""
        with _suppress_os_error():
            if command := getattr(fcntl, "F_GETPATH", None):  # macOS has this in place of /proc.
                path, _, _ = fcntl.fcntl(self._fd, command, bytes(1024)).partition(b"\0")
                return os.fsdecode(path)
            return os.readlink(f"/proc/self/fd/{self._fd}")
        return None


def _acquire_file_lock(fd: int, lock_range: _LockRange, is_shared: bool = True) -> bool:
    """Acquire the same lock as SQLite. Return False if that fails, as it does on a conflict."""
    try:
        if _uses_posix_locks():
            lock_type = fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX
            fcntl.lockf(fd, lock_type | fcntl.LOCK_NB, *lock_range)
    except TimeoutError:  # The caller's signal handler raised this.
        raise
    except OSError:  # This also runs after a commit, which an exception would cause to be repeated.
        return False
    return True


@cache
def _uses_posix_locks() -> bool:
    """Return whether SQLite uses POSIX locks. In Apple's build, one would block the checkpoint."""
    import sqlite3

    with closing(sqlite3.connect(":memory:")) as connection:
        (source_id,) = connection.execute("SELECT sqlite_source_id()").fetchone()
    return "fcntl" in globals() and not source_id.endswith("aapl")


def _stat_file(file: _Path | int) -> os.stat_result | None:
    """Return the status of a path or descriptor, or None if the file is missing."""
    try:
        return os.stat(file)
    except TimeoutError:  # Each call runs this several times, and `_suppress_os_error` is slow.
        raise
    except OSError:
        return None


def _get_file_id(file: str | int) -> _FileId | None:
    status = _stat_file(file)
    return (status.st_ino, status.st_dev) if status else None


def _get_file_ids(path: str) -> _FileIds:
    return _FileIds(_get_file_id(path + "-shm"), _get_file_id(path + "-wal"), _get_file_id(path))


def _get_file_version(path: str) -> _FileVersion | None:
    status = _stat_file(path)
    return (status.st_mtime, status.st_ctime, status.st_ino) if status else None


def _is_version_settled(version: _FileVersion | None) -> bool:
    """Return whether any change must alter `version`. A file system's clock advances in steps."""
    if version is None:
        return False
    mtime, _, _ = version
    resolution = _COARSE_MTIME_RESOLUTION if mtime.is_integer() else _FINE_MTIME_RESOLUTION
    return time.time() - mtime > resolution


def _resolve_path(path: str) -> str:
    """Return `path` without symbolic links, in a form that remains valid after a chdir."""
    try:
        return os.path.realpath(path, strict=os.path.ALLOW_MISSING)
    except TimeoutError:  # Unless it is strict, `realpath` suppresses this too.
        raise
    except OSError:  # SQLite reports an inaccessible path.
        return os.path.abspath(path)


def _has_access(path: str, mode: int) -> bool:
    return os.access(path, mode, effective_ids=os.access in os.supports_effective_ids)


def _is_read_only(path: str, may_create: bool) -> bool:
    """Return whether this process can read the database at `path`, but not write it safely."""
    if not _has_access(path, os.R_OK):  # Test this first: another process may be creating it.
        return False
    if not _has_access(path, os.W_OK):
        return True

    if _is_mount_point(path):
        # The host and the container would each have a WAL, and overwrite each other's posts.
        if may_create:
            raise OSError(f"{path} is a single-file bind mount: mount its directory instead")
        return True
    return not (_has_access(os.path.dirname(path), os.W_OK) or _stat_file(path + "-wal"))


def _is_mount_point(path: str) -> bool:
    """Search Linux's mount table, because `os.path.ismount` misses a mount within a file system."""
    with _suppress_os_error(), open("/proc/self/mountinfo", "rb") as mounts:
        # The fifth field is the mount point, in which a space is escaped in octal.
        return os.fsencode(path) in [line.split(b" ")[4].replace(rb"\040", b" ") for line in mounts]
    return False


# Backups


def _copy_database(connection: _Connection, target: str, permissions: int) -> None:
    """Write a copy without a WAL to a temporary file, and name it `target` once it is synced."""
    import sqlite3

    # SQLite would apply a WAL or journal that remains from an earlier database to the copy.
    for path in target, target + "-wal", target + "-shm", target + "-journal":
        if _stat_file(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)

    temporary_path = f"{target}.{os.urandom(4).hex()}.part"
    try:
        with open(temporary_path, "xb", opener=partial(os.open, mode=permissions)) as file:
            connection.run_query("VACUUM INTO ?", temporary_path)
            os.fsync(file)
        _link_exclusively(temporary_path, target)
        _sync_directory(os.path.dirname(target))
    except sqlite3.Error as error:  # `call_function` appends only the source's path.
        error.args = (f"{error} while writing the backup {target} from",)
        raise
    finally:
        for path in temporary_path, temporary_path + "-journal":
            with suppress(FileNotFoundError):
                os.remove(path)


def _link_exclusively(source: str, target: str) -> None:
    """Make `source` available as `target`, or raise FileExistsError. A rename would overwrite."""
    if hasattr(os, "link"):
        with _suppress_os_error():
            os.link(source, target)
            return
    open(target, "xb").close()  # FAT and Android have no links, so reserve the name first.
    os.replace(source, target)


def _sync_directory(path: str) -> None:
    """Write the directory's entries to disk, which syncing a file does not do."""
    with suppress(PermissionError):  # Windows cannot open a directory.
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network shares cannot.
                raise
        finally:
            os.close(fd)


# Forks
#
# A child inherits SQLite's record of its locks, but not the locks. Once the parent closed the file,
# the child's commits would be lost, even on a new connection. And if another thread were inside
# SQLite, the child would deadlock on its mutex. So every connection is closed before a fork.

_locks_held_for_fork = ExitStack()
_inherited_conns: list[Connection] = []  # A child must never close these.


def _prepare_fork() -> None:
    """Acquire every lock, or release them all and try again for longer."""

    def hold_lock(lock: threading.RLock, timeout: float = -1) -> None:
        if not lock.acquire(timeout=timeout):
            raise _Retry
        _locks_held_for_fork.callback(lock.release)  # `enter_context` could import a module.

    timeout = _THREAD_TIMEOUT
    while True:
        hold_lock(_databases_lock)  # It also guards `_locks_held_for_fork`.
        try:
            for database in list(_databases.values()):
                database.prepare_fork(partial(hold_lock, timeout=timeout))
            return
        except _Retry:  # A `__del__` in the thread with that lock may be waiting for another one.
            _finish_fork()
            timeout *= 2


def _finish_fork(is_child: bool = False) -> None:
    for database in _databases.values() if is_child else []:
        database.reset_after_fork()
    # Empty the stack first: once a lock is released, another thread's fork can add to it.
    _locks_held_for_fork.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_prepare_fork,
        after_in_parent=_finish_fork,
        after_in_child=partial(_finish_fork, is_child=True),
    )


# --- HTTP ---

__all__ += [
    "ConnectError",
    "HTTPError",
    "HTTPStatusError",
    "HttpChannel",
    "TimeoutException",
    "TransportError",
]

if TYPE_CHECKING:
    from http.client import HTTPConnection, HTTPResponse
    from http.cookiejar import CookieJar
    from socket import socket as Socket
    from ssl import SSLContext
    from urllib.parse import SplitResult
    from urllib.request import Request
else:  # These modules are slow to import, and annotations must still be evaluable.
    HTTPResponse = Socket = SSLContext = SplitResult = Request = Any


class HttpChannel(Channel):
    """A conversation on a server, where GET lists its messages, POST adds one and DELETE clears it.

    `url` is the conversation's address. `headers` are sent with every request, as are the cookies
    that it receives. `timeout` limits a complete request, in seconds. `cafile` is a PEM file of
    the certificates to trust in place of the system's, which python.org's macOS build lacks.

    A request is never sent twice, and redirects are not followed. A response may be up to 1 GiB.
    `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy` apply, except to loopback addresses.
    The attribute `client` has `headers` and `timeout`, which you may change, and `is_closed`.

    Raises ValueError for an invalid URL or header, and OSError if `cafile` cannot be loaded. A
    failed request raises HTTPError, and use after `close` raises RuntimeError.
    """

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = 30.0,
        *,
        cafile: _Path | None = None,
    ) -> None:
        self.client = _Client(url, headers or {}, timeout, cafile)

    @_register_built_in
    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.client.redacted_url!r})"

    @property
    def url(self) -> str:
        """The URL as it was given. For another conversation, create another channel."""
        return self.client.url

    def post(self, agent_name: str, content: str) -> None:
        """Append a message from `agent_name` with `content`, and return once the server has it."""
        agent_name, content = _validate_message(agent_name, content)
        body = _encode_json({"agent_name": agent_name, "content": content})
        self.client.send_request("POST", {"Content-Type": "application/json"}, body)

    @_register_built_in
    def messages(self) -> _Messages:
        """Return every message, oldest first. Raises HTTPError for any other response."""
        return _read_stored_messages(self)

    def clear(self) -> None:
        """Delete every message in this conversation."""
        self.client.send_request("DELETE", {})

    def close(self) -> None:
        """Close the connections. The server keeps every message."""
        super().close()
        self.client.close()

    @classmethod
    def list_conversations(
        cls,
        url: str,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = 30.0,
        *,
        cafile: _Path | None = None,
    ) -> list[str]:
        """Return the conversation names on the built-in server, in order of first message.

        `url` ends in /channels. Raises HTTPError if the server is another one, or if its store is
        a function. To build a conversation's URL, use `urllib.parse.quote(name, safe="")`.
        """
        with HttpChannel(url.rstrip("/"), headers, timeout, cafile=cafile) as channel:
            response = channel.client.send_request("GET", {})
        match _parse_complete_json(response):
            case {"conversations": list(names)}:
                return names
        raise _make_body_error(response, "list of conversations from the built-in server")

    def _channel_read_rows(self, agent_name: str | None, limit: int) -> _Rows:
        return self.client.read_rows(agent_name, limit)


class HTTPError(Exception):
    """A request failed. If httpx or httpx2 is imported, its matching error also catches this.

    HTTPError
    ├── HTTPStatusError
    └── TransportError
        ├── ConnectError
        └── TimeoutException

    `request` has the attributes `method` and `url`. `response` is None if there was no response.
    """

    request: Any = None  # This hides httpx's property of the same name.

    def __init__(self, message: str, *, request: object = None, response: Any = None) -> None:
        Exception.__init__(self, message)  # The next class in the MRO may be from httpx.
        self.request = request
        self.response = response

    def __reduce__(self) -> tuple[object, ...]:
        # Pickle cannot import a class that `_make_http_error` created, so it calls that again.
        error_class, httpx_name = vars(type(self)).get("_origin", (type(self), ""))
        return _make_http_error, (error_class, str(self), httpx_name), vars(self)

    @property
    def _is_transient(self) -> bool:
        """Whether a follower should retry. A reverse proxy reports a stopped server as 5xx."""
        response = self.response
        return response is None or response.is_server_error or response.status_code in (408, 429)


class HTTPStatusError(HTTPError):
    """The status of `response` is outside 2xx."""

    response: "_Response"


class TransportError(HTTPError):
    """No complete response arrived, so read the conversation before you repeat a post."""


class ConnectError(TransportError):
    """Nothing was sent, so it is safe to retry."""


class TimeoutException(TransportError):
    """The request exceeded its timeout."""


# A request passes through these layers:
#
#     _Client          adds headers and cookies, checks the status and caches rows
#     urllib's opener  applies the standard library's ProxyHandler, if there is a proxy
#     _ConnectionPool  is the only other urllib handler, and supplies an idle or a new socket
#     _Exchange        wraps the socket, on which http.client writes and parses the messages
#
# urllib's default handlers would follow redirects, which turns a POST into a successful GET that
# stores nothing. Tracing libraries patch urllib and http.client, so their usual steps are kept.

# This header requests rows from the built-in server: `[]` for all, or `[agent_name, limit]`. The
# media type of the response identifies that server. Other servers ignore the header.
_ROWS_HEADER = "Channels-Rows"
_ROWS_MEDIA_TYPE = "application/vnd.channels.rows+json"
_VIEW_HEADER = "Channels-View"  # The built-in server sends this if the rows are a `_View`.

_STATUS_CLASSES = {3: "Redirect response", 4: "Client error", 5: "Server error"}  # As in httpx.
_MIB = 1_048_576
_MAX_RESPONSE_SIZE = 1024 * _MIB
_TIMER_RESOLUTION = 0.02  # Timers on Windows are about this coarse.
_IDLE_TIMEOUT = 1.5  # Some servers close an idle connection after 2 s.
# This matches localhost, 127.x.x.x, 0.0.0.0, and in IPv6, :: and ::1.
_LOOPBACK_PATTERN = r"(.+\.)?localhost\.?|(::ffff:)?127(\.\d+)+|[0.]+|[0:]+:0*1?"
_PROXY_PATTERN = (
    r"(?i)(http://)?(?P<authority>([^/]*@)?([^/:]+|\[.+\]))(:(?P<port>\d*))?(/(?!/).*)?"
)
_PAGE_LINK_PATTERN = r'(?i);\s*rel\s*=\s*+"?([^";,]*\s)?(next|prev|previous)\b'

# A child would deadlock if it were forked during an import or while the cookie jar is locked.
_fork_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_fork_lock.acquire,
        after_in_parent=_fork_lock.release,
        after_in_child=_fork_lock.release,
    )


class _Headers(UserDict[str, str]):
    """Validated headers with case-insensitive names. Unlike http.client, it prints no value."""

    def __setitem__(self, name: str, value: str) -> None:
        if not re.fullmatch(r"(?a)[\w!#$%&'*+.^`|~-]+", name):
            raise ValueError("a header's name must be one word, without a colon")
        if not (isinstance(value, str) and re.fullmatch("[ -~\t]*", value.strip())):
            raise ValueError(f"the {name} header must be one line of ASCII text")
        self.data[name.title()] = value.strip()  # A token read from a file ends in a newline.

    def __getitem__(self, name: str) -> str:
        return self.data[name.title()]

    def __delitem__(self, name: str) -> None:
        del self.data[name.title()]

    def __contains__(self, name: Any) -> bool:
        return name.title() in self.data

    __repr__ = object.__repr__


class _Response:
    """A response that has been read, with the attribute names of httpx."""

    def __init__(self, request: SimpleNamespace, response: HTTPResponse, content: bytes) -> None:
        self.request = request
        self.url = request.url
        self.status_code = response.status
        self.reason_phrase = response.reason
        self.headers = response.headers
        self.content = content
        status_class = response.status // 100
        self.is_success = status_class == 2
        self.is_client_error = status_class == 4
        self.is_server_error = status_class == 5
        self.is_error = status_class in (4, 5)

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")

    def json(self) -> Any:
        return json.loads(self.content)

    def getcode(self) -> int:
        """Return the status under urllib's name for it, which OpenTelemetry calls."""
        return self.status_code


class _Client:
    """The value of `HttpChannel.client`, which sends each request with `headers` and `timeout`."""

    # With slots, setting an unsupported httpx option, such as `auth`, raises AttributeError.
    __slots__ = (
        *("headers", "timeout", "url", "redacted_url", "__weakref__"),
        *("_cafile", "_host", "_encoded_url", "_pool", "_opener", "_cache", "_cookies"),
    )

    def __init__(
        self, url: str, headers: Mapping[str, str], timeout: float | None, cafile: _Path | None
    ) -> None:
        _call_with_lock(_fork_lock, __import__, "urllib.request")
        parts, credentials = _call_with_lock(_fork_lock, _parse_url, url)  # This imports a codec.
        from urllib.request import OpenerDirector, ProxyHandler

        _compute_deadline(timeout)  # Reject an httpx.Timeout now, not at the first request.
        self.url = url
        self.headers = _Headers({"User-Agent": "channels.py", **headers, **credentials})
        self.timeout = timeout
        self._cafile = None if cafile is None else os.path.abspath(os.fsdecode(cafile))
        self._host = parts.netloc
        self._encoded_url = parts.geturl()
        self.redacted_url = self._encoded_url.partition("?")[0]  # The query may include a token.

        # The key is whether the read was filtered, and the value has its condition and its rows.
        self._cache: dict[bool, tuple[dict[str, str], _Rows]] = {}
        self._cookies: CookieJar | None = None
        self._pool = _ConnectionPool(parts, self.redacted_url, self._cafile)
        # The collector finalizes a cycle in any order, and could close the sockets before the
        # `__del__` of a channel's owner posts. This no-op finalizer keeps them out of the cycle.
        weakref.finalize(self, id, self._pool).atexit = False

        self._opener = OpenerDirector()
        self._opener.add_handler(self._pool)  # type: ignore[arg-type]
        if proxy := _find_proxy(parts):
            self._opener.add_handler(ProxyHandler({parts.scheme: proxy}))

    def __reduce__(self) -> tuple[object, ...]:
        return _Client, (self.url, self.headers, self.timeout, self._cafile)

    @property
    def is_closed(self) -> bool:
        return self._pool.is_closed

    def close(self) -> None:
        self._pool.close()
        self._cache = {}

    def read_rows(self, agent_name: str | None, limit: int) -> _Rows:
        # Given the ETag of the cached rows, the built-in server responds with 304 if nothing has
        # changed. With `A-IM: feed` (RFC 3229), it responds with 226 and only the new rows.
        # A follower makes both full and filtered reads, so the latest of each is cached.
        is_filtered = (agent_name, limit) != (None, _NO_LIMIT)
        condition, rows = self._cache.get(is_filtered, ({}, []))
        filters = json.dumps([agent_name, limit] if is_filtered else [])
        response = self.send_request("GET", {_ROWS_HEADER: filters, **condition})
        if response.status_code != 304:
            rows = _parse_rows(response, rows if condition else None)

        # The ETag of another server need not change with the content, and could hide new posts.
        etag = response.headers["ETag"]
        if etag and response.headers["Content-Type"] == _ROWS_MEDIA_TYPE:
            self._cache[is_filtered] = {"If-None-Match": etag, "A-IM": "feed"}, rows

        if _VIEW_HEADER in response.headers:
            rows = _View(rows)
        return _filter_rows(rows, agent_name, limit)  # Other servers send every row.

    def send_request(
        self, method: str, extra_headers: dict[str, str], body: bytes | None = None
    ) -> _Response:
        """Send one request, and return its response or raise HTTPError."""
        from urllib.request import Request

        if self.is_closed:
            raise RuntimeError("the channel is closed")
        if not isinstance(self.headers, _Headers):  # The user has assigned a plain dict.
            self.headers = _Headers(self.headers)

        headers = {"Host": self._host, **self.headers.data, **extra_headers}
        request = Request(self._encoded_url, body, headers, self._host, method=method)
        if self._cookies:
            _call_with_lock(_fork_lock, self._cookies.add_cookie_header, request)

        response: _Response = self._opener.open(request, timeout=self.timeout)
        if "Set-Cookie" in response.headers:  # A load balancer may use one to select the server.
            _call_with_lock(_fork_lock, self._store_cookies, response, request)

        status = response.status_code
        if response.is_success or (status == 304 and "If-None-Match" in extra_headers):
            return response
        status_class = _STATUS_CLASSES.get(status // 100, "Invalid status code")
        message = f"{status_class} '{status} {response.reason_phrase}' for url '{response.url}'"
        raise _make_http_error(
            HTTPStatusError, message, request=response.request, response=response
        )

    def _store_cookies(self, response: _Response, request: Request) -> None:
        from http.cookiejar import CookieJar

        self._cookies = self._cookies or CookieJar()
        urllib_response: Any = SimpleNamespace(info=lambda: response.headers)
        self._cookies.extract_cookies(urllib_response, request)


class _Exchange(io.RawIOBase):
    """A socket wrapper for one request. Each operation gets only the time until `deadline`."""

    def __init__(self, sock: Socket, deadline: float) -> None:
        self._sock = sock
        self._deadline = deadline
        self._chunks: list[bytes] = []
        self._is_at_eof = False
        self.is_sent = False

    def send_request(self, request: Request) -> tuple[HTTPResponse, bytes, bool]:
        """Return the response, its body, and whether the connection is reusable."""
        from http.client import HTTPConnection, IncompleteRead

        connection = HTTPConnection(request.host)
        connection.sock = SimpleNamespace(
            sendall=self._chunks.append,  # A small server may reset a request sent in two writes.
            makefile=lambda mode: io.BufferedReader(self),
            close=lambda: None,  # http.client may call this before the body is read.
        )

        headers = {name.title(): value for name, value in request.header_items()}
        connection.request(request.get_method(), request.selector, request.data, headers)

        with connection.getresponse() as response:
            while response.status < 200:  # http.client treats an interim 102 or 103 as final.
                response.headers = None  # type: ignore[assignment]  # `begin` now parses again.
                response.begin()

            is_success = response.status < 300
            # http.client accepts truncated headers, and a success that interrupts the upload.
            if self._is_at_eof or (is_success and not self.is_sent):
                raise IncompleteRead(b"")
            content = _read_body(response, is_needed=is_success and request.method == "GET")
            is_reusable = response.isclosed() and self.is_sent and not response.will_close
            return response, content, is_reusable

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # Sending here, inside `getresponse`, lets a tracer end its span even if the upload fails.
        if self._chunks:
            unsent = memoryview(b"".join(self._chunks))
            self._chunks.clear()
            with _suppress_os_error():  # A server may reject a body midway. Its response says why.
                while unsent:
                    self._sock.settimeout(_get_remaining_time(self._deadline))
                    unsent = unsent[self._sock.send(unsent) :]
                self.is_sent = True

        self._sock.settimeout(_get_remaining_time(self._deadline))
        size = self._sock.recv_into(buffer)
        self._is_at_eof = not size
        return size


class _ConnectionPool:
    """The urllib handler that owns the idle sockets to one server. urllib's own keeps none."""

    def __init__(self, url: SplitResult, redacted_url: str, cafile: str | None) -> None:
        self._host = url.netloc
        self._is_https = url.scheme == "https"
        self._redacted_url = redacted_url
        self.is_closed = False
        self._idle: deque[tuple[Socket, int, float]] = deque()  # Each has its pid and its expiry.
        self._peer = "", 0.0  # This is the last numeric address, and when it expires.
        self._tls_context = _get_tls_context(cafile) if cafile else None  # Reject a bad file now.

    def add_parent(self, opener: object) -> None:
        """Do nothing. urllib requires this method of every handler."""

    def http_open(self, request: Request) -> _Response:
        """Send `request` once, on an idle connection or a new one. urllib calls this by name."""
        from http.client import HTTPException

        # Errors describe the request without its headers or query, which may include a token.
        summary = SimpleNamespace(method=request.method, url=self._redacted_url)
        deadline = _compute_deadline(request.timeout)
        # For HTTPS, the proxy's credentials belong on the CONNECT, and must not reach the server.
        credentials = request.headers.pop("Proxy-authorization", "") if self._is_https else ""

        sock = exchange = None
        is_reusable = False
        in_progress = threading.Lock()
        try:
            sock = self._pop_reusable_socket()
            with in_progress:
                if not sock:
                    _limit_concurrency(request.host, in_progress, deadline)
                    sock = self._open_socket(request.host, credentials, deadline)
                exchange = _Exchange(sock, deadline)
                response, content, is_reusable = exchange.send_request(request)
            return _Response(summary, response, content)
        except (OSError, HTTPException, ValueError) as error:
            is_timeout = isinstance(error, TimeoutError) and error.errno is None
            if is_timeout and time.monotonic() < deadline:
                raise  # The caller's signal handler raised this, not a socket.
            raise _make_transport_error(error, exchange, summary) from error
        finally:
            if sock and is_reusable:
                self._idle.append((sock, os.getpid(), _compute_deadline(_IDLE_TIMEOUT)))
                if self.is_closed:  # Another thread closed the channel during the request.
                    self.close()
            elif sock:
                sock.close()

    https_open = http_open

    def close(self) -> None:
        self.is_closed = True
        self._pop_reusable_socket()  # None is reusable now, so this closes them all.

    __del__ = close

    def _pop_reusable_socket(self) -> Socket | None:
        """Close idle sockets until one is recent, still connected and not inherited by a fork."""
        while True:
            try:
                sock, pid, expiry = self._idle.popleft()
            except IndexError:
                return None
            is_current = pid == os.getpid() and time.monotonic() < expiry
            if is_current and not self.is_closed and _is_socket_idle(sock):
                return sock
            sock.close()

    def _open_socket(self, peer: str, credentials: str, deadline: float) -> Socket:
        """Connect to `peer`, the server or a proxy. HTTPS uses a tunnel through a proxy."""
        import http.client  # It lacks HTTPSConnection if Python has no ssl module.

        timeout = _get_remaining_time(deadline)
        if self._is_https:
            context = self._tls_context or _get_tls_context()
            tls_connection = http.client.HTTPSConnection(peer, timeout=timeout, context=context)
            if peer != self._host:
                headers = {"Proxy-Authorization": credentials} if credentials else {}
                tls_connection.set_tunnel(self._host, headers=headers)
            return _connect_in_thread(tls_connection, timeout)

        address, expiry = self._peer
        if time.monotonic() < expiry:  # With no name to look up, no thread is needed.
            connection = http.client.HTTPConnection(address, timeout=timeout)
            connection.connect()
            return connection.sock

        sock = _connect_in_thread(http.client.HTTPConnection(peer, timeout=timeout), timeout)
        with _suppress_os_error():  # If the server has reset the connection, the request fails.
            host, port, *scope = sock.getpeername()
            if not any(scope):  # The host of a link-local IPv6 address omits its interface.
                self._peer = f"[{host}]:{port}", _compute_deadline(_IDLE_TIMEOUT)
        return sock


def _connect_in_thread(connection: "HTTPConnection", timeout: float) -> Socket:
    """Return the socket of `connection`. A name lookup has no timeout, so a thread connects."""
    # KeyboardInterrupt in `threading.Thread.start` can leave that module's locks held.
    from _thread import start_new_thread

    errors: list[Exception] = []
    connecting = threading.Lock()
    connecting.acquire()

    def connect() -> None:
        try:
            connection.connect()
        except Exception as error:  # noqa: BLE001 (the calling thread raises it)
            errors.append(error)
            connection.close()
        connecting.release()

    try:
        start_new_thread(connect, ())
    except RuntimeError:  # Python starts no threads while it exits.
        connect()

    if not connecting.acquire(timeout=timeout):
        raise TimeoutError
    if errors:
        raise errors.pop()
    return connection.sock


def _is_socket_idle(sock: Socket) -> bool:
    """Return whether a read would block, which means that the server has not closed `sock`."""
    try:
        sock.settimeout(0)
        sock.recv(1)
    except TimeoutError:  # The caller's signal handler raised this.
        raise
    except OSError as error:
        return type(error).__name__ in ("BlockingIOError", "SSLWantReadError")
    return False


def _get_remaining_time(deadline: float) -> float:
    """Return a finite socket timeout that expires after `deadline`, or raise TimeoutError."""
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return min(seconds, 1e6) + _TIMER_RESOLUTION


def _limit_concurrency(peer: str, in_progress: threading.Lock, deadline: float) -> None:
    """Limit new connections to `peer` to four, because a small server resets any more."""
    # Each request holds its own lock, and waits for that of the fourth request before it. Unlike a
    # semaphore, this has no shared permits that an interrupted request could lose.
    recent_locks = _get_recent_locks(peer)
    recent_locks.append(in_progress)  # In this order, an interrupt cannot shorten the queue.
    earlier_lock = recent_locks.popleft()
    # A slow server must not consume the timeout here, so wait for 2% of it at most.
    if earlier_lock.acquire(timeout=min(0.5, _get_remaining_time(deadline) / 50)):
        earlier_lock.release()


@lru_cache(maxsize=256)
def _get_recent_locks(peer: str) -> deque[threading.Lock]:
    return deque([threading.Lock()] * 4)


def _get_tls_context(cafile: str | None = None) -> SSLContext:
    """Return a context that trusts `cafile`, or else what the environment currently specifies."""
    capath = None
    if cafile is None:  # OpenSSL reads these variables itself, but LibreSSL does not.
        cafile = os.getenv("SSL_CERT_FILE")
        capath = os.getenv("SSL_CERT_DIR")
    return _create_tls_context(cafile, capath, cafile and os.stat(cafile).st_ctime_ns)


@lru_cache(maxsize=16)
def _create_tls_context(cafile: str | None, capath: str | None, changed_at: object) -> SSLContext:
    """Create a context, which is slow. `changed_at` is a cache key, to reload a renewed file."""
    import ssl

    try:
        return ssl.create_default_context(cafile=cafile or None, capath=capath or None)
    except ssl.SSLError as error:
        raise OSError(f"no PEM certificate in {cafile}: {error}") from error


def _encode_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()


def _read_body(response: HTTPResponse, is_needed: bool) -> bytes:
    """Read a body completely if it `is_needed`, and otherwise read at most 1 MiB of it."""
    from http.client import IncompleteRead

    if response.status in (204, 304):
        response.chunked = False  # These have no body, whatever their headers say.

    content = bytearray()
    while is_needed or len(content) < _MIB:
        if is_needed and len(content) + (response.length or 0) > _MAX_RESPONSE_SIZE:
            raise ValueError("the response is over 1 GiB")
        if chunk := response.read(_MIB):
            content += chunk
        elif response.length:  # `read` with a size does not report a truncated body.
            raise IncompleteRead(b"", response.length)
        else:
            break
    return bytes(content)


def _parse_complete_json(response: _Response) -> Any:
    """Return the JSON body of `response`, or None if it is malformed or one page of several."""
    links = ",".join(response.headers.get_all("Link", []))
    if response.status_code != 206 and not re.search(_PAGE_LINK_PATTERN, links):
        with suppress(ValueError, RecursionError):
            return response.json()
    return None


def _parse_rows(response: _Response, cached_rows: _Rows | None) -> _Rows:
    """Return the conversation in `response`. A 226 has only the rows after `cached_rows`."""
    first_rows = cached_rows if response.status_code == 226 else []
    items = _parse_complete_json(response)
    if isinstance(items, list) and first_rows is not None:
        with suppress(LookupError, TypeError):
            if response.headers["Content-Type"] == _ROWS_MEDIA_TYPE:
                return first_rows + list(map(tuple, items))
            return first_rows + _convert_to_rows(items)
    raise _make_body_error(response, "JSON list of messages")


def _make_body_error(response: _Response, expected: str) -> HTTPError:
    message = f"{response.url} responded with {response.status_code} but no complete {expected}"
    return _make_http_error(HTTPError, message, request=response.request, response=response)


def _make_transport_error(
    error: Exception, exchange: _Exchange | None, request: SimpleNamespace
) -> HTTPError:
    """Classify `error`. Without an `exchange` there was no connection, so nothing was sent."""
    from http.client import HTTPException

    error_class: type[HTTPError] = ConnectError
    phase, cause = "Connect", "could not connect"
    if exchange:
        error_class = TransportError
        phase, cause = "Read" if exchange.is_sent else "Write", "no complete response"

    httpx_name = phase + "Error"
    if isinstance(error, TimeoutError):
        error_class = TimeoutException
        httpx_name, cause = phase + "Timeout", "timed out"
    elif exchange and isinstance(error, HTTPException):
        httpx_name = "RemoteProtocolError"

    message = f"{request.method} {request.url}: {cause} ({type(error).__name__}: {error})"
    return _make_http_error(error_class, message, httpx_name, request=request)


def _make_http_error(
    error_class: type[HTTPError], message: str, httpx_name: str = "", **attributes: object
) -> HTTPError:
    """Return an `error_class` that is also the matching error of each httpx that is imported."""
    bases: list[type] = [error_class]
    for module_name in "httpx", "httpx2":
        # After `lazy import httpx`, only the `except` clause would load it, which is too late.
        if module_name in getattr(sys, "lazy_modules", ()):
            with suppress(ImportError):
                _call_with_lock(_fork_lock, __import__, module_name)
        base = getattr(sys.modules.get(module_name), httpx_name or error_class.__name__, None)
        # Test suites put mocks in `sys.modules`, and one module may be an alias of the other.
        if not (isinstance(base, type) and issubclass(base, Exception)):
            continue
        if not issubclass(bases[-1], base):
            bases.append(base)

    if bases[1:]:
        namespace = {"_origin": (error_class, httpx_name)}
        error_class = type(error_class.__name__, tuple(bases), namespace)  # pyright: ignore
    return error_class(message, **attributes)


def _parse_url(url: str) -> tuple[SplitResult, dict[str, str]]:
    """Return `url` as it is sent, and any `user:password@` in it as a header."""
    from base64 import b64encode
    from urllib.parse import quote, unquote_to_bytes, urlsplit

    url = url.strip()
    if dropped := re.search("[#\t\r\n]", url):  # urllib drops these, which merges conversations.
        raise ValueError(f"a URL cannot contain {dropped[0]!r}: write {quote(dropped[0])}")

    try:
        parts = urlsplit(url)
        host = parts.hostname or ""
        netloc = f"[{host}]" if ":" in host else host.encode("idna").decode()
        port = "" if parts.port is None else f":{parts.port}"
    except ValueError:  # Its message may include a password.
        raise ValueError("the URL has a malformed host or port") from None
    if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:%\[\]-]+", netloc):
        raise ValueError("the URL must start with http:// or https://, followed by a host")
    if re.search("[ßς\u200c\u200d]", host):  # Python's codec maps faß to fass, a different host.
        raise ValueError("write this URL's host in its xn-- form")

    # Escape exactly as httpx does, because a server may key its conversations by the raw path.
    safe = "!$%&'()*+,/:;=@[\\]^|"
    path = quote(parts.path or "/", safe)
    if "?" in url:  # The query is joined to the path, because `geturl` drops an empty query.
        path += "?" + quote(parts.query, safe + "?`{}")

    secret = unquote_to_bytes(f"{parts.username or ''}:{parts.password or ''}")
    headers = {} if secret == b":" else {"Authorization": f"Basic {b64encode(secret).decode()}"}
    return parts._replace(netloc=netloc + port, path=path, query=""), headers


def _find_proxy(url: SplitResult) -> str | None:
    """Return the proxy for `url`. urllib ignores `all_proxy`, and proxies loopback requests."""
    from urllib.request import getproxies, proxy_bypass

    host = url.hostname or ""
    proxies = {} if re.fullmatch(_LOOPBACK_PATTERN, host) else getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")

    # In no_proxy, urllib misses a `*` among other names, a scheme, and a bare IPv6 address.
    exemptions = {"*", f"{url.scheme}://{host}", f"{url.scheme}://{url.netloc}"}
    exemptions &= set(re.split(r"[\s,]", proxies.get("no", "")))
    if not proxy or exemptions or proxy_bypass(host) or proxy_bypass(url.netloc):
        return None

    # urllib would send the credentials for an https:// proxy unencrypted, and default to port 443.
    parts = re.fullmatch(_PROXY_PATTERN, proxy.strip())
    if not parts or (port := int(parts["port"] or 80)) > 65535:
        raise ValueError("the proxy must be http://host:port: fix it, or add the host to no_proxy")
    return f"http://{parts['authority']}:{port}"


# --- Server ---

__all__ += ["make_server"]

if TYPE_CHECKING:
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
else:  # `make_server` mixes in the real classes, so that only a server has to import them.
    BaseHTTPRequestHandler = ThreadingHTTPServer = object


def make_server(
    store: _Path | Callable[[str], Channel],
    *,
    token: str,
    host: str = "127.0.0.1",
    port: int = 8765,
    certfile: _Path | None = None,
) -> ThreadingHTTPServer:
    """Return a server, ready to `serve_forever`, with a conversation at each /channels/<name>.

    `store` is the path of a database, or a function that takes a conversation's name and returns
    a new channel. Names come from clients and can be any string, such as "../x", so the function
    must escape a name before it uses it in a path or in SQL. The server keeps at most 20 of these
    channels open, uses each for one request at a time, and closes them.

    `token` is the secret that each request must send, as `Authorization: Bearer <token>`.
    `host` and `port` are the address to listen on. For port 0, read `server_port` afterwards.
    `certfile` is a PEM file with a certificate and its key. If it is given, the server uses TLS.

        POST                           201. A value that is not a string is stored as JSON text.
        GET                            200, with every message and an ETag
          with If-None-Match           304 if nothing has changed
          and also with `A-IM: feed`   226, with only the new messages, if none was changed
        DELETE                         204
        GET /channels                  200, with {"conversations": [...]}, or 501 for a function

    A body may be up to 16 MiB. Each connection has a thread, and is closed after 15 idle seconds.

    Raises ValueError if `token` is empty. Raises OSError if the port is in use, or if `certfile`
    cannot be loaded.
    """
    # During a request, there may be no free descriptor to import the first two with.
    import hashlib  # noqa: F401
    import hmac  # noqa: F401
    import http.server

    if not re.fullmatch(r"\s*[!-~][ -~]*\s*", token or ""):
        raise ValueError("token must be one line of ASCII text, and not empty")

    class Handler(_Handler, http.server.BaseHTTPRequestHandler):  # pyright: ignore
        """`_Handler` with its real base class."""

    class Server(_Server, http.server.ThreadingHTTPServer):
        """`_Server` with its real base class."""

    server = Server((host, port), Handler, token)
    try:
        if certfile is not None:
            server.enable_tls(os.fsdecode(certfile))
        # The store is opened last, so that a busy port or a bad `certfile` creates no database.
        server.store = _FunctionStore(store) if callable(store) else _FileStore(store)
    except BaseException:
        server.server_close()
        raise
    return server


type _ServerResponse = tuple[int, bytes, dict[str, str]]  # These are the status, body and headers.

_MAX_REQUEST_SIZE = 16 * _MIB
_MAX_OPEN_CHANNELS = 20  # Four servers then fit in PostgreSQL's default of 100 connections.
_GRACE_PERIOD = 5
_CHUNK_SIZE = 65_536
_CONVERSATION_PATH_PATTERN = "/channels/(.*[^/])/*"
_ESCAPING_ADVICE = "in a conversation's name, write %3F for ?, %23 for # and %2F for a leading /"


class _FileStore:
    """The conversations in one database, which stays open for as long as the server runs."""

    def __init__(self, path: _Path) -> None:
        self._channel = SqliteChannel(path)

    @contextmanager
    def use_channel(self, name: str) -> Iterator[Channel]:
        channel = copy(self._channel)  # A shallow copy shares the database, even one in memory.
        channel.name = name
        yield channel

    def list_names(self) -> list[str]:
        return self._channel._channel_call(_Connection.list_names)

    def close(self) -> None:
        self._channel.close()


class _FunctionStore:
    """A bounded pool of the channels that `open_channel` returns, with one for each name."""

    def __init__(self, open_channel: Callable[[str], Channel]) -> None:
        self._open_channel = open_channel
        self._idle_channels: dict[str, Channel] = {}  # The least recently used is first.
        self._busy_names: set[str] = set()
        self._condition = threading.Condition()  # It guards both collections.

    @contextmanager
    def use_channel(self, name: str) -> Iterator[Channel]:
        """Yield the channel for `name` with no lock held, so a slow one blocks only that name."""
        busy_names = self._busy_names
        with self._condition:
            while name in busy_names or len(busy_names) >= _MAX_OPEN_CHANNELS:
                self._condition.wait()
            busy_names.add(name)
            channel = self._idle_channels.pop(name, None)
            self._evict_channels(keep_count=_MAX_OPEN_CHANNELS - len(busy_names))

        keep_count = _MAX_OPEN_CHANNELS
        try:
            if channel is None:
                channel = self._open_channel(name)
            yield channel
        except NotImplementedError:  # The channel lacks `clear`, and is still usable.
            raise
        except Exception:
            keep_count = 0  # Its connection may be broken, and those of the others too.
            raise
        finally:
            with self._condition:
                busy_names.remove(name)
                if channel is not None:
                    self._idle_channels[name] = channel
                self._evict_channels(keep_count)
                self._condition.notify_all()

    def list_names(self) -> list[str]:
        raise _RequestError(501, "Cannot list conversations, because the store is a function")

    def close(self) -> None:
        self._evict_channels(keep_count=0)

    def _evict_channels(self, keep_count: int) -> None:
        """Close the idle channels, except for the `keep_count` most recently used."""
        while len(self._idle_channels) > keep_count:
            with suppress(Exception):  # This must not fail a post that is already stored.
                self._idle_channels.pop(next(iter(self._idle_channels))).close()


class _Server(ThreadingHTTPServer):
    """The state that handlers share: the listening socket, the token, the store and the ETags."""

    store: _FileStore | _FunctionStore  # `make_server` sets this once the socket is ready.
    request_queue_size = 1024
    allow_reuse_address = os.name != "nt"  # On Windows this would let two servers bind one port.
    allow_reuse_port = False

    def __init__(self, address: tuple[str, int], handler_class: type, token: str) -> None:
        from socket import AF_INET6

        self.token = token.strip().encode()
        self.clients: set[Socket] = set()
        self._etag_cache = _Cache()

        host, _ = address
        if ":" in host:
            self.address_family = AF_INET6
        super().__init__(address, handler_class)

    def server_bind(self) -> None:
        from socketserver import TCPServer

        TCPServer.server_bind(self)  # HTTPServer's version looks up a name, which can stall.
        self.server_port = self.server_address[1]

    def enable_tls(self, certfile: str) -> None:
        import ssl

        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(certfile)
        except OSError as error:
            raise OSError(f"no certificate and key in {certfile}: {error}") from error
        # Each handshake runs in its client's thread, so a stalled one blocks no other client.
        self.socket = context.wrap_socket(
            self.socket, server_side=True, do_handshake_on_connect=False
        )

    def get_request(self) -> tuple[Socket, object]:
        try:
            return super().get_request()
        except OSError:  # With no free descriptors, retrying immediately would occupy a core.
            time.sleep(_POLL_INTERVAL)
            raise

    def handle_error(self, request: Any, client_address: Any) -> None:
        # An OSError means that a client disconnected, or that shutdown closed a new socket.
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)

    def compute_etags(self, key: object, rows: _Rows, with_ids: bool) -> list[str]:
        """Return the ETag of each prefix of `rows`, from the empty one to the complete one.

        An ETag depends only on the rows, so it stays valid after a restart and on a second server.
        Each is a digest of one row and the previous ETag, so only new rows need to be hashed.
        """
        from hashlib import sha256

        cached_rows, cached_etags = self._etag_cache.get(key, ([], ['"empty"']))
        common_count = len(cached_rows) if rows[: len(cached_rows)] == cached_rows else 0
        etags: list[str] = cached_etags[: common_count + 1]

        new_rows = rows[common_count:]
        for row in new_rows:
            text = f"{etags[-1]}{row if with_ids else row[_AGENT_NAME:_CREATED_AT]!a}"
            etags.append(f'"{sha256(text.encode()).hexdigest()}"')

        # Replace even equal rows, because the store may have reread them into a second copy.
        self._etag_cache.set_entry(key, (rows, etags), new_rows, _CONTENT)
        return etags

    def server_close(self) -> None:
        """Disconnect idle clients, let running requests finish, and close the store."""
        from socket import SHUT_RD, socket

        super().server_close()
        # On Windows a shutdown does not wake the thread of an idle client, so the wait is short.
        deadline = _compute_deadline(0.25 if os.name == "nt" else _GRACE_PERIOD)
        while self.clients and time.monotonic() < deadline:
            for client in self.clients.copy():
                with suppress(OSError):  # A TLS socket's own method would also end encryption.
                    socket.shutdown(client, SHUT_RD)
            time.sleep(_BUSY_INTERVAL)

        if hasattr(self, "store"):  # It is missing if `make_server` failed.
            self.store.close()


class _RequestError(Exception):
    """The server rejects a request. The arguments are the status and the message."""


class _Handler(BaseHTTPRequestHandler):
    """One client's connection. Each request is validated, routed and passed to a channel."""

    server: _Server  # pyright: ignore[reportIncompatibleVariableOverride]
    protocol_version = default_request_version = "HTTP/1.1"
    timeout = 15
    disable_nagle_algorithm = True  # Otherwise each response stalls for 40 ms.

    def handle(self) -> None:
        self.server.clients.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.clients.discard(self.connection)

    def __getattr__(self, name: str) -> object:
        if name.startswith("do_"):  # Every HTTP method, even an unknown one, is validated.
            return self._handle_request
        raise AttributeError(name)

    def _handle_request(self) -> None:
        try:
            raw_name = self._validate_request()
            response = self._route_request(raw_name, self._read_request_body())
        except _RequestError as error:
            self.send_error(*error.args)
        else:
            self._write_response(*response)

    def _validate_request(self) -> str | None:
        """Return the conversation's name as it is in the path, or None for the list of names."""
        from hmac import compare_digest

        # The token is checked first, and in constant time, so that a stranger learns nothing.
        token = re.match("(?i)bearer (.*)", self.headers.get("Authorization", ""))
        if not (token and compare_digest(token[1].strip().encode(), self.server.token)):
            raise _RequestError(401, "the bearer token is missing or wrong")

        # Only a conversation has rows, so a request for rows is not one for the list.
        if self.command == "GET" and self.path == "/channels" and _ROWS_HEADER not in self.headers:
            return None
        if not (path := re.fullmatch(_CONVERSATION_PATH_PATTERN, self.path)):
            raise _RequestError(404, "conversations are at /channels/<name>")
        # Ignoring a query would merge conversations, and accepting "//" would split one.
        if re.search("[?#]|^/channels//", self.path):
            raise _RequestError(400, _ESCAPING_ADVICE)

        if self.command not in ("GET", "POST", "DELETE"):
            raise _RequestError(405, "the method must be GET, POST or DELETE")
        # No store can test a condition and write atomically, and ignoring one could lose a post.
        for name in "If-Match", "If-None-Match", "If-Unmodified-Since":
            if self.command != "GET" and name in self.headers:
                raise _RequestError(400, f"{name} is not supported on a write")
        return path[1]

    def _read_request_body(self) -> bytes:
        length = ",".join(self.headers.get_all("Content-Length", [])).strip()
        if "Transfer-Encoding" in self.headers or (self.command == "POST" and not length):
            raise _RequestError(411, "a body needs a Content-Length")
        if not re.fullmatch("[0-9]{0,30}", length):
            raise _RequestError(400, "Content-Length must be one integer >= 0")
        if (size := int(length or 0)) > _MAX_REQUEST_SIZE:
            raise _RequestError(413, "the body is over 16 MiB")
        if len(body := self.rfile.read(size)) < size:
            raise _RequestError(400, "the body is shorter than its Content-Length")
        return body

    def _route_request(self, raw_name: str | None, body: bytes) -> _ServerResponse:
        try:
            if raw_name is None:
                return 200, _encode_json({"conversations": self.server.store.list_names()}), {}
            name, arguments = self._parse_request(raw_name, body)
            with self.server.store.use_channel(name) as channel:
                return self._call_channel(channel, name, arguments)
        except _RequestError:
            raise
        except NotImplementedError:
            raise _RequestError(405, "this store does not support that method") from None
        except Exception as error:  # Its message may name files or hosts, so only the log has it.
            print(f"storage failed for {self.path!r}: {error!r}", file=sys.stderr)
            raise _RequestError(500, f"storage failed: {type(error).__name__}") from error

    def _parse_request(self, raw_name: str, body: bytes) -> tuple[str, tuple[Any, ...]]:
        """Return the conversation's name, and a POST's message or a GET's filters."""
        from urllib.parse import unquote_to_bytes

        try:
            name = unquote_to_bytes(raw_name.encode("latin-1")).decode()
            if self.command == "POST":
                item = json.loads(body)
                return name, (_get_json_field(item, "agent_name"), _get_json_field(item, "content"))
            filters = json.loads(self.headers.get(_ROWS_HEADER, "[]"))
            return name, _validate_filters(*filters or (None, None))
        except (ValueError, TypeError, RecursionError) as error:
            raise _RequestError(400, f"expected a UTF-8 name and valid JSON: {error}") from None

    def _call_channel(
        self, channel: Channel, name: str, arguments: tuple[Any, ...]
    ) -> _ServerResponse:
        if self.command == "POST":
            channel.post(*arguments)
            return 201, b"", {}
        if self.command == "DELETE":
            channel.clear()
            return 204, b"", {}

        with_ids = _ROWS_HEADER in self.headers
        rows = _read_rows(channel, *arguments)
        etags = self.server.compute_etags((name, arguments, with_ids), rows, with_ids)
        headers = {"ETag": etags[-1]}
        if with_ids:
            headers["Content-Type"] = _ROWS_MEDIA_TYPE
        if isinstance(rows, _View):
            headers[_VIEW_HEADER] = "1"

        client_etag = self.headers.get("If-None-Match", "").removeprefix("W/")  # Proxies add this.
        if etags[-1] in client_etag:
            return 304, b"", headers
        status = 200
        if self.headers["A-IM"] == "feed" and client_etag in etags:  # The client has a prefix.
            status = 226
            headers["IM"] = "feed"
            rows = rows[etags.index(client_etag) :]
        return status, _encode_json(rows if with_ids else _convert_to_messages(rows)), headers

    def _write_response(
        self, status: int, body: bytes, headers: dict[str, str], reason: str | None = None
    ) -> None:
        from shutil import copyfileobj

        self.send_response_only(status, reason)
        headers = {"Date": self.date_time_string(), "Content-Type": "application/json", **headers}
        if self.command == "GET":  # A proxy's cached copy would hide new posts.
            headers["Cache-Control"] = "no-store"
        if status not in (204, 304):
            headers["Content-Length"] = str(len(body))
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()

        if self.command != "HEAD":
            # `timeout` then applies to each chunk, so a slow client still gets a large response.
            copyfileobj(io.BytesIO(body), self.wfile, _CHUNK_SIZE)

    def send_error(self, code: int, message: str | None = None, explain: object = None) -> None:
        """Respond and close the connection, so that an unread body is never parsed as a request."""
        from socket import SHUT_WR

        self._write_response(
            code,
            _encode_json({"error": (message or "the request is malformed")[:200]}),
            # HTTP requires the last two with a 401 and a 405, and allows them with any status.
            {"Connection": "close", "WWW-Authenticate": "Bearer", "Allow": "GET, POST, DELETE"},
            message if code == 501 else None,  # A client's error shows only the reason phrase.
        )

        self.connection.shutdown(SHUT_WR)
        # Closing with unread input resets the connection, and the client could lose the response.
        deadline = _compute_deadline(_GRACE_PERIOD)
        while time.monotonic() < deadline and self.connection.recv(_CHUNK_SIZE):
            pass

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing. The base class would report each idle connection that times out."""


def _get_json_field(item: object, key: str, default: str | None = None) -> str:
    """Return `item[key]` as text, or `default` if it is missing or null.

    A value that is not a string is serialized as JSON, where `str()` would produce Python syntax.
    """
    if type(item) is not dict:
        raise ValueError("a message must be an object with the keys agent_name and content")
    if (value := item.get(key)) is not None:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return _validate_text(text, key)
    if default is None:
        raise ValueError(f"{key} is missing or null, and the keys are {list(item)}")
    return default


# --- Command line ---

__all__ += ["main"]

if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace, _SubParsersAction
else:
    ArgumentParser = Namespace = Any


def main(argv: list[str] | None = None) -> int:
    """Run the command in `argv`, which defaults to the program's arguments.

    Returns the exit status: 0 for success, 1 for a failure, 2 for a usage error, 130 after Ctrl-C
    and 141 for a closed pipe. Standard output has only results. An error is one line on stderr.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows would give a pipe a legacy encoding.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        args = _parse_arguments(sys.argv[1:] if argv is None else argv)
        args.run_command(args)
        sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        for note in getattr(interrupt, "__notes__", []):
            _print_diagnostic(f"interrupted: {note}")
        return 130
    except Exception as error:  # noqa: BLE001 (a traceback could include a URL's password)
        return _report_error(error)
    return 0


def _report_error(error: Exception) -> int:
    """Print `error` as one line, and return the exit status."""
    # Windows reports a closed pipe as an invalid argument, with no file name.
    if isinstance(error, BrokenPipeError) or (
        os.name == "nt" and str(error) == "[Errno 22] Invalid argument"
    ):
        # Python flushes standard output again at exit, which must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141

    status = error.response.status_code if isinstance(error, HTTPStatusError) else 0
    message = f"error: {str(error) or type(error).__name__}{_STATUS_HINTS.get(status, '')}"
    _print_diagnostic("; ".join([message, *getattr(error, "__notes__", [])]))
    return 2 if isinstance(error, _UsageError) else 1


# Arguments

_EXAMPLES = """examples:
  %(prog)s post chat.db Researcher "Lithium is cheap again."
  %(prog)s read chat.db --last 5 --follow
  %(prog)s read chat.db --all --json | %(prog)s import other.db
  %(prog)s serve chat.db
  CHANNELS_TOKEN=... %(prog)s list http://127.0.0.1:8765/channels
  CHANNELS_TOKEN=... %(prog)s read http://127.0.0.1:8765/channels/default
"""
_STATUS_HINTS = {
    400: f": {_ESCAPING_ADVICE}",
    401: ": check CHANNELS_TOKEN",
    404: ": the built-in server's URLs end in /channels/NAME, or in /channels for `list`",
}
# An argument with a scheme, credentials or a query is a URL. It may be secret, so is never printed.
_URL_PATTERN = r"://|^[^/\\:]*:[^/\\@]*@|^[^?]*\?[^=]*="
# This matches a URL without its scheme: a host with a port, or a host followed by /channels.
_SCHEMELESS_URL_PATTERN = r"([\w.-]+|\[.+\])(:\d+(/|$)|/channels(/|$))"


class _UsageError(Exception):
    """The command's arguments are invalid."""


def _create_parser() -> ArgumentParser:
    import argparse

    parser = argparse.ArgumentParser(
        description="A shared conversation for LLM agents.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        exit_on_error=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    add_command = partial(_add_command, parser.add_subparsers(metavar="COMMAND", required=True))

    add = add_command("post", _run_post_command, "add a message")
    add("agent_name", metavar="agent", help="the name of the posting agent")
    add("text", nargs="?", help="default: standard input; put -- before a leading dash")

    add = add_command("read", _run_read_command, "print a conversation")
    add("--agent", help="only this agent's messages")
    add("--last", type=int, metavar="N", help="only the latest N messages")
    add("--follow", action="store_true", help="keep printing messages as they arrive")
    add("--all", action="store_true", help="every conversation in a file, in the order posted")
    add("--json", action="store_true", help="print JSON Lines")

    add = add_command("import", _run_import_command, "add messages from JSON or JSON Lines")
    add("transcript", nargs="?", default="-", help="default, or -: standard input")
    add(
        "--append",
        action="store_true",
        help="add duplicates too; by default, a file skips those that have a timestamp",
    )

    add_command("clear", _run_clear_command, "delete a conversation's messages")

    add = add_command("list", _run_list_command, "print the conversation names", has_name=False)
    add("target", help="a database file, or a URL that ends in /channels")

    add = add_command("backup", _run_backup_command, "copy a database safely", has_name=False)
    add("file")
    add("copy", help="a file that does not exist yet")

    add = add_command("serve", _run_serve_command, "serve a file over HTTP", has_name=False)
    add("file", nargs="?", default="channels.db", help="default: %(default)s")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8765, help="default: %(default)s")
    add("--certfile", metavar="PEM", help="a certificate and its key, to serve HTTPS")
    return parser


def _add_command(
    commands: "_SubParsersAction[ArgumentParser]",
    name: str,
    run_command: Callable[[Namespace], None],
    summary: str,
    has_name: bool = True,
) -> Callable[..., object]:
    """Add a subcommand, and return its `add_argument`. With `has_name`, it takes a conversation."""
    # With -h or abbreviations, the texts "-hello there" and "--n=3 is best" would be options.
    parser = commands.add_parser(
        name,
        help=summary,
        description=summary,
        add_help=False,
        allow_abbrev=False,
        exit_on_error=False,
    )
    parser.set_defaults(run_command=run_command)

    help_flags = ["--help"] if name == "post" else ["-h", "--help"]
    parser.add_argument(*help_flags, action="help", help="show this help")
    if has_name:
        parser.add_argument("target", help="a database file, or a conversation's URL")
        parser.add_argument("--name", help="the conversation in a file (default: default)")
    return parser.add_argument


def _parse_arguments(argv: list[str]) -> Namespace:
    """Return the parsed arguments, with the command's function as `run_command`."""
    from argparse import ArgumentError

    try:
        args = _create_parser().parse_args(argv)
    except ArgumentError as error:
        message = str(error)
        for url in filter(_is_url, argv):
            message = message.replace(url, "URL").replace(repr(url), "URL")
        raise _UsageError(f"{message} (see --help)") from None

    has_unescaped_dash = "-" in (argv[: argv.index("--")] if "--" in argv else argv)
    for key, value in vars(args).items():
        # Many commands take a lone dash for standard input, so storing one would lose the input.
        if value == "-" and has_unescaped_dash and key not in ("transcript", "name", "agent"):
            raise _UsageError(
                f"{key} cannot be a lone -: write -- before it to mean a dash, "
                "or omit a post's text to read standard input"
            )
        if key in ("file", "copy", "transcript", "certfile") and _is_url(value or ""):
            raise _UsageError(f"{key} needs a file, not a URL")

    target = getattr(args, "target", "")
    if re.match(_SCHEMELESS_URL_PATTERN, target) and not os.path.exists(target.partition("/")[0]):
        raise _UsageError("target is no existing file or directory: for a server, add http://")
    return args


def _is_url(argument: str) -> bool:
    return re.search(_URL_PATTERN, argument) is not None


# Commands

_SELECT_ALL = f"""WITH chosen AS (
    SELECT id FROM messages WHERE ?1 IS NULL OR ?1 = CAST(agent_name AS TEXT)
    ORDER BY id DESC LIMIT ?2
) SELECT CAST(channel AS TEXT), {_ROW_COLUMNS} FROM messages WHERE id IN chosen ORDER BY id"""


class _ExistingChannel(SqliteChannel):
    """A channel that creates no file and no table, so reading a backup leaves it unchanged."""

    _channel_may_create = False


def _open_channel(
    args: Namespace, file_channel_class: type[SqliteChannel]
) -> SqliteChannel | HttpChannel:
    if not _is_url(args.target):
        return file_channel_class(args.target, "default" if args.name is None else args.name)
    if args.name is not None:
        raise _UsageError("--name is only for a file: a URL already names its conversation")
    return HttpChannel(args.target, _get_token_header())


def _get_token_header() -> dict[str, str]:
    """Read the token from the environment, because other users can see a command's arguments."""
    token = os.getenv("CHANNELS_TOKEN")
    return {"Authorization": f"Bearer {token}"} if token else {}


def _run_post_command(args: Namespace) -> None:
    """Post the text. Standard input is stored unchanged, including a final newline."""
    text = args.text
    # If standard input is empty, the text was probably given in place of the agent's name.
    if text is None and not (text := sys.stdin.buffer.read().decode("utf-8-sig")):
        raise _UsageError("there is no text to post: give the agent and the text, or pipe it in")
    with _open_channel(args, SqliteChannel) as channel:
        channel.post(args.agent_name, text)


def _run_read_command(args: Namespace) -> None:
    """Print messages. Without --follow, the store applies the filters, which saves memory."""
    if (args.last or 0) < 0:
        raise _UsageError(f"--last must be an int >= 0, got {args.last}")
    if args.all and (args.follow or args.name is not None or _is_url(args.target)):
        raise _UsageError("--all needs a file, and cannot be combined with --name or --follow")

    filters = _validate_filters(args.agent, args.last)
    with _open_channel(args, _ExistingChannel) as channel:
        if args.all and isinstance(channel, SqliteChannel):
            channel._channel_call(_print_all_rows, args, filters)
            return

        name = _get_conversation_name(channel)
        if not args.follow:
            _check_not_empty(channel, args, is_error=args.name is None)
            _print_rows(args, name, _read_rows(channel, *filters))
            return

        rows = _read_rows(channel)
        follower = _Follower(channel, len(rows), "repeat")
        follower.set_first_read(rows)
        _print_rows(args, name, _filter_rows(rows, *filters))
        for rows in _generate_polls(follower, timeout=None):
            _print_rows(args, name, _filter_rows(rows, args.agent))
            if not rows:
                _check_output_is_open()
                time.sleep(_POLL_INTERVAL)


def _get_conversation_name(channel: SqliteChannel | HttpChannel) -> str | None:
    """Return the name of the conversation, or None for a URL that is not under /channels/."""
    from urllib.parse import unquote

    if isinstance(channel, SqliteChannel):
        return channel.name
    path = re.fullmatch(f".+?//[^/]+.*?{_CONVERSATION_PATH_PATTERN}", channel.client.redacted_url)
    return unquote(path[1]) if path else None


def _print_all_rows(connection: _Connection, args: Namespace, filters: tuple[object, ...]) -> None:
    """Stream one snapshot of every conversation."""
    for name, *row in connection.stream_query(_SELECT_ALL, *filters):
        print(_format_row(args, name, row))


def _run_clear_command(args: Namespace) -> None:
    with _open_channel(args, _ExistingChannel) as channel:  # A mistyped path must not be created.
        _check_not_empty(channel, args, is_error=False)
    with _open_channel(args, SqliteChannel) as channel:  # Only this class reports a bind mount.
        channel.clear()


def _run_list_command(args: Namespace) -> None:
    if _is_url(args.target):
        names = HttpChannel.list_conversations(args.target, _get_token_header())
    else:
        os.stat(args.target)  # For this command, a missing file is an error.
        names = SqliteChannel.list_conversations(args.target)
    for name in names:
        print(_escape_control_characters(name))


def _run_backup_command(args: Namespace) -> None:
    with _ExistingChannel(args.file) as channel:
        channel.backup(args.copy)


def _run_serve_command(args: Namespace) -> None:
    """Serve until SIGINT or SIGTERM. If the environment has no token, generate and print one."""
    import signal

    token = os.getenv("CHANNELS_TOKEN", os.urandom(24).hex())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    server = make_server(
        args.file, token=token, host=args.host, port=args.port, certfile=args.certfile
    )

    with server, suppress(KeyboardInterrupt):
        scheme = "https" if args.certfile else "http"
        host = f"[{args.host}]" if ":" in args.host else args.host
        print(f"Serving {args.file} at {scheme}://{host}:{server.server_port}/channels/default")
        if "CHANNELS_TOKEN" not in os.environ:
            print(f"export CHANNELS_TOKEN={token}")
        sys.stdout.flush()
        server.serve_forever()


def _check_not_empty(channel: Channel, args: Namespace, is_error: bool) -> None:
    """Report an empty conversation in a file, because its name may be mistyped."""
    if not isinstance(channel, SqliteChannel) or channel.fetch_messages(limit=1):
        return

    names = channel.list_conversations(channel.path)
    message = f"{channel.path} has no messages in {channel.name!r}"
    if names:
        message += f": choose with --name, from names such as {names[:3]}"
        if is_error:
            raise ValueError(message)
    if names or args.name is not None:
        _print_diagnostic(f"note: {message}")


# Import

_INSERT_RECORD = """INSERT INTO messages (channel, agent_name, content, created_at)
    VALUES (?, ?, ?, COALESCE(NULLIF(?, ''), CURRENT_TIMESTAMP))"""
_STANDARD_KEYS = {"channel", "agent_name", "content", "created_at", "tool_calls"}
# This matches the text between two items. Concatenated files each have a byte order mark.
_SEPARATOR_PATTERN = r"[][,\s\ufeff]*"

_MONTHS = "january february march april may june july august september october november december"
_UTC_PATTERN = r"(\d{4}-\d\d-\d\d[ T](?!24)\d\d:\d\d:\d\d)(\.\d+)?(Z|\+00:00)?"
_UNIX_TIME_PATTERN = r"(\d{10})(\d{3}){0,3}(\.\d*)?"  # The unit may be s, ms, us or ns.
# A date such as 01/03/2027 is omitted, because locales disagree on which number is the month.
_DATE_PATTERNS = (
    r"(?P<year>\d{4})[-/](?P<month>\d\d?)[-/](?P<day>\d\d?)",  # 2024-01-31 or 2024/01/31
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)(?=t)",  # 20240131, if a time follows
    r"([a-z]{3}, )?(?P<day>\d\d?) (?P<month>[a-z]{3,9}) (?P<year>\d{4})",  # Wed, 31 Jan 2024
)
_TIME_PATTERN = r"""(?x:
    [t\s]+ (?P<hour> \d\d | \d(?=:) ) :? (?P<minute> \d\d )
    (?: :? (?P<second> \d\d ) (?: [.,]\d+ )? )?
    \s* (?: z | utc | gmt )?
    \s* (?: (?P<sign> [+-] ) (?P<zone_hours> [01]\d ) :? (?P<zone_minutes> [0-5]\d )? )?
)?"""

# These are the conversation, agent_name, content and timestamp, which is "" if there is none.
type _Record = tuple[str, str, str, str]
_RECORD_TIMESTAMP: Final = 3


class _Transcript:
    """The records to import, and what could not be imported. `name` overrides each `channel`."""

    def __init__(self, name: str | None) -> None:
        self._name = name  # `SqliteChannel` validates it, before anything is stored.
        self.records: list[_Record] = []
        self.ignored_keys: set[str] = set()
        self.unparsed_timestamp = ""  # This is the first timestamp that could not be converted.

    def parse_text(self, text: str) -> None:
        """Add each JSON object in `text`. They may be one to a line, indented, or in a list."""
        decode = json.JSONDecoder().raw_decode
        match_separator: Any = re.compile(_SEPARATOR_PATTERN).match
        index = list_depth = 0
        try:
            while True:
                separator = match_separator(text, index)[0]
                list_depth += separator.count("[") - separator.count("]")
                index += len(separator)
                if index == len(text) and list_depth == 0:
                    return
                item, end = decode(text, index)
                self._add_item(item)
                index = end
        except (ValueError, RecursionError) as error:
            cause = str(error)
            if isinstance(error, json.JSONDecodeError):
                cause = f"not JSON, or truncated ({error.msg})"
            position = f"item {len(self.records) + 1}, line {text.count('\n', 0, index) + 1}"
            raise ValueError(f"{position}: {cause}; nothing was imported") from None

    def _add_item(self, item: Any) -> None:
        name = _get_json_field(item, "channel", "default")
        # Chat APIs give each message a `role`, and sometimes a `name`, which is more specific.
        agent_key = _choose_key(item, "agent_name", "name", "role")
        timestamp_key = _choose_key(item, "created_at", "timestamp")

        if tool_calls := item.get("tool_calls"):
            item["content"] = {"content": item.get("content"), "tool_calls": tool_calls}
        if "content" in item and item["content"] is None:
            raise ValueError("content is null")
        if item.get(agent_key) is None or item.get("content") is None:
            raise ValueError(
                "content and one of agent_name, name or role must be present and not null, but the "
                f"keys are {list(item)!r:.200}. If a key holds the messages, import only that list"
            )

        timestamp = _get_json_field(item, timestamp_key, "")
        if timestamp and (utc_timestamp := _convert_to_utc(timestamp)):
            timestamp = utc_timestamp
        elif not self.unparsed_timestamp:
            self.unparsed_timestamp = timestamp

        self.ignored_keys |= item.keys() - _STANDARD_KEYS - {agent_key, timestamp_key}
        name = name if self._name is None else self._name
        content = _get_json_field(item, "content")
        self.records.append((name, _get_json_field(item, agent_key), content, timestamp))


def _run_import_command(args: Namespace) -> None:
    """Validate the complete transcript, and only then open the target and add to it."""
    transcript = _Transcript(args.name)
    transcript.parse_text(_read_transcript(args.transcript))
    if _is_url(args.target):
        args.name = None  # It has merged the transcript's conversations, and the URL names one.

    with _open_channel(args, SqliteChannel) as channel:
        if isinstance(channel, SqliteChannel):
            _import_to_file(channel, transcript.records, args.append)
        else:
            _import_to_url(channel, transcript)

    if transcript.ignored_keys:
        keys = ", ".join(sorted(transcript.ignored_keys))
        _print_diagnostic(f"note: these keys were ignored: {keys}")
    if transcript.unparsed_timestamp:
        _print_diagnostic(
            f"note: unparsed timestamps, such as {transcript.unparsed_timestamp!r:.60}, were "
            "stored unchanged. Write them as 2024-01-31 10:00, which without a zone means UTC"
        )


def _read_transcript(path: str) -> str:
    with sys.stdin.buffer if path == "-" else open(path, "rb") as file:
        data = file.read()
    if data.startswith(b"SQLite format 3\0"):
        source = "standard input" if path == "-" else path
        raise ValueError(f"{source} is a SQLite database: export it with `read FILE --all --json`")

    # An undecodable byte is kept here, so that the error that rejects it can give its line.
    return data.decode(json.detect_encoding(data), "surrogateescape")


def _import_to_file(channel: SqliteChannel, records: list[_Record], keeps_duplicates: bool) -> None:
    """Add `records` in one transaction, with their conversations and timestamps."""
    conn = channel.conn
    with conn:
        conn.execute("BEGIN IMMEDIATE")  # No other import can run between the check and the insert.
        added = records if keeps_duplicates else _remove_duplicates(conn, records)
        conn.executemany(_INSERT_RECORD, added)
    if channel.conn is not conn:  # It is replaced only if its files were moved or deleted.
        raise OSError(f"{channel.path} or its WAL was removed during the import: run it again")

    names = list(dict.fromkeys(name for name, _, _, _ in added))
    report = f"messages added: {len(added)}"
    if names:
        report += f", to {', '.join(map(repr, names[:10]))}"
    if names[10:]:
        report += f" and {len(names) - 10} more"
    if duplicate_count := len(records) - len(added):
        report += f"; duplicates skipped: {duplicate_count} (--append would add them)"
    if untimed_count := sum(not record[_RECORD_TIMESTAMP] for record in records):
        report += f"; without a timestamp: {untimed_count} (another import would add them again)"
    _print_diagnostic(report)


def _remove_duplicates(conn: Connection, records: list[_Record]) -> list[_Record]:
    """Return the `records` that the file lacks. Each stored row accounts for one equal record."""
    # Without a timestamp, nothing shows that a record is a duplicate.
    stored_counts = {record: 0 for record in records if record[_RECORD_TIMESTAMP]}
    for name in {name for name, _, _, _ in stored_counts}:
        rows = conn.execute(_SELECT_ROWS, (_NO_LIMIT, name, None, _NO_LIMIT))
        for _, agent_name, content, timestamp in rows:
            record = name, agent_name, content, _convert_to_utc(timestamp) or timestamp
            if record in stored_counts:
                stored_counts[record] += 1

    missing_records = []
    for record in records:
        if stored_counts.get(record):
            stored_counts[record] -= 1
        else:
            missing_records.append(record)
    return missing_records


def _import_to_url(channel: HttpChannel, transcript: _Transcript) -> None:
    """Post every record. HTTP cannot send a timestamp, so duplicates cannot be detected."""
    records = transcript.records
    if len({name for name, _, _, _ in records}) > 1:
        raise ValueError(
            "a URL is one conversation, but the transcript has several: give --name to merge them"
        )

    channel.post_many({"agent_name": name, "content": text} for _, name, text, _ in records)
    _print_diagnostic(f"messages added: {len(records)}, to {channel.client.redacted_url}")

    transcript.unparsed_timestamp = ""
    if any(record[_RECORD_TIMESTAMP] for record in records):
        transcript.ignored_keys.add("created_at (the server sets its own timestamps)")


def _choose_key(item: dict[str, Any], standard_key: str, *other_keys: str) -> str:
    """Return `standard_key`, unless it is null and one of `other_keys` has a value."""
    if item.get(standard_key) is not None:
        return standard_key
    return next(filter(item.get, other_keys), standard_key)


def _convert_to_utc(raw_timestamp: str) -> str | None:
    """Return a timestamp in the table's format, or None. One without a zone is assumed to be UTC.

    A pattern must match first, because the standard library's parsers misread other formats.
    """
    from datetime import datetime

    try:
        if match := re.fullmatch(_UTC_PATTERN, raw_timestamp):  # Most need only validation.
            datetime.fromisoformat(match[1])
            return match[1].replace("T", " ")
        if match := re.fullmatch(_UNIX_TIME_PATTERN, raw_timestamp):
            return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(int(match[1])))
        text = " ".join(raw_timestamp.lower().split())
        for date_pattern in _DATE_PATTERNS:
            if match := re.fullmatch(date_pattern + _TIME_PATTERN, text):
                return _format_utc(**match.groupdict("0"))  # An omitted field or sign is "0".
    except ValueError, OverflowError:
        pass  # The date or the time does not exist.
    return None


def _format_utc(month: str, sign: str, zone_hours: str, zone_minutes: str, **fields: str) -> str:
    """Return the UTC time that the named groups of a date pattern and `_TIME_PATTERN` describe."""
    from datetime import datetime, timedelta

    numbers: dict[str, Any] = {key: int(value) for key, value in fields.items()}
    offset = timedelta(hours=int(sign + zone_hours), minutes=int(sign + zone_minutes))
    if not month.isdigit():  # `strptime` parses English month names only in some locales.
        month = str([name.startswith(month) for name in _MONTHS.split()].index(True) + 1)
    return str(datetime(month=int(month), **numbers) - offset)


# Output

# These are control codes, line separators, bidirectional overrides and lone surrogates.
_CONTROL_PATTERN = "[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def _print_rows(args: Namespace, name: str | None, rows: _Rows) -> None:
    for row in rows:
        print(_format_row(args, name, row))
    sys.stdout.flush()


def _format_row(args: Namespace, name: str | None, row: Iterable[Any]) -> str:
    """Return a `row` of the conversation `name` as `read` prints it."""
    _, agent_name, content, created_at = row
    if args.json:
        item = {"agent_name": agent_name, "content": content, "created_at": created_at}
        return json.dumps(item if name is None else {"channel": name, **item})

    # Only a heading starts in column 0, so no line of content can spoof another message.
    if not (agent_name.isprintable() and agent_name[:1].strip()):
        agent_name = repr(agent_name)
    heading = "  ".join(filter(None, [agent_name + ":", created_at, args.all and name]))
    lines = content.rstrip("\r\n").expandtabs(4).replace("\r\n", "\n").split("\n")
    return "\n    ".join(map(_escape_control_characters, [heading, *lines])) + "\n"


def _check_output_is_open() -> None:
    """Raise BrokenPipeError if the pipe's reader has exited. A write may never come to show it."""
    import select

    if sys.platform == "linux":
        poller = select.poll()
        poller.register(1, 0)  # With no requested events, `poll` reports only errors.
        if poller.poll(0):
            raise BrokenPipeError


def _print_diagnostic(text: str) -> None:
    print(_escape_control_characters(text), file=sys.stderr)


def _escape_control_characters(text: str) -> str:
    """Escape what could let a message, which a model or a stranger wrote, control the terminal."""
    return re.sub(_CONTROL_PATTERN, lambda match: ascii(match[0])[1:-1], text)


if __name__ == "__main__":
    sys.exit(main())
