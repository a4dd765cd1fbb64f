"""A bad video fails only the frames that its fault touches, and says why."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from raydecode.errors import VideoError
from raydecode.stats import Stats
from raydecode.storage import Storage, VideoRef
from raydecode.video import limits
from raydecode.video.decode.open_video import OpenVideo
from tests.support.awkward import H264, encode
from tests.support.oracle import decode_all
from tests.video.engine import BACKENDS, errors, make, opened, read, wrong

both_backends = pytest.mark.parametrize("backend", BACKENDS)
small_and_large = pytest.mark.parametrize("large", [False, True], ids=["small", "header-only"])


def refusal(path):
    with pytest.raises(VideoError) as caught, opened(path):
        pass
    return caught.value


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    """What the broken MP4 files were before they broke, and the same in other containers."""
    folder = tmp_path_factory.mktemp("intact")
    return {
        "mp4": make(folder, "a.mp4", encode(f"{H264} -movflags +faststart")),
        **{kind: make(folder, f"a.{kind}", encode(H264)) for kind in ("mkv", "ts", "avi", "flv")},
        "fragments": make(folder, "b.mp4", encode(f"{H264} -movflags frag_keyframe+empty_moov")),
    }


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("no_such_file.mp4", "not_found", "does not exist"),
        ("broken_empty.mp4", "empty_file", "empty"),
        ("broken_error_page.mp4", "not_a_video", "HTML"),
        ("broken_audio_only.mp4", "no_video_stream", "sound only"),
        ("broken_audio_with_cover.mp4", "no_video_stream", "only cover art"),
        ("broken_truncated_moov_last.mp4", "truncated", "before the end of its index"),
    ],
)
def test_a_file_with_no_frames_is_refused_with_its_cause(awkward_videos, name, kind, words):
    error = refusal(awkward_videos / name)
    assert error.kind == kind
    assert words in str(error)


def test_a_byte_range_that_starts_inside_a_video_is_no_video(awkward_videos):
    source = Storage().open(VideoRef(str(awkward_videos / "av1_plain.mp4"), 1000, 500), Stats())
    with pytest.raises(VideoError) as caught:
        OpenVideo(source, "pyav", Stats())
    assert caught.value.kind == "not_a_video"


@both_backends
@small_and_large
@pytest.mark.parametrize(
    ("name", "kind", "may_fail"),
    [
        ("broken_truncated_moov_first.mp4", "truncated", range(45, 100)),
        ("broken_damaged.mp4", "damaged", range(36, 72)),
        ("broken_bit_rot.mp4", "damaged", range(24, 48)),
    ],
)
def test_damage_fails_only_the_frames_that_depend_on_it(
    awkward_videos, intact, name, kind, may_fail, large, backend
):
    with opened(awkward_videos / name, backend, large=large) as video:
        results = read(video)
    failed = errors(results)
    assert len(results) == 100
    assert wrong(results, decode_all(intact["mp4"], backend)) == []
    assert failed.keys() <= set(may_fail)
    assert {error.kind for error in failed.values()} == {kind}
    for frame in range(0, 100, 7):
        with opened(awkward_videos / name, backend, large=large) as video:
            alone = errors(read(video, [frame]))
        assert bool(alone) == (frame in failed)
        assert all(f"frame {frame} needs packet" in str(error) for error in alone.values())


def outcomes(path, spoiled, folder):
    """What each spoiled copy of a video gives, unless it is refused whole."""
    copy = folder / f"spoiled{path.suffix}"
    for trial, data in enumerate(spoiled):
        backend = BACKENDS[trial % 2]
        copy.write_bytes(data)
        try:
            with opened(copy, backend, large=trial % 4 > 1) as video:
                results = read(video)
        except VideoError:
            continue
        yield results, decode_all(path, backend)


def places(data, count):
    """Spread over the file, from past an MP4's tables, whose damage can pass for another video."""
    first, rng = max(0, data.find(b"mdat")), random.Random(0)
    return [first + int((k + rng.random()) * (len(data) - first) / count) for k in range(count)]


CONTAINERS = ["mp4", "fragments", "mkv", "ts", "avi", "flv"]


@pytest.mark.parametrize("container", [*CONTAINERS, "webm"])
def test_a_truncated_file_gives_true_frames_and_then_errors(
    awkward_videos, intact, tmp_path, container
):
    path = intact.get(container, awkward_videos / "vp9_alt_ref.webm")
    data = path.read_bytes()
    given = 0
    for results, truth in outcomes(path, (data[:at] for at in places(data, 24)), tmp_path):
        assert wrong(results, truth) == []
        assert errors(results) or len(results) == len(truth)
        assert {error.kind for error in errors(results).values()} <= {"truncated"}
        given += len(results) - len(errors(results))
    assert given > 24 * 25


