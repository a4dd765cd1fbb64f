"""The rule for what in a URL is secret, and that nothing stored or printed holds one."""

import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raydecode as rd
from raydecode.manifest import open_manifest
from raydecode.manifest.rows import URI
from raydecode.manifest.secrets import stored_rows
from raydecode.output.migrations import _url_in_plan, as_stored_today, released_fingerprints
from raydecode.reader.requests import WorkUnit
from raydecode.storage import VideoRef
from raydecode.storage.secrets import redact, without_secrets
from raydecode.stores import index_store
from raydecode.stores.migrations import url_in_key
from tests.support.command import invoke
from tests.support.stored import everything_in

HERE = {"backend": "pyav", "num_actors": 0}
JOB = {**HERE, "sample": rd.Uniform(1), "size": (8, 8)}
NAMES = """sig Signature X-Amz-Signature token access_token accessToken X-Amz-Security-Token
api_key apikey apiKey api-key key subscription-key password pwd secret client_secret auth auth_key
Authorization jwt hdnts hmac sessionid private_token X-Plex-Token wsSecret rlkey
__token__""".split()  # noqa: SIM905
JWT = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJTRUNSRVQifQ.SECRETSECRET"


@pytest.mark.parametrize("name", NAMES)
def test_a_credential_goes_and_what_names_the_file_stays(name):
    for url, kept in {
        "https://h/a.mp4?{}": "https://h/a.mp4",
        "https://h/a.mp4?{}&expires=9&versionId=3": "https://h/a.mp4?versionId=3",
        "https://h/get?id=7&{}&quality=720": "https://h/get?id=7&quality=720",
        "https://h/videos/71?{}": "https://h/videos/71",
        "https://h/get?id=7;t=1;{}": "https://h/get?id=7;t=1",
        "https://h/a.mp4#{}": "https://h/a.mp4",
        "s3://bucket/a.mp4?{}": "s3://bucket/a.mp4",
        "a.mp4?{}": "a.mp4",
    }.items():
        signed = url.format(f"{name}=SECRET")
        assert without_secrets(signed) == kept
        assert redact(f"can't read '{signed}', nor {signed}: gone") == (
            f"can't read '{kept}', nor {kept}: gone"
        )


@pytest.mark.parametrize(
    "url",
    [
        "https://h/watch?v=dQw4w9WgXcQ&author=me&keyword=cat&design=1&keyframe=5",
        "https://h/uc?id=1A2b3C4d5E6f7G8h9I0jKlMn&export=download",
        "https://h/a.mp4?versionId=3HL4kqtJlcpXroDTDmJ.rmSpXd3dIbrHY&generation=1700000000000000",
        "https://h/get?bucket=b&key=videos/a.mp4",
        "https://h/get?video_key=abc&asset=0b9c6d1e-77aa-4c1f-9f0e-3d2b1a4c5e6f",
        "https://h/a%3Fb%3Dc.mp4#t=5,9",
        "https://h/a.mp4?key=cam1&pass=2&session=3&sign=thanks&code=US",
        "https://h/a.mp4?start=2024-01-01T10:00:00Z&codec=h264_high_1080p&c=Summer-sale-2024",
        "https://h/recording?session_id=12&sessionId=13",
        "/videos/which?key=of the two.dav",
        "https://h/a.mp4?",
        "/videos/what?.mp4",
    ],
)
def test_a_url_without_a_secret_stays_as_it_is(url):
    assert without_secrets(url) == redact(url) == url


