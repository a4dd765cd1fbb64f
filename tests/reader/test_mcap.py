"""Topics of MCAP logs as videos."""

import io
import itertools
import json
import random
import struct

import numpy as np
import pytest
from foxglove import messages
from mcap.reader import make_reader
from mcap.writer import Writer
from PIL import Image

import raydecode as rd
from tests.support.command import invoke, run
from tests.support.sources import EPOCH, camera, decoded, foxglove_log, packets, ros_log
from tests.support.tables import numbers, pixels

CODECS = "h264", "h265", "vp9", "av1", "jpeg", "png"


def read(source, **options):
    return rd.FrameReader(**{"on_error": "keep", "backend": "pyav", **options}).read(source)


def chunks_of(path):
    return make_reader(io.BytesIO(path.read_bytes())).get_summary().chunk_indexes


@pytest.fixture
def log(tmp_path):
    return foxglove_log(tmp_path / "a.mcap", camera("/front", "h264", packets("h264")))


@pytest.mark.parametrize("write", [foxglove_log, ros_log])
@pytest.mark.parametrize("compression", ["", "zstd", "lz4"])
@pytest.mark.parametrize("codec", CODECS)
def test_any_frames_are_those_of_a_start_to_end_decode(tmp_path, codec, compression, write):
    rng = random.Random(f"{codec} {compression} {write.__name__}")
    for late in (0, 3):
        data = packets(codec)[late:]
        path = write(tmp_path / f"{late}.mcap", camera("/front", codec, data), compression)
        truth = decoded(codec, data)
        assert len(truth) == (40 if not late else 37 if codec in ("jpeg", "png") else 30)
        reader = rd.FrameReader(backend="pyav", num_threads=rng.choice([1, 2]))
        for _ in range(3):
            wanted = rng.choices(range(len(truth)), k=4)
            np.testing.assert_array_equal(
                reader.get_frames_at(path, wanted), [truth[n] for n in wanted]
            )
        table, sent = reader.read(path), np.arange(len(data))[-len(truth) :]
        np.testing.assert_array_equal(pixels(table), truth)
        assert table["message_index"].to_pylist() == sent.tolist()
        assert table["log_time"].to_pylist() == (EPOCH + sent * 40_000_000).tolist()
        np.testing.assert_allclose(table["frame_time"], np.arange(len(truth)) / 25)
    assert (
        numbers(read(path, backend="auto"))
        == numbers(read(path, backend="torchcodec"))
        == numbers(table)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"use_chunks": False},
        {"emit_message_indexes": False},
        {"emit_chunk_indexes": False},
        {"repeat_channels": False, "repeat_schemas": False},
    ],
)
def test_a_log_without_indexes_is_read_through(tmp_path, options):
    path = foxglove_log(tmp_path / "a.mcap", camera("/a", "h264", packets("h264")), **options)
    assert numbers(read(path, sample="every:7")) == [*range(0, 40, 7)]


@pytest.mark.parametrize("compression", ["", "zstd", "lz4"])
def test_a_log_that_was_cut_off_gives_the_frames_that_it_has(tmp_path, compression):
    path = ros_log(tmp_path / "a.mcap", camera("/a", "h264", packets("h264")), compression)
    whole, chunks, counts = path.read_bytes(), chunks_of(path), []
    for end in range(chunks[1].chunk_start_offset, len(whole), 97):
        path.write_bytes(whole[:end])
        found = numbers(read(path))
        safe = max(
            c.message_end_time for c in chunks if c.chunk_start_offset + c.chunk_length <= end
        )
        assert found == [*range(len(found))]
        assert len(found) >= (safe - EPOCH) // 40_000_000 + 1
        counts.append(len(found))
        path.write_bytes(whole[:end] + bytes(5000))
        assert numbers(read(path))[: len(found)] == found
    assert counts == sorted(counts)
    assert counts[0] < counts[-1] == 40
    path.write_bytes(whole[: chunks[1].chunk_start_offset] + bytes(5000))
    assert rd.FrameReader().probe(path).damage == "the log was cut off"


def test_only_the_chunks_of_the_needed_packets_are_fetched(s3, tmp_path):
    sent = camera("/front", "h264", packets("h264", 200))
    sent += camera("/noise", "png", [random.Random(n).randbytes(100_000) for n in range(200)])
    path = foxglove_log(tmp_path / "a.mcap", sent, chunk_size=200_000)
    url, settings = s3.put("a.mcap", path), {"storage_options": s3.options}
    rd.build_index([f"{url}#/front"], tmp_path / "index", num_actors=0, **settings)
    # Frame 153 needs the messages from 150 on. Opening looks at the first 18.
    for index, spans in ((None, [(0, 17), (150, 153)]), (tmp_path / "index", [(150, 153)])):
        s3.proxy.clear()
        table = read([{"uri": f"{url}#/front", "frame_index": 153}], index=index, **settings)
        assert numbers(table) == [153]
        starts = {int(span[6:].partition("-")[0]) for *_, span in s3.proxy.traffic().log if span}
        fetched = {
            c.chunk_start_offset: c for c in chunks_of(path) if c.chunk_start_offset in starts
        }
        assert fetched
        for chunk in fetched.values():
            first, last = (
                (t - EPOCH) // 40_000_000
                for t in (chunk.message_start_time, chunk.message_end_time)
            )
            assert any(first <= high and last >= low for low, high in spans)
        assert s3.proxy.traffic().bytes < path.stat().st_size / (20 if index else 6)


