"""Passwords and signatures are never stored by us, and may change between runs."""

import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.manifest import open_manifest
from raydecode.manifest.fingerprint import identify
from raydecode.output import run_manifest
from raydecode.output.migrations import released_fingerprints
from raydecode.runtime import buckets, planner
from raydecode.storage.urls import without_secrets
from tests.support.stored import as_of_first_version, everything_in

JOB = {"backend": "pyav", "num_actors": 0, "sample": rd.Uniform(1), "size": (8, 8)}
SIGNINGS = {
    "S3 v2": "AWSAccessKeyId=K{0}&Expires={0}&Signature={0}&x-amz-security-token={0}",
    "S3 v4": "X-Amz-Algorithm=A&X-Amz-Credential={0}%2F&X-Amz-Date={0}&X-Amz-Signature={0}",
    "GCS v2": "GoogleAccessId={0}&Expires={0}&Signature={0}",
    "GCS v4": "X-Goog-Credential={0}&X-Goog-Expires={0}&X-Goog-Signature={0}",
    "Azure": "sv={0}&spr={0}&st={0}&se={0}&sr=b&sp=r{0}&skoid={0}&ske={0}&sig={0}",
    "CloudFront": "Policy={0}&Signature={0}&Key-Pair-Id={0}",
}


@pytest.mark.parametrize("signing", SIGNINGS.values(), ids=SIGNINGS)
def test_a_url_is_the_same_however_it_is_signed(signing):
    query = signing.format("x")
    assert without_secrets(f"https://me:pw@h/a.mp4?{query}") == "https://h/a.mp4"
    assert without_secrets(f"https://h/a.mp4?versionId=7&{query}") == "https://h/a.mp4?versionId=7"


@pytest.mark.parametrize("query", ["v=1", "st=5&se=9", "Expires=1"])
def test_a_query_that_may_name_the_video_counts(query):
    assert without_secrets(f"https://h/get?{query}") == f"https://h/get?{query}"