@pytest.mark.parametrize("size", [64, 4096])
@pytest.mark.parametrize("container", CONTAINERS)
def test_a_blanked_block_leaves_true_frames_and_errors(intact, tmp_path, container, size):
    data = intact[container].read_bytes()
    spoiled = (
        (data[:at] + bytes(size) + data[at + size :])[: len(data)] for at in places(data, 24)
    )
    given = 0
    for results, truth in outcomes(intact[container], spoiled, tmp_path):
        assert wrong(results, truth) == []
        given += len(results) - len(errors(results))
    assert given > 24 * 20


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_flipped_byte_never_puts_another_frame_in_a_frames_place(intact, tmp_path, container):
    data = intact[container].read_bytes()
    spoiled = (data[:at] + bytes([data[at] ^ 0x5A]) + data[at + 1 :] for at in places(data, 24))
    noticed = 0
    for results, truth in outcomes(intact[container], spoiled, tmp_path):
        others = {frame.tobytes() for frame in truth}
        assert not any(results[frame].tobytes() in others for frame in wrong(results, truth))
        noticed += bool(errors(results))
    assert noticed >= 6


@pytest.mark.parametrize("fault", ["lost", "payload start", "slice start"])
def test_a_frame_that_vanishes_from_a_transport_stream_renumbers_nothing(intact, tmp_path, fault):
    data = intact["ts"].read_bytes()
    starts = [at for at in range(0, len(data), 188) if data[at + 1 : at + 3] == b"\x41\x00"]
    at, following = starts[31:33]
    if fault == "lost":
        data = data[:at] + data[following:]
    else:
        code = data.index(b"\0\0\1\xe0" if fault == "payload start" else b"\0\0\1\x01", at)
        assert code < following
        data = data[:code] + b"\x55\x55\x55" + data[code + 3 :]
    ((results, truth),) = outcomes(intact["ts"], [data], tmp_path)
    assert wrong(results, truth) == []
    assert 24 < min(errors(results)) <= 32


def test_a_matroska_block_with_a_damaged_id_renumbers_nothing(intact, tmp_path):
    with opened(intact["mkv"]) as video:
        payload = int(video.index.packets.offset[31])
    data = bytearray(intact["mkv"].read_bytes())
    data[data.rindex(0xA3, 0, payload - 4)] = 0xF9
    ((results, truth),) = outcomes(intact["mkv"], [data], tmp_path)
    assert wrong(results, truth) == []
    assert 24 < min(errors(results)) <= 32


@pytest.mark.parametrize("name", [b"mooF", bytes(4)])
def test_a_fragment_with_a_damaged_name_renumbers_nothing(intact, tmp_path, name):
    head, *fragments = intact["fragments"].read_bytes().split(b"moof")
    data = b"moof".join([head, *fragments[:2]]) + name + b"moof".join(fragments[2:])
    ((results, truth),) = outcomes(intact["fragments"], [data], tmp_path)
    assert wrong(results, truth) == []
    assert 40 < min(errors(results)) <= 48


@pytest.mark.parametrize("container", ["ts", "avi"])
def test_a_lost_first_keyframe_does_not_pass_for_a_late_start(intact, tmp_path, container):
    data = intact[container].read_bytes()
    at = data.index(b"\0\0\1\x65") - 200
    (tmp_path / "spoiled").write_bytes(data[:at] + bytes(400) + data[at + 400 :])
    assert refusal(tmp_path / "spoiled").kind == "damaged"


@pytest.mark.parametrize("container", ["flv", "fragments"])
def test_a_cut_between_two_packets_is_noticed(intact, tmp_path, container):
    with opened(intact[container]) as video:
        end = int(video.index.packets.offset[30] + video.index.packets.size[30])
    data = intact[container].read_bytes()[: end + 4 * (container == "flv")]
    ((results, truth),) = outcomes(intact[container], [data], tmp_path)
    assert wrong(results, truth) == []
    assert {error.kind for error in errors(results).values()} == {"truncated"}


def test_damage_in_one_thread_is_not_blamed_on_anothers_video(awkward_videos, intact):
    def failures(path):
        with opened(path, "torchcodec") as video:
            return len(errors(read(video)))

    with ThreadPoolExecutor(4) as pool:
        counts = list(
            pool.map(failures, [intact["mp4"], awkward_videos / "broken_bit_rot.mp4"] * 8)
        )
    assert counts == [0, 24] * 8


@pytest.mark.parametrize("suffix", [".mp4", ".m3u8"])
@pytest.mark.parametrize(
    "script",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile {}\n",
    ],
    ids=["hls", "concat"],
)
def test_a_playlist_opens_nothing_that_it_names(intact, tmp_path, monkeypatch, script, suffix):
    (tmp_path / "real.ts").write_bytes(intact["ts"].read_bytes())
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for target in ("real.ts", f"http://127.0.0.1:{server.getsockname()[1]}/real.ts"):
            playlist = tmp_path / f"playlist{suffix}"
            playlist.write_text(script.format(target))
            error = refusal(playlist)
            assert error.kind == "not_a_video"
            assert "a playlist" in str(error)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_picture_over_the_limit_is_refused_before_it_is_decoded(intact, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PIXELS", 160 * 96 - 1)
    error = refusal(intact["mp4"])
    assert error.kind == "too_large"
    assert "160x96" in str(error)


def test_a_video_with_too_many_packets_is_refused(intact, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PACKETS", 99)
    assert {refusal(intact[container]).kind for container in ("mp4", "mkv")} == {"too_large"}
