"""How many requests, bytes and round trips reading costs."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydecode.stats import take_counts
from raydecode.storage import remote
from raydecode.storage.filesystems import filesystem
from raydecode.storage.source import MAX_GAP, MAX_REQUEST, merge, read_ranges
from tests.support.servers import s3_options

KB = 1 << 10
SCATTERED = [(at, at + KB) for at in range(200 * KB, 5000 * KB, 75 * KB)]


@given(st.lists(st.tuples(st.integers(0, 9 << 20), st.integers(0, 3 << 20)), max_size=12))
def test_merged_requests_cover_their_ranges_and_waste_little(pairs):
    wanted = [(start, start + size) for start, size in sorted(pairs)]
    rest = iter(wanted)
    for (first, last), count in merge(wanted):
        served = list(itertools.islice(rest, count))
        assert all(first <= start <= stop <= last for start, stop in served)
        waste = last - first - sum(stop - start for start, stop in served)
        assert waste <= (count - 1) * MAX_GAP
        assert last - first <= MAX_REQUEST
    assert next(rest, None) is None


def test_neighbours_share_a_request_and_distant_ranges_do_not(server, opened, large, stats):
    source = opened(server.put("a.bin", large))
    wanted = [(300 * KB, 301 * KB), (310 * KB, 311 * KB), (900 * KB, 901 * KB)]
    server.proxy.clear()
    take_counts(stats)

    assert list(read_ranges(source, wanted)) == [large[slice(*span)] for span in wanted]
    traffic = server.proxy.traffic()
    assert (traffic.requests, traffic.bytes) == (stats.requests, stats.bytes_read) == (2, 12 * KB)


def test_ranges_are_all_asked_for_before_any_is_wanted(web, opened, large):
    source = opened(web.put("a.bin", large))
    web.proxy.fail("stall")
    pending = read_ranges(source, SCATTERED)
    while web.proxy.traffic().most_at_once < len(SCATTERED):
        pass
    web.proxy.heal()

    assert list(pending) == [large[slice(*span)] for span in SCATTERED]


def test_fetching_runs_no_further_ahead_than_its_budget(web, opened, large, monkeypatch):
    monkeypatch.setattr(remote, "AHEAD_BYTES", 3 * KB)
    source = opened(web.put("a.bin", large))
    web.proxy.clear()
    for taken, _ in enumerate(read_ranges(source, SCATTERED[:20]), start=1):
        assert web.proxy.traffic().requests <= taken + 3


@pytest.mark.parametrize(
    ("size", "hint", "requests"), [(9, None, 1), (2**20, 2**20, 1), (2**20, None, 2)]
)
def test_a_small_video_is_fetched_whole_once(server, opened, large, size, hint, requests):
    source = opened(server.put("a.bin", large[:size]), size_hint=hint)
    assert source.read(0, size) == b"".join(read_ranges(source, [(0, 5), (5, size)]))
    assert (server.proxy.traffic().requests, server.proxy.traffic().bytes) == (requests, size)


@pytest.mark.parametrize(("hint", "later"), [(5 << 20, 0), (None, 1)])
def test_an_index_at_the_end_costs_one_request(web, opened, large, hint, later):
    source = opened(web.put("a.bin", large), size_hint=hint)
    web.proxy.clear()
    for start in range(len(large) - 15 * KB, len(large), 5 * KB):
        assert source.read(start, start + 5 * KB) == large[start : start + 5 * KB]
    assert web.proxy.traffic().requests == later


def test_a_server_that_ignores_range_is_downloaded_from_once(server, opened, large, stats):
    url = server.put("a.bin", large)
    opened(url)
    server.proxy.fail("ignore_range")
    take_counts(stats)
    source, wanted = opened(url, 100), SCATTERED[:6]
    assert list(read_ranges(source, wanted)) == [large[100:][slice(*span)] for span in wanted]
    assert stats.bytes_read == len(large)


@pytest.mark.parametrize("anon", [False, True])
def test_reads_carry_the_users_options_for_s3(web, opened, anon):
    web.put("a é", b"a")
    extra = {"ExpectedBucketOwner": "123", "ACL": "private"}  # Only a write takes the second.
    options = s3_options(web.proxy.url) | {"anon": anon, "requester_pays": True}
    options["s3_additional_kwargs"] = extra
    root, sent = f"s3://{web.folder.name}", []
    client = filesystem(root, options, own_retries=True)[0].s3
    client.meta.events.register("before-send.s3", lambda request, **_: sent.append(request.headers))

    assert opened(f"{root}/a é", options=options).read(0, 1) == b"a"
    (headers,) = sent
    assert headers["x-amz-request-payer"] == b"requester"
    assert headers["x-amz-expected-bucket-owner"] == b"123"
    assert ("Authorization" in headers) != anon


def test_a_small_object_costs_one_request_whatever_its_name(s3, opened):
    for name in ("a", "b c", "d%e", "f?g#h", "é+~*"):
        opened(s3.put(name, b"content"))
    assert s3.proxy.traffic().requests == 5