class Signed(SimpleHTTPRequestHandler):
    """Serves only the server's current signature. It drops the connections for ``broken``."""

    def do_GET(self):
        if self.server.broken and self.server.broken in self.path:
            return
        if self.path.endswith(f"Signature={self.server.signature}"):
            super().do_GET()
        else:
            self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(copies, short_deadline):
    names = [Path(path) for path in copies(6)]
    handler = partial(Signed, directory=names[0].parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:

        def sign(signature):
            server.signature, query = signature, SIGNINGS["S3 v4"].format(signature)
            root = f"http://me:pw-{signature}@127.0.0.1:{server.server_port}"
            return [f"{root}/{path.name}?{query}" for path in names]

        server.sign, server.broken = sign, None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def stored_text(folder):
    return everything_in(folder).decode(errors="replace")


def interrupted(site, manifest, out, **options):
    site.broken = "004.mp4"
    with pytest.raises(rd.StorageError):
        rd.extract(manifest, out, **JOB, **options)
    site.broken = None
    assert list(out.glob("part-*"))


def assert_whole(out, new):
    rows = pq.read_table(out).sort_by("row_id").to_pylist()
    assert [row["row_id"] for row in rows] == list(range(6))
    assert [row["uri"] for row in rows] == [without_secrets(url) for url in new]


@pytest.mark.parametrize("kind", ["list", "dictionary", "many buckets", "table on S3"])
def test_a_run_resumes_with_new_signatures_and_stores_none(
    site, tmp_path, kind, monkeypatch, request
):
    options = {}
    if kind == "many buckets":
        monkeypatch.setattr(buckets, "BUCKET_ROWS", 3)
    if kind == "table on S3":
        s3 = request.getfixturevalue("s3")
        options = {"storage_options": s3.options}

    def manifest(urls):
        if kind == "table on S3":
            return s3.put("m.csv", "\n".join(["uri", *urls]).encode())
        return (
            pa.table({"uri": pa.array(urls).dictionary_encode()}) if kind == "dictionary" else urls
        )

    old, out = site.sign("first-secret"), tmp_path / "out"
    site.broken = "004.mp4"
    with pytest.raises(rd.StorageError):
        rd.extract(manifest(old), out, **JOB, **options)
    site.broken, new = None, site.sign("second-secret")
    assert rd.extract(manifest(new), out, **JOB, **options).errors == 0
    assert_whole(out, new)
    assert "-secret" not in stored_text(out)


def test_rows_whose_signatures_expired_are_retried_with_new_ones(site, tmp_path):
    old, out = site.sign("first-secret"), tmp_path / "out"
    old[4] = old[4].replace("first", "expired")
    old[5] = without_secrets(old[5])
    assert rd.extract(old, out, **JOB).errors_by_kind == {"unreadable": 2}
    assert "-secret" not in stored_text(out)
    new = site.sign("second-secret")
    assert rd.extract(new, out, retry_errors=True, **JOB).errors == 0
    assert_whole(out, new)


def test_other_videos_under_new_signatures_are_another_run(site, tmp_path):
    rd.extract(site.sign("first"), tmp_path / "out", **JOB)
    with pytest.raises(rd.RunError, match="its rows differ"):
        rd.extract(site.sign("second")[::-1], tmp_path / "out", **JOB)


def test_a_signed_column_beside_the_videos_may_be_signed_again(plain):
    def fingerprint(query):
        return identify(
            open_manifest([{"uri": plain, "poster": f"https://h/a.jpg?{query}"}])
        ).fingerprint

    assert fingerprint("sig=1") == fingerprint("sig=2") != fingerprint("v=2&sig=2")


def identify_with_secrets(manifest):
    return replace(identify(manifest), fingerprint=[*released_fingerprints(manifest)][-1])


@pytest.mark.parametrize("signature", ["first", "second"])
def test_a_folder_that_stored_its_signatures_resumes(site, tmp_path, monkeypatch, signature):
    old, out = site.sign("first"), tmp_path / "out"
    with monkeypatch.context() as as_released:
        as_released.setattr(planner, "redacted", lambda unit: unit)
        as_released.setattr(run_manifest, "identify", identify_with_secrets)
        interrupted(site, old, out)
    as_of_first_version(out)
    assert "Signature=first" in stored_text(out / "_plan")

    new = site.sign(signature)
    with pytest.raises(rd.RunError, match="its rows differ"):
        rd.extract(new[::-1], out, **JOB)
    assert rd.extract(new, out, **JOB).errors == 0
    assert_whole(out, new)


def test_the_releases_fingerprint_of_signed_urls_is_still_known():
    manifest = open_manifest(["https://me:pw@h/a.mp4?Expires=1&Signature=s"])
    released = "017857a7bdf640613b1648de0670c894201d18ad6fedb10f6aa1a07352ea8253"
    assert released in released_fingerprints(manifest)


@pytest.mark.parametrize("place", ["root", "manifest", "video"])
def test_a_password_that_is_not_in_the_users_rows_is_stored_nowhere(web, plain, tmp_path, place):
    web.put("a.mp4", plain)
    web.put("m.csv", b"uri\na.mp4\ngone.mp4\n")

    def job(password):
        root = web.url().replace("://", f"://me:{password}@")
        if place == "root":
            return ["a.mp4", "gone.mp4"], {"root": root}
        return root + ("m.csv" if place == "manifest" else "a.mp4"), {}

    for password in ("hunter2", "hunter3"):
        source, options = job(password)
        assert rd.extract(source, tmp_path / "out", retry_errors=True, **JOB, **options).frames == 1
    rd.build_index(source, tmp_path / "index", backend="pyav", num_actors=0, **options)
    assert "a.mp4" in stored_text(tmp_path / "out/_plan")
    assert "hunter" not in stored_text(tmp_path)