def test_samplers_that_go_by_keyframes_see_them_all(log):
    assert numbers(read(log, sample="keyframes")) == [0, 10, 20, 30]
    assert numbers(read(log, sample="uniform:2", tolerance=0.2)) == [10, 30]
    assert numbers(read(log, sample=lambda timeline, _: timeline.keyframes[-1:])) == [30]
    assert rd.plan([{"uri": log, "frame_index": 12}], num_actors=0).packets == 3


def test_parameters_may_come_in_a_message_of_their_own(tmp_path):
    data, idr = packets("h264"), b"\0\0\1\x65"
    bare = [each[each.find(idr) :] if idr in each else each for each in data]
    path = foxglove_log(
        tmp_path / "a.mcap", camera("/a", "h264", [data[0].partition(idr)[0], *bare])
    )
    assert numbers(read([{"uri": path, "frame_index": n} for n in (0, 25)])) == [0, 25]
    halves = (each.partition(idr) for each in data)
    apart = [each for head, *rest in halves for each in (head, b"".join(rest)) if each]
    path = foxglove_log(tmp_path / "b.mcap", camera("/a", "h264", apart))
    for num_threads in (1, 2):
        assert numbers(read(path, num_threads=num_threads)) == [*range(40)]


@pytest.mark.parametrize("num_threads", [1, 2])
def test_a_damaged_chunk_costs_only_the_frames_that_need_it(tmp_path, num_threads):
    path = ros_log(tmp_path / "a.mcap", camera("/a", "h264", packets("h264", 100)), "", 500)
    chunk, data = chunks_of(path)[12], bytearray(path.read_bytes())
    data[chunk.chunk_start_offset + chunk.chunk_length - 5] ^= 1
    path.write_bytes(data)
    table = read(path, num_threads=num_threads)
    first, last = (
        (t - EPOCH) // 40_000_000 for t in (chunk.message_start_time, chunk.message_end_time)
    )
    lost = [n for n, shown in enumerate(numbers(table)) if shown != n]
    assert 17 < first <= lost[0] <= first + 1
    assert lost == [*range(lost[0], last // 10 * 10 + 10)]
    assert all("checksum is wrong" in table["error_message"][n].as_py() for n in lost)


@pytest.mark.parametrize(
    ("size", "kind", "cause"), [(1 << 40, "too_large", "256 MiB"), (100, "damaged", "is damaged")]
)
def test_a_chunk_that_inflates_too_far_is_refused(log, size, kind, cause):
    data = bytearray(log.read_bytes())
    struct.pack_into("<Q", data, chunks_of(log)[0].chunk_start_offset + 25, size)
    log.write_bytes(data)
    [row] = read(log).select(["error_kind", "error_message"]).to_pylist()
    assert row["error_kind"] == kind
    assert cause in row["error_message"]


@pytest.mark.parametrize(
    ("sent", "topic", "cause"),
    [
        (lambda: camera("/a", "png", packets("png")), "/b", "no topic /b; its cameras are /a"),
        (lambda: camera("/a", "png", packets("png")), "/status", "holds std_msgs/msg/String"),
        (lambda: camera("/a", "h264", packets("h264", b_frames=2)), "/a", "it has B-frames"),
        (lambda: camera("/a", "h264", packets("h264")[1:9]), "/a", "8 messages is a keyframe"),
        (lambda: camera("/a", "mpeg9", [b"odd"]), "/a", "is no image"),
    ],
)
def test_a_topic_that_cannot_be_read_gives_its_cause(tmp_path, sent, topic, cause):
    path = ros_log(tmp_path / "a.mcap", sent())
    assert cause in read([f"{path}#{topic}"])["error_message"][0].as_py()


def test_b_frames_that_come_late_give_no_wrong_frame(tmp_path):
    data = packets("h264") + packets("h264", b_frames=2)
    path = ros_log(tmp_path / "a.mcap", camera("/a", "h264", data))
    for frame in range(38, 52):
        [shown] = numbers(read([{"uri": path, "frame_index": frame}]))
        assert shown == frame % 40 or (frame > 40 and shown is None)
        rows = [{"uri": path, "frame_index": n} for n in (5, frame)]
        assert numbers(read(rows, num_threads=2))[1] in (frame % 40, None)


def test_probe_lists_the_topics(tmp_path):
    sent = camera("/front", "h265", packets("h265")) + camera("/wrist", "png", packets("png"), 10)
    path = foxglove_log(tmp_path / "a.mcap", sent)
    found = [
        (each["uri"], each["codec"], each["num_keyframes"], round(each["fps"]))
        for each in json.loads(invoke("probe", path, "--json"))
    ]
    assert found == [(f"{path}#/front", "hevc", 4, 25), (f"{path}#/wrist", "png", 40, 10)]


def test_without_the_extra_the_error_names_it(log, tmp_path):
    (tmp_path / "mcap.py").write_text("raise ImportError")
    result = run("probe", log, env={"PYTHONPATH": str(tmp_path)})
    assert "pip install 'raydecode[mcap]'" in result.stderr


def test_depth_and_empty_topics_are_read_only_when_named(tmp_path):
    depth, file = np.arange(48, dtype=np.uint16).reshape(6, 8) * 1000, io.BytesIO()
    Image.fromarray(depth).save(file, "png")
    sent = camera("/d/compressedDepth", "16UC1; compressedDepth png", [bytes(12) + file.getvalue()])
    path = ros_log(tmp_path / "a.mcap", sent + camera("/a", "png", packets("png", 3)))
    assert numbers(read(path)) == [0, 1, 2]
    [found] = pixels(read(f"{path}#/d/compressedDepth", pixel_format="gray16"))
    np.testing.assert_array_equal(found[..., 0], depth)

    with open(path, "wb") as file:
        (writer := Writer(file)).start()
        schema = writer.register_schema("foxglove.CompressedImage", "protobuf", b"")
        *_, channel = (writer.register_channel(name, "protobuf", schema) for name in ("/0", "/a"))
        image = messages.CompressedImage(data=packets("png")[5], format="png")
        writer.add_message(channel, 1, image.encode(), 1)
        writer.finish()
    assert numbers(read(path)) == [5]


@pytest.mark.parametrize("num_threads", [1, 2])
@pytest.mark.parametrize("lost", [10, 13])
@pytest.mark.parametrize(("codec", "cause"), [("h264", "a message was lost"), ("h265", "decoder")])
def test_a_lost_message_costs_the_rest_of_its_gop(tmp_path, codec, cause, lost, num_threads):
    sent = camera("/a", codec, packets(codec))
    path = foxglove_log(tmp_path / "a.mcap", sent[:lost] + sent[lost + 1 :])
    table = read([{"uri": path, "frame_index": n} for n in range(39)], num_threads=num_threads)
    assert numbers(table) == [*range(lost), *[None] * (19 - lost), *range(20, 40)]
    assert cause in table["error_message"][lost].as_py()


def tick(time):
    return (time - EPOCH) // 40_000_000


@pytest.mark.parametrize("num_threads", [1, 2])
@pytest.mark.parametrize("lost", [1, 10, 13, 19])
@pytest.mark.parametrize(
    ("codec", "sequence"), [("vp9", tick), ("av1", lambda time: 0)], ids=["vp9", "av1"]
)
def test_a_lost_message_shows_in_the_sequence_or_the_order_hints(
    tmp_path, codec, sequence, lost, num_threads
):
    sent = camera("/a", codec, packets(codec))
    path = ros_log(tmp_path / "a.mcap", sent[:lost] + sent[lost + 1 :], sequence=sequence)
    table = read([{"uri": path, "frame_index": n} for n in range(39)], num_threads=num_threads)
    key = lost // 10 * 10 + 10
    assert numbers(table) == [*range(lost), *[None] * (key - 1 - lost), *range(key, 40)]


@pytest.mark.parametrize("lost", range(5, 13))
def test_a_loss_among_hidden_frames_of_av1_shows_no_earlier_picture(tmp_path, lost):
    sent = camera("/a", "av1", packets("av1", gop=50, **{"svtav1-params": "lp=1"}))
    path = ros_log(tmp_path / "a.mcap", sent[:lost] + sent[lost + 1 :])
    found = numbers(read([{"uri": path, "frame_index": n} for n in range(39)]))
    assert found[: lost - 2] == [*range(lost - 2)]
    assert all(shown in (n, None) for n, shown in enumerate(found))


@pytest.mark.parametrize("codec", ["vp9", "av1"])
@pytest.mark.parametrize("steps", [[0], [1], [3], [1] * 20 + [2]])
def test_a_camera_that_pauses_has_lost_nothing_however_its_writer_counts(tmp_path, codec, steps):
    data, counts = packets(codec), itertools.accumulate(itertools.cycle(steps))
    sent = camera("/a", codec, data[:13]) + camera("/a", codec, data[13:], start=1)
    path = ros_log(tmp_path / "a.mcap", sent, sequence=lambda time: next(counts))
    assert numbers(read(path)) == [*range(40)]


def test_a_glob_of_logs_takes_a_topic_and_is_probed(tmp_path):
    sent = camera("/a", "jpeg", packets("jpeg", 2)) + camera("/b", "jpeg", packets("jpeg", 3))
    for name in "12":
        foxglove_log(tmp_path / f"{name}.mcap", sent)
    assert numbers(read(f"{tmp_path}/*.mcap#/b")) == [0, 1, 2] * 2
    found = json.loads(invoke("probe", tmp_path / "*.mcap", "--json"))
    assert [each["num_frames"] for each in found] == [2, 3] * 2