@pytest.mark.parametrize(
    "url",
    [
        "https://h/download?token=SECRET{}",
        "https://h/v1/get.php?dl=1&key=SECRET{}",
        "https://h/a.mp4?h=abcd1234-1234-4abc-9abc-12345678901{}",
        "https://h/s3/get?key=SECRET{}",
        "https://h/2024/download?token=SECRET{}",
        "https://h/get?v=2&api-version=3&key=SECRET{}",
        "https://h/recording?session_id=SECRET{}",
        "https://h/play?jwt=" + JWT + "{}",
        "https://h/a.mp4?unheard_of=SECRET0123456789abc{}",
        "https://h/api/clip?code=SECRET0123456789abc{}",
        "https://h/get" + "?a=" * 2000 + "?sig=SECRET{}",
        "https://h/a.mp4?SECRET0123456789abc{}",
        "https://h/" + JWT + "{}/a.mp4",
        "https://h/fetch?url=https%3A%2F%2Fme%3ASECRET%40g%2F{}.mp4%3Fsig%3DSECRET",
        "https://h/{}.mp4%3Fsig%3DSECRET",
        "https://h/{}.mp4;jsessionid=SECRET",
    ],
    ids=lambda url: url[:60],
)
def test_videos_stay_distinct_where_a_secret_may_be_what_names_them(url):
    first, second = (without_secrets(url.format(number)) for number in (1, 2))
    assert first != second
    assert "SECRET" not in first + redact(f"at {url.format(1)}: gone")
    assert without_secrets(first) == first


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.sampled_from(["https://h/a.mp4", "https://me:pw@h/get", "a.mp4", "s3://b/7"]),
    st.lists(
        st.tuples(
            st.sampled_from([*NAMES, "id", "expires", "se", "code", "x", "url"]),
            st.sampled_from(["", "1", "b.mp4", "Ab3" * 6, JWT, "http://g/c?sig=1"]),
        ).map("=".join),
        max_size=4,
    ),
)
def test_a_stored_url_is_stored_as_it_is(head, pairs):
    stored = without_secrets(f"{head}?{'&'.join(pairs)}")
    assert without_secrets(stored) == stored


def test_urls_are_cleaned_at_any_depth_and_other_text_stays():
    def table(query):
        url = f"https://h/a.mp4{query}"
        blob = b"\x02CSEDBOLB" + len(url).to_bytes(4, "little") + url.encode() + bytes(16)
        category = pa.array([url, "https://h/b.mp4", url, None]).dictionary_encode()
        columns = {
            URI: [url] * 4,
            "descriptor": [blob, blob, None, b"other"],
            "category": category.cast(pa.dictionary(pa.int8(), pa.string())),
            "nested": [None, {"urls": [url, None], "n": 1}, {"urls": None, "n": 2}, None],
            "map": pa.array([[("k", url)], [(url, url)], None, []], pa.map_(pa.utf8(), pa.utf8())),
            "note": [f"{url} shows it best"] * 4,
            "caption": ["see https://h/?token=1", "why? key=1", "a=b", None],
        }
        return pa.table(columns)[1:]

    assert stored_rows(table("?token=SECRET")) == table("")


def test_local_files_whose_names_look_signed_have_their_own_indexes():
    first, second = (VideoRef(f"/videos/a.mp4?sig={number}") for number in (1, 2))
    assert set(index_store.keys_of(first)).isdisjoint(index_store.keys_of(second))


def test_a_released_plans_url_is_known_under_a_new_token():
    old = [_url_in_plan(f"https://h/{each}token=old") for each in ("a.mp4?", "get?id=1&")]
    manifest = open_manifest(["https://h/a.mp4?token=new", "https://h/get?id=2&token=new"])
    same, other = as_stored_today(manifest)(WorkUnit(pa.table({URI: old})))[URI].to_pylist()
    assert same == "https://h/a.mp4"
    assert other != "https://h/get?id=2"


@pytest.fixture
def jobs(web, plain, tmp_path):
    """By kind, a manifest and its options, given a secret. Most name a missing video too."""
    web.put("a.mp4", plain)
    web.put("m.csv", b"uri\na.mp4\ngone.mp4\n")
    with tarfile.open(web.folder / "a.tar", "w") as tar:
        tar.add(plain, "a.mp4")
    root, ids = web.url(), ["a", "gone"]

    def make(secret):
        rows, private = [{"id": each} for each in ids], root.replace("://", f"://me:{secret}@")
        return {
            "template": (rows, {"uri_template": f"{root}{{id}}.mp4?cam=1&sig={secret}"}),
            "template's password": (rows, {"uri_template": private + "{id}.mp4"}),
            "template's column": (
                [row | {"pass": secret} for row in rows],
                {"uri_template": root + "{id}.mp4?token={pass}"},
            ),
            "relative template": (rows, {"uri_template": f"{{id}}.mp4?sig={secret}", "root": root}),
            "video": (f"{root}a.mp4?token={secret}", {}),
            "tar": (f"{root}a.tar?api_key={secret}", {}),
            "list": ([f"{private}{each}.mp4?Expires=1&Signature={secret}" for each in ids], {}),
            "relative": ([f"{each}.mp4?sig={secret}" for each in ids], {"root": root}),
            "signed root": ([f"{each}.mp4" for each in ids], {"root": f"{root}?sv=1&sig={secret}"}),
            "manifest": (f"{private}m.csv?access_token={secret}", {}),
        }

    return make


