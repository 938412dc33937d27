"""Keeps the native runner's prefixes in a folder, for later processes.

A file holds only the pages that no other file has, so the turns of a conversation form a chain of files. The folder may
hold the user's other files too. So a file counts as ours only if both its name and its content say so.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import secrets
import stat
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ...checkpoints.permissions import belongs_to_user, create_private_folder
from ...engine.prefix_cache.cache import Folder, Found
from ...engine.prefix_cache.text import Text
from ...runners.interface import Parked, Runner
from ...runners.native.library import cpp
from ...runners.native.parked import ParkedPages
from ...runners.native.runner import NativeRunner
from ...runners.native.snapshots import Snapshot
from .files import MAGIC, UNFINISHED, DamagedFileError, PrefixFile, SavedState

_SUFFIX = ".prefix"
_NAME = re.compile(rf"[0-9a-f]{{32}}-[0-9a-f]{{16}}(\{_SUFFIX}|\{UNFINISHED})")
# An owner may hold an API key. So many rounds make it slow to try keys against the name of a file.
_HASH_ROUNDS = 20_000
# Rows that wait to be written hold their memory. Past this many, a row is not saved.
_MOST_WAITING = 64
# Beside a prefix in memory, one on disk is read only if it has this many tokens more.
_WORTH_READING = 32


@functools.lru_cache(maxsize=1024)
def _scope_of(identity: str, owner: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", owner.encode(), identity.encode(), _HASH_ROUNDS, 16).hex()


class _Match(NamedTuple):
    """A file, with the number of tokens for which its text has the keys and values of another, and privacy's limit."""

    file: PrefixFile
    common: int
    allowed: int

    @property
    def reach(self) -> int:
        return min(self.common, self.file.length)

    @property
    def allowed_reach(self) -> int:
        return min(self.allowed, self.file.length)


def _chain(matches: list[_Match], start: int) -> list[_Match]:
    """Returns the files that in turn hold the most tokens of a text after its first `start`."""
    chain = []
    while further := [m for m in matches if m.file.first_page * cpp.page_entries <= start < m.reach]:
        chain.append(max(further, key=lambda match: match.reach))
        start = chain[-1].reach
    return chain


