"""Pairs a manifest's rows with a plan's, and decides what becomes of each row of the plan.

Two rows pair if they ask for the same frames of the same video. A video is known first by where it
lies, and failing that by its bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np

from raydecode.errors import RunError, StorageError
from raydecode.output.append.changes import Present, Verdict, for_each
from raydecode.output.append.row_keys import Rows, Video
from raydecode.output.retries import GONE, LISTED, UNLISTED
from raydecode.reader.spec import JobSpec
from raydecode.storage.source import same_version
from raydecode.storage.urls import is_local
from raydecode.video.index.model import Ints

Key = Callable[[Video], Hashable | None]
"""What two videos must have in common to pair. None pairs with nothing."""


@dataclass(frozen=True)
class Fates:
    """Each array has an entry for each row of the plan."""

    partner: Ints
    """Its position in the manifest, or -1."""
    is_redone: np.ndarray
    is_relabelled: np.ndarray
    """Its samples stay, with the manifest's columns."""
    is_dropped: np.ndarray
    removal: np.ndarray
    counts: dict[str, int]
    names: dict[str, list[str]]
    """These two are for the `Report`."""


def by_place(old: Rows, new: Rows) -> Ints:
    """For each old row, the position of the new one whose video lies where its own did, or -1.

    A name that is looked up in archives counts before its place, as its archive may come or go.
    """
    partner = np.full(len(old.row_id), -1)
    keys: list[Key] = [
        lambda v: v.label if v.is_looked_up else None,
        lambda v: None if v.is_looked_up and not v.is_valid else (v.id, v.member),
        lambda v: (v.id.uri, v.member) if v.member else None,
    ]
    for key in keys:
        _pair(partner, old, new, key, key)
    return partner


def _pair(
    partner: Ints, old: Rows, new: Rows, old_key: Key, new_key: Key, among: Ints | None = None
) -> None:
    """Pairs the old rows that have no ``partner`` with such new rows, or with those ``among``."""
    olds = np.flatnonzero(partner < 0)
    olds = olds[np.argsort(old.removal[olds], kind="stable")]
    news = np.setdiff1d(np.arange(len(new.row_id)) if among is None else among, partner)
    numbers: dict[Hashable, int] = {}

    def numbered(rows: Rows, positions: Ints, key: Key) -> Ints:
        distinct, places = np.unique(rows.source[positions], return_inverse=True)
        keys = (tuple(map(key, rows.sources[each])) for each in distinct)
        found = [-1 if None in each else numbers.setdefault(each, len(numbers)) for each in keys]
        return np.array(found, np.int64)[places]

    if not (len(olds) and len(news)):
        return
    old_videos = numbered(old, olds, old_key)
    if not numbers:
        return
    new_videos = numbered(new, news, new_key)
    for columns in (("request", "values"), ("request",)):
        sides = []
        for rows, positions, videos, is_free in (
            (old, olds, old_videos, partner[olds] < 0),
            (new, news, new_videos, ~np.isin(news, partner)),
        ):
            at = positions[is_free := is_free & (videos >= 0)]
            keys = np.rec.fromarrays([videos[is_free], *(getattr(rows, c)[at] for c in columns)])
            sides += [at, np.asarray(keys).view(f"S{keys.itemsize}")]
        places = _matches(sides[1], sides[3])
        partner[sides[0][places >= 0]] = sides[2][places[places >= 0]]


def _matches(keys: np.ndarray, others: np.ndarray) -> Ints:
    """For each key, the place of an equal one of the others, or -1. Repeats are paired in order."""
    order, other_order = np.argsort(keys, kind="stable"), np.argsort(others, kind="stable")
    keys, others = keys[order], others[other_order]
    at = np.searchsorted(others, keys) + np.arange(len(keys)) - np.searchsorted(keys, keys)
    has_match = at < np.searchsorted(others, keys, side="right")
    places = np.full(len(keys), -1)
    places[order[has_match]] = other_order[at[has_match]]
    return places