KINDS = ["template", "template's password", "template's column", "relative template", "video"]
KINDS += ["tar", "list", "relative", "signed root", "manifest"]


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_stored_or_printed_has_a_secret_and_a_new_one_is_the_same_job(
    jobs, kind, tmp_path, caplog, capfd
):
    said = []
    for secret in ("SECRET-one", "SECRET-two"):
        source, options = jobs(secret)[kind]
        for name in ("parquet", "webdataset", "images", "huggingface"):
            out, keep = tmp_path / name, {"on_error": "keep"} if name == "parquet" else {}
            report = rd.extract(
                source, out, format=name, retry_errors=True, **JOB, **keep, **options
            )
            assert report.frames == 1
            said += [report, report.to_dict(), invoke("status", out), invoke("errors", out)]
        if secret == "SECRET-one":
            said.append(rd.build_index(source, tmp_path / "index", **HERE, **options))
            said.append(rd.build_proxies(source, tmp_path / "proxies", size=32, **HERE, **options))
    for folder, hits in (("index", "index_hits"), ("proxies", "proxy_hits")):
        reading = {"sample": "uniform:1", "size": 16, folder: tmp_path / folder}
        with rd.FrameReader(backend="pyav", on_error="skip", **reading, **options) as reader:
            assert len(reader.read(source)) == getattr(reader.stats, hits) == 1
    assert b"/a." in everything_in(tmp_path / "parquet/_plan")
    assert b"SECRET" not in everything_in(tmp_path)
    assert "SECRET" not in f"{said} {caplog.text} {capfd.readouterr()}"


def test_a_local_path_with_a_signature_is_missing_without_showing_it(plain, tmp_path, caplog):
    (tmp_path / "m.csv").write_text("uri\ngone.mp4?sig=SECRET\n")
    with pytest.raises(rd.RunError, match=r"gone\.mp4: the file does not exist") as caught:
        rd.extract(tmp_path / "m.csv", tmp_path / "out", **JOB)
    assert (
        b"SECRET" not in everything_in(tmp_path / "out") + f"{caught.value}{caplog.text}".encode()
    )


def test_the_output_keeps_the_parameters_that_tell_videos_apart(web, plain, tmp_path):
    urls = [f"{web.put('get', plain)}?id={number}" for number in (1, 2)]
    rd.extract([f"{url}&token=SECRET" for url in urls], tmp_path, **JOB)
    assert sorted(pq.read_table(tmp_path)["uri"].to_pylist()) == urls


@pytest.mark.parametrize(
    ("url", "key", "fingerprint", "planned"),
    [
        ("https://me:pw@h/a.mp4?id=7&token=t", "d0bd62cccba5", "4d5c3d55891d", "?72ebd6fd2c2e5bd2"),
        ("https://h/a.mp4?sv=1&sr=b&sig=s", "cdc7846cabc1", "1be07046801a", "?4e3cc790a203b0e5"),
        ("https://h/a.mp4?id=7", "893a02333217", "9b0428c6efe2", "?ef8eb0057586b90a"),
        ("https://h/a.mp4", "be07d22a95d6", "1be07046801a", ""),
    ],
)
def test_what_the_second_release_stored_of_a_url_is_recognised(url, key, fingerprint, planned):
    manifest = open_manifest([url])
    assert key in [each.hex()[:12] for each in index_store.keys_of(VideoRef(url))]
    assert fingerprint in [each[:12] for each in released_fingerprints(manifest)]
    unit = WorkUnit(pa.table({URI: [f"https://h/a.mp4{planned}"]}))
    assert as_stored_today(manifest)(unit)[URI].to_pylist() == [without_secrets(url)]


def test_an_index_and_proxies_under_released_keys_are_found(web, plain, tmp_path, monkeypatch):
    rows = [f"{web.put('a.mp4', plain)}?token=SECRET"]
    with monkeypatch.context() as as_released:
        as_released.setattr(index_store, "key_of", lambda v: index_store._key(v, url_in_key(v.uri)))
        rd.build_index(rows, tmp_path / "index", **HERE)
        rd.build_proxies(rows, tmp_path / "proxies", size=32, **HERE)
    for folder, hits in (("index", "index_hits"), ("proxies", "proxy_hits")):
        reading = {"sample": "uniform:1", "size": 16, folder: tmp_path / folder}
        with rd.FrameReader(backend="pyav", **reading) as reader:
            assert len(reader.read(rows)) == getattr(reader.stats, hits) == 1