class PrefixFolder(Folder):
    """Threads and processes may share it. It writes on a thread of its own, which ends before the process does.

    Args:
        path: It is created if it is missing.
        max_bytes: Past this size, the files that were used longest ago are deleted.
        say: Tells the user, once, of a prefix that could not be saved.
    """

    def __init__(self, path: Path, max_bytes: float, say: Callable[[str], None]) -> None:
        create_private_folder(path)
        self.path = path
        self._max_bytes = max_bytes
        self._say = say
        self._has_complained = False
        self._headers: dict[str, PrefixFile] = {}  # By the file's name, which no other content ever gets.
        self._writer = ThreadPoolExecutor(1, "tidar-prefixes")
        self._places = threading.Semaphore(_MOST_WAITING)

    def read(self, identity: str, text: Text, runner: Runner, known: Parked | None, length: int) -> Found:
        assert isinstance(runner, NativeRunner)
        if length and len(text.tokens) - length < _WORTH_READING:
            return Found(None, 0)
        matches = self._matches(identity, text)
        matched = text.usable(max([match.allowed for match in matches], default=0))
        while True:
            try:
                return Found(self._read(matches, text, runner, known, length), matched)
            except DamagedFileError as error:
                _delete(error.path)  # So that its text is saved again.
                matches = [match for match in matches if match.file.path != error.path]

    def _read(
        self, matches: list[_Match], text: Text, runner: NativeRunner, known: Parked | None, start: int
    ) -> Parked | None:
        if not (chain := _chain(matches, start)):
            return None
        # Any file may give pages. But where the prefix ends must not depend on a text that privacy hides.
        ends = [match.allowed_reach for match in matches if match.allowed_reach <= chain[-1].reach]
        length = text.usable(max(ends, default=0))
        states = []
        if runner.has_states:
            states = [
                (min(state.end, match.allowed, length), match.file, index)
                for match in matches
                for index, state in enumerate(match.file.states)
                if state.settled <= min(match.allowed, length)
            ]
            length = max([end for end, _, _ in states], default=0)
        if length < (start + _WORTH_READING if start else 1):
            return None
        size = cpp.page_entries
        cache = known.cache.prefix(start // size * size) if isinstance(known, ParkedPages) else runner.new_cache()
        for match in chain:
            first, end = start // size, min(match.reach, length)
            with match.file.opened() as file:
                cache.reserve(first * size, end)
                for index in range(first, -(-end // size)):
                    match.file.read_page(file, index, cache.page(index))
            start = end
            if end == length:
                break
        last = None
        if states:
            end, source, index = max(states, key=lambda state: state[0])
            state = cpp.MixerState(runner.new_cache().state)
            with source.opened() as file:
                state.load(source.read_state(file, index))
            last = Snapshot(state, end, source.states[index].is_fork)
            _note_use([source])
        _note_use([match.file for match in chain])
        return ParkedPages(length, cache, last, [last] if last and last.is_fork else ())

    def save(self, identity: str, text: Text, row: Parked) -> None:
        assert isinstance(row, ParkedPages)
        if self._places.acquire(blocking=False):
            self._writer.submit(self._save_or_say, identity, text, row)

    def wait(self) -> None:
        self._writer.submit(int).result()

    def _save_or_say(self, identity: str, text: Text, row: ParkedPages) -> None:
        try:
            self._save(identity, text, row)
        except Exception as error:
            if not self._has_complained:
                self._has_complained = True
                self._say(f"Cannot save a prefix in {self.path}: {error}.")
        finally:
            self._places.release()

    def _save(self, identity: str, text: Text, row: ParkedPages) -> None:
        matches, length = self._matches(identity, text), min(row.length, len(text.tokens))
        chain = _chain(matches, 0)
        _note_use([match.file for match in chain])
        held = min(length, chain[-1].reach) if chain else 0
        snapshots = [snapshot for snapshot in row.snapshots if not _has_state(matches, snapshot)]
        has_ends = any(match.common >= length and {*text.ends} <= {*match.file.text.ends} for match in matches)
        if held == length and has_ends and not snapshots:
            return
        pages = range(held // cpp.page_entries, -(-length // cpp.page_entries))
        blocks = [row.cache.page(index).data for index in pages] + [snapshot.state.saved() for snapshot in snapshots]
        size = sum(map(len, blocks))
        if size > self._max_bytes:
            raise OSError(f"it takes {size / 1e9:.2f} GB, and the folder may take {self._max_bytes / 1e9:g}")
        scope = _scope_of(identity, repr(text.privacy.owner))
        path = self.path / f"{scope}-{secrets.token_hex(8)}{_SUFFIX}"
        states = [SavedState(snapshot.state.settled, snapshot.end, snapshot.is_fork) for snapshot in snapshots]
        self._make_room(self._max_bytes - size)
        PrefixFile(path, scope, text, length, pages.start, states).write(blocks)
        _note_use([match.file for match in chain])
        self._make_room(self._max_bytes)  # Its header counts too.

    def _matches(self, identity: str, text: Text) -> list[_Match]:
        """Compares a text with those in the files of its model and its owner."""
        scope = _scope_of(identity, repr(text.privacy.owner))
        text = dataclasses.replace(text, privacy=dataclasses.replace(text.privacy, owner=None))
        names = set(self._names())
        headers = {name: header for name, header in self._headers.items() if name in names}
        matches = []
        for name in sorted(name for name in names if name.startswith(scope) and name.endswith(_SUFFIX)):
            try:
                if name not in headers and _is_ours(self.path / name):
                    headers[name] = PrefixFile.read(self.path / name)
            except DamagedFileError:
                _delete(self.path / name)
            except OSError:
                continue
            file = headers.get(name)
            if file is not None and file.scope == scope and (common := text.common(file.text)):
                matches.append(_Match(file, common, text.allowed(file.text, common)))
        self._headers = headers
        return matches

    def _names(self) -> list[str]:
        try:
            return list(filter(_NAME.fullmatch, os.listdir(self.path)))
        except OSError:  # The user has deleted the folder.
            return []

    def _make_room(self, most_bytes: float) -> None:
        """Deletes the files that were used longest ago, until the rest take at most so many bytes."""
        create_private_folder(self.path)
        files: dict[Path, os.stat_result] = {}
        for path in filter(_is_ours, (self.path / name for name in self._names())):
            with contextlib.suppress(FileNotFoundError):
                files[path] = path.stat()
        size = sum(status.st_size for status in files.values())
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
            if size <= most_bytes:
                break
            _delete(path)
            size -= files[path].st_size


def _has_state(matches: list[_Match], snapshot: Snapshot) -> bool:
    return any(
        state.settled <= snapshot.state.settled and snapshot.end <= min(state.end, match.allowed)
        for match in matches
        for state in match.file.states
    )


def _is_ours(path: Path) -> bool:
    try:
        if not (stat.S_ISREG(path.lstat().st_mode) and belongs_to_user(path)):
            return False
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):  # Another process may have been quicker.
        path.unlink()


def _note_use(chain: list[PrefixFile]) -> None:
    """Makes files the newest, and the first of a chain last: without it the others are of no use."""
    for file in reversed(chain):
        with contextlib.suppress(OSError):
            now = time.time_ns()  # The file system's own clock is too coarse to keep their order.
            os.utime(file.path, ns=(now, now))