class Matcher:
    def __init__(self, old: Rows, new: Rows, spec: JobSpec, present: Present, prune: bool) -> None:
        self._old, self._new, self._spec = old, new, spec
        self._present, self._prune = present, prune
        self._uris = {video.id.uri for source in new.sources for video in source}
        self._partner = by_place(old, new)
        self._changed: set[str] = set()

    def fates(self) -> Fates:
        old, new, partner = self._old, self._new, self._partner
        self._pair_by_bytes(partner)
        _pair(partner, old, new, _start_of_range, _start_of_range)
        self._refuse_doubts()
        is_paired, verdict = partner >= 0, self._verdicts()
        is_missing = is_paired & (verdict == Verdict.MISSING)
        if self._prune and is_missing.sum() == len(new.row_id):
            raise RunError("none of the manifest's videos is there, so prune would delete them all")

        # A video that was moved over another is stored under that one's row.
        onto = np.where(is_paired, len(new.row_id), -1)
        self._pair_by_bytes(onto, among=partner[is_paired & (verdict == Verdict.CHANGED)])
        is_absorbed = ~is_paired & (onto >= 0)

        # A row whose archive has gone keeps its samples and its place, so that it can come back.
        is_lost = self._of_pairs(_is_lost)
        has_new_values = is_paired & ~is_lost & (old.values != new.values[partner])
        differs = has_new_values | (is_paired & ~is_lost & (old.place != new.place[partner]))
        is_redone = is_paired & np.isin(verdict, (Verdict.UNSURE, Verdict.CHANGED))
        is_redone |= is_missing & old.is_begun & (self._prune | ~old.has_samples)
        is_redone |= is_lost & ~old.has_samples
        # A row that was gone may lack samples, and a transform is given the row's columns.
        is_redone |= is_paired & ~is_missing & (old.removal == GONE) & old.has_work
        is_redone |= differs & ~is_missing & bool(self._spec.options.transform)
        is_redone |= has_new_values & ~is_missing & bool(self._spec.options.geometry_columns)

        removal = self._removals(~is_paired & ~is_absorbed)
        removal[is_lost & ~is_redone] = GONE
        is_empty = ~old.has_samples & (old.is_begun | (removal == GONE))
        is_dropped = ~is_paired & (is_absorbed | is_empty | self._prune)
        is_moved = is_absorbed | self._of_pairs(lambda a, b: (a.id, a.member) != (b.id, b.member))
        is_moved &= ~is_lost
        is_changed = is_paired & (verdict == Verdict.CHANGED)
        is_removed = (~is_paired & ~is_absorbed) | (is_missing & old.has_samples)
        named = {
            "changed": is_changed,
            "relabelled": has_new_values & ~is_changed,
            "moved": is_moved & ~is_changed,
            "pruned" if self._prune else "removed": is_removed & ~is_empty,
            "unverified": is_paired & (verdict == Verdict.UNSURE),
        }
        counts = {
            "rows_added": len(new.row_id) - int(is_paired.sum()),
            "rows_removed": int(is_removed.sum()),
            "rows_changed": int((is_changed | has_new_values).sum()),
            "rows_moved": int(named["moved"].sum()),
        }
        names = {
            kind: videos
            for kind, chosen in named.items()
            if chosen.any() and (videos := self._names(chosen))  # An invalid row names none.
        }
        if is_changed.any():  # A step's other cameras are done again too, but haven't changed.
            names["changed"] = sorted(self._changed)
        return Fates(partner, is_redone, differs & ~is_redone, is_dropped, removal, counts, names)

    def _pair_by_bytes(self, partner: Ints, among: Ints | None = None) -> None:
        """Videos of one content pair if the old one is gone, or is called the same.

        So a copy of a dataset counts as moved, but a second file with the same bytes is new.
        """
        old, new, present = self._old, self._new, self._present
        olds = _videos(old, np.flatnonzero((partner < 0) & old.has_samples))
        free = np.setdiff1d(np.arange(len(new.row_id)), partner) if among is None else among
        if not (olds and (news := _videos(new, free))):
            return
        stamps = for_each(lambda video: present.stamp(video.url), news, self._uris)
        sizes = {stamp.size for stamp in stamps} - {0}
        labels = {video.label for video in news}
        olds = [v for v in olds if _size(v) in sizes or (not _size(v) and v.label in labels)]
        found = for_each(self._state_of, olds, (video.id.uri for video in olds))
        states = dict(zip(olds, found, strict=True))
        known = {_size(video) for video, (_, digest) in states.items() if digest}
        news = [v for v, stamp in zip(news, stamps, strict=True) if known & {stamp.size, None}]
        found_now = for_each(lambda video: present.digest(video.url), news, self._uris)
        digests = dict(zip(news, found_now, strict=True))

        def old_key(trait: str, called: str, video: Video) -> Hashable | None:
            is_gone, digest = states.get(video, (False, None))
            if digest is None or not (is_gone or (called == "label" and among is None)):
                return None
            if trait == "digest":
                value: Hashable = digest
            elif digest or (trait != "etag" and (among is not None or not is_gone)):
                return None
            elif trait == "etag":
                read = video.read if video.read and not is_local(video.id.uri) else None
                value = read and read.modified and (read.size, read.modified, video.id.offset)
            else:
                value = _size(video) if trait == "size" else not _size(video)
            return (value, getattr(video, called, None)) if value else None

        def new_key(trait: str, called: str, video: Video) -> Hashable | None:
            now = present.stamp(video.url)
            traits: dict[str, Hashable] = {
                "digest": digests.get(video),
                "size": now.size,
                "none": True,
            }
            traits["etag"] = now.size, now.modified, video.id.offset
            return traits[trait], getattr(video, called, None)

        # Without a digest or an ETag in common, the video is done again: see `Present.compare`.
        ways = [(trait, called) for trait in ("digest", "etag") for called in ("label", "name", "")]
        for way in (*ways, ("size", "name"), ("none", "label")):
            _pair(partner, old, new, partial(old_key, *way), partial(new_key, *way), among)

    def _state_of(self, video: Video) -> tuple[bool, str]:
        """Of a video that the manifest no longer has: whether it is gone, and its digest."""
        digest = video.read.digest if video.read else ""
        if video.member and video.id.uri in self._uris:
            return True, digest
        verdict = self._verdict_in_place(video)
        if not digest and verdict is not None and verdict <= Verdict.UNSURE:
            digest = self._present.digest(video.id)
        return verdict is not None and verdict >= Verdict.CHANGED, digest

    def _verdict_in_place(self, video: Video) -> Verdict | None:
        """None if its store doesn't answer, which needn't stop a manifest that lies elsewhere."""
        try:
            if not self._present.is_hidden(video.id):
                return self._present.compare(video.read, video.id, video.id)
        except StorageError:
            pass
        return None

    def _refuse_doubts(self) -> None:
        """A release that recorded no versions may have left nothing but a name to go by."""
        old, new, partner = self._old, self._new, self._partner
        is_left = (partner < 0) & old.has_samples & (old.removal == LISTED)
        olds = [video for video in _videos(old, np.flatnonzero(is_left)) if not _size(video)]
        if self._prune or not olds:
            return
        added = _videos(new, np.setdiff1d(np.arange(len(new.row_id)), partner))
        news = {v.name: v for v in added}
        # That release also kept only a digest of a URL's query, which a new token changes.
        signed = {v.id.uri.partition("?")[0]: v for v in added if v.url != v.id}
        for video in olds:
            head, has_query, _ = video.id.uri.partition("?")
            twin = signed.get(head) if has_query else None
            if twin or ((twin := news.get(video.name)) and self._state_of(video)[0]):
                raise RunError(
                    f"append can't tell whether {video} has moved to {twin}, as an "
                    "earlier raydecode read it and recorded nothing of its bytes. If it has, add "
                    "--prune. If not, first append a manifest that has neither of the two"
                )

    def _verdicts(self) -> np.ndarray:
        """For each old row that has a partner."""
        old, new, partner, present = self._old, self._new, self._partner, self._present
        rows = np.append(np.arange(len(partner)), old.also_read[0])
        sources = np.append(old.source, old.also_read[1])[is_paired := partner[rows] >= 0]
        rows = rows[is_paired]
        pairs = np.stack([sources, new.source[partner[rows]], old.is_begun[rows]], axis=1)
        distinct, places = np.unique(pairs, axis=0, return_inverse=True)
        cases = [
            (list(zip(old.sources[was], new.sources[now], strict=True)), is_begun)
            for was, now, is_begun in distinct.tolist()
        ]
        pinned = {now.url.uri for videos, _ in cases for was, now in videos if was.pin}
        spec = self._spec
        pins = spec.storage.content_versions_of(pinned)

        def verdict_of(was: Video, now: Video, is_begun: bool) -> Verdict:
            if _is_lost(was, now):
                return Verdict.MISSING
            if now.is_valid and not was.is_valid:
                self._changed.add(now.label)
                return Verdict.CHANGED
            verdict = Verdict.SAME
            if is_begun and was.is_valid:
                place = now.url if was.id == now.id else was.id
                verdict = present.compare(was.read, place, now.url)
            if verdict == Verdict.CHANGED:
                self._changed.add(str(now))
            if was.pin and not same_version(pins.get(now.url.uri, was.pin), was.pin):
                return max(verdict, Verdict.UNSURE)
            return verdict

        found = for_each(
            lambda case: max(verdict_of(*pair, case[1]) for pair in case[0]), cases, self._uris
        )
        verdicts = np.zeros(len(partner), np.int8)
        np.maximum.at(verdicts, rows, np.array(found, np.int8)[places.ravel()])
        return verdicts

    def _removals(self, is_unlisted: np.ndarray) -> np.ndarray:
        """Only a byte range can come to hold another video without that being noticed."""
        old = self._old
        removal = np.where(is_unlisted, np.maximum(old.removal, UNLISTED), LISTED).astype(np.int8)
        is_asked = (removal == UNLISTED) & (not self._prune)
        busy = set(old.source[is_asked & old.has_work].tolist())

        def is_gone(source: int) -> bool:
            for video in old.sources[source]:
                is_range = video.id.offset or video.id.length is not None
                if not video.id.is_in_file or (video.member and video.id.uri in self._uris):
                    return True
                if video.is_valid and (is_range or source in busy):
                    verdict = self._verdict_in_place(video)
                    if verdict != Verdict.SAME and (is_range or verdict != Verdict.UNSURE):
                        return True
            return False

        sources = np.unique(old.source[is_asked])
        uris = (video.id.uri for each in sources for video in old.sources[each])
        gone = sources[np.array(for_each(is_gone, sources.tolist(), uris), bool)]
        removal[is_asked & np.isin(old.source, gone)] = GONE
        return removal

    def _of_pairs(self, test: Callable[[Video, Video], bool]) -> np.ndarray:
        """For each old row, whether it has a partner and some camera's two videos pass the test."""
        old, new, is_paired = self._old, self._new, self._partner >= 0
        rows = np.flatnonzero(is_paired & (old.place != new.place[self._partner]))
        pairs = zip(old.source[rows], new.source[self._partner[rows]], strict=True)
        passes = np.zeros(len(is_paired), bool)
        passes[rows] = [any(map(test, old.sources[a], new.sources[b])) for a, b in pairs]
        return passes

    def _names(self, is_chosen: np.ndarray) -> list[str]:
        """Of these old rows' videos, as they are called now."""
        has_no_new = (self._partner < 0) | self._of_pairs(_is_lost)
        videos = _videos(self._new, self._partner[is_chosen & ~has_no_new])
        videos += _videos(self._old, np.flatnonzero(is_chosen & has_no_new))
        return sorted(set(map(str, videos)))


def _videos(rows: Rows, positions: Ints) -> list[Video]:
    sources = (rows.sources[each] for each in np.unique(rows.source[positions]))
    return list(dict.fromkeys(video for each in sources for video in each if video.is_valid))


def _is_lost(was: Video, now: Video) -> bool:
    """Whether it was in some archive, and is now in none."""
    return was.is_valid and not now.is_valid


def _size(video: Video) -> int | None:
    return video.read.size if video.read else video.size


def _start_of_range(video: Video) -> Hashable | None:
    """A video in a blob may have been replaced by one of another length."""
    return (video.id.uri, video.id.offset) if video.id.length and not video.member else None
