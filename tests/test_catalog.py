import json
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.video import synthetic
from tests.support import awkward
from tests.support.command import invoke
from tests.support.sources import frames_in
from tests.support.tables import collected


@pytest.mark.slow
def test_every_awkward_video_is_described_as_a_reader_sees_it(awkward_videos):
    paths = [str(awkward_videos / entry.name) for entry in awkward.VIDEOS]
    reader = rd.FrameReader(backend="pyav")
    for path, row in zip(paths, rd.catalog(paths, num_actors=0).to_pylist(), strict=True):
        if row["video_error"]:
            with pytest.raises(rd.VideoError) as raised:
                reader.probe(path)
            assert row["video_error"] == f"{raised.value.kind}: {raised.value.cause}"
            continue
        info, jitter = reader.probe(path), row.pop("video_jitter")
        assert jitter > 0.5 or "variable_rate" not in path
        assert row == {
            "uri": path,
            "video_width": info.width,
            "video_height": info.height,
            "video_frames": info.num_frames,
            "video_fps": pytest.approx(info.fps),
            "video_duration": pytest.approx(info.duration),
            "video_stream_index": None,
            "video_image_fps": None,
            "video_codec": info.codec,
            "video_has_audio": any(each.type == "audio" for each in info.streams),
            "video_hdr": bool(info.hdr_transfer),
            "video_pixel_aspect": info.pixel_aspect,
            "video_stored_bytes": Path(path).stat().st_size,
            "video_error": None,
        }


@pytest.mark.parametrize("flags", ["", "-movflags faststart"])
def test_only_the_header_of_an_mp4_on_s3_is_read(s3, long_video, tmp_path, flags):
    awkward.ffmpeg(f"-i {long_video} -c copy -metadata:s:v rotate=90 {flags}", tmp_path / "a.mp4")
    data = (tmp_path / "a.mp4").read_bytes()
    header = int.from_bytes(data[data.index(b"moov") - 4 :][:4])
    (row,) = rd.catalog(
        [s3.put("a.mp4", data)], storage_options=s3.options, num_actors=0
    ).to_pylist()
    assert (row["video_frames"], row["video_width"], row["video_height"]) == (3000, 96, 160)
    assert s3.proxy.traffic().bytes < header + (32 << 10) < len(data) / 20
    assert len(s3.proxy.traffic().log) <= 4


def test_black_bars_are_found_and_can_be_cut_off(tmp_path):
    source = "-f lavfi -i testsrc2=96x40:d=1,fade=in:0:10,pad=128:72:16:16"
    awkward.ffmpeg(f"{source} -pix_fmt yuv420p", tmp_path / "barred.mp4")
    awkward.ffmpeg("-f lavfi -i color=s=64x48:d=0.2", tmp_path / "black.mp4")
    videos = rd.catalog(tmp_path, bars=True, num_actors=0)
    assert videos["video_box"].to_pylist() == [[16, 16, 112, 56], [0, 0, 64, 48]]
    table = rd.FrameReader(columns={"box": "video_box"}, sample="uniform:1").read(videos[:1])
    assert table["frame"].type.shape == [40, 96, 3]
    awkward.ffmpeg("-y -f lavfi -i testsrc2=128x72:d=1", tmp_path / "barred.mp4")
    cutting = {"columns": {"box": "video_box"}, "sample": "uniform:1", "num_actors": 0}
    assert "make a new catalog" in rd.plan(videos[:1], **cutting).first_error
    boxes = videos.select(["uri", "video_box", "video_stored_bytes"])
    with pytest.raises(rd.VideoError, match="make a new catalog"):
        list(rd.Loader(boxes, on_error="raise", **cutting))
    assert "video_box" not in rd.catalog(videos, num_actors=0).schema.names
    assert len(rd.FrameReader(sample="uniform:1").read(videos[:1])) == 1


@pytest.mark.slow
def test_the_command_writes_a_manifest_with_bad_videos_as_rows_and_no_secret(
    web, plain, tmp_path, copies
):
    copies(1)
    url, manifest, out = web.put("a.mp4", plain), tmp_path / "a.csv", tmp_path / "else/all.parquet"
    rows = ["videos/000.mp4,a", "gone.mp4,b", f"{url}?token=0123456789abcdef,c", "videos/000.mp4,d"]
    manifest.write_text("\n".join(["uri,label", *rows]))
    for _ in range(2):
        assert json.loads(invoke("catalog", manifest, out, "--json"))["errors"] == 1
    table = pq.read_table(out)
    assert table["label"].to_pylist() == [*"abcd"]
    assert table["video_frames"].to_pylist() == [100, None, 100, 100]
    assert "0123456789abcdef" not in str(table.to_pylist())
    good = table.filter(pc.field("video_error").is_null())
    assert len(rd.FrameReader(sample="uniform:1").read(good)) == 3

    pq.write_table(table.replace_schema_metadata(), own := tmp_path / "own.parquet")
    with pytest.raises(rd.RunError, match="is no catalog"):
        invoke("catalog", manifest, own)


@pytest.mark.usefixtures("ray_cluster")
def test_a_datasets_schema_and_count_decode_nothing_where_they_are_known(web, plain):
    videos = rd.catalog([web.put(f"{n}.mp4", plain) for n in range(3)])
    options = {"size": (16, 24), "backend": "pyav", "num_actors": 1, "geometry": True}
    web.proxy.clear()
    clips = rd.read_frames(videos, sample="clips:30,count=all,pad=false", epochs=2, **options)
    schema, count = clips.schema(), clips.count()
    assert rd.read_frames(videos.select(["uri"]), sample="uniform:4", views=2, crop=8).count() == 24
    assert not web.proxy.traffic().log
    table = collected(clips)
    assert (schema.base_schema, count) == (table.schema, len(table)) == (table.schema, 18)


def test_a_secret_that_a_template_puts_in_the_url_is_stored_nowhere(web, plain, tmp_path):
    url, manifest, out = web.put("a.mp4", plain), tmp_path / "a.csv", tmp_path / "all.parquet"
    manifest.write_text("id,sig\na,SECRETSECRET123")
    invoke("catalog", manifest, out, "--uri-template", url[:-5] + "{id}.mp4?X-Amz-Signature={sig}")
    [row] = pq.read_table(out).to_pylist()
    assert (row["uri"], row["sig"], row["video_frames"]) == (url, "", 100)


def test_a_span_in_columns_of_other_names_is_not_lost(plain):
    columns = {"start": "t0", "end": "t1"}
    rows = [{"uri": plain, "t0": 1, "t1": 2, "end": "happy"}]
    videos = rd.catalog(rows, columns=columns, num_actors=0)
    assert videos["listed_end"].to_pylist() == ["happy"]
    table = rd.FrameReader(sample="uniform:2").read(videos)
    assert table["frame_index"].to_pylist() == [31, 43]
    rows = [{"uri": plain, "start": 3, "listed_start": 4}]
    videos = rd.catalog(rows, columns={"start": None}, num_actors=0)
    [row] = rd.FrameReader(sample="uniform:1").read(videos).drop_columns("frame").to_pylist()
    assert (row["frame_index"], row["listed_listed_start"], row["listed_start"]) == (50, 3, 4)


@pytest.mark.usefixtures("ray_cluster")
def test_a_dataset_that_is_counted_by_a_catalog_fails_a_replaced_video(tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(synthetic.encoded("libx264", 3, (32, 48)))
    videos = rd.catalog(tmp_path, num_actors=0)
    path.write_bytes(synthetic.encoded("libx264", 12, (32, 48)))
    options = {"sample": "every:1", "backend": "pyav", "num_actors": 1, "keep_columns": ["uri"]}
    with pytest.raises(Exception, match="make a new catalog"):
        collected(rd.read_frames(videos, **options))
    assert rd.read_frames(videos.drop_columns("video_stored_bytes"), **options).count() == 12


@pytest.mark.usefixtures("ray_cluster")
def test_frames_that_were_catalogued_at_another_rate_are_not_miscounted(tmp_path):
    frames_in(tmp_path / "frames", range(10), "{:06d}.jpg")
    options = {"sample": "fps:5", "num_actors": 0, "on_error": "raise"}
    videos = rd.catalog(tmp_path / "frames", image_fps=25, num_actors=0)
    assert len(list(rd.Loader(videos, image_fps=25, **options))) == 2
    # At the catalog's rate it would be too short, and so never be opened.
    options |= {"sample": rd.Clips(4, fps=4, pad=False), "image_fps": 5}
    with pytest.raises(rd.OptionError, match="the catalog was made with image_fps 25"):
        rd.Loader(videos, **options)
    assert len(rd.Loader(tmp_path / "frames", **options)) == 1
    assert rd.read_frames(videos, sample="fps:5", image_fps=5, num_actors=1).count() == 10


def test_one_streams_facts_are_not_taken_for_anothers(tmp_path):
    inputs = "-f lavfi -i testsrc2=64x48:d=0.4 -f lavfi -i testsrc2=64x48:d=0.2"
    awkward.ffmpeg(f"{inputs} -map 0 -map 1 -pix_fmt yuv420p", tmp_path / "a.mp4")
    (tmp_path / "b.mp4").write_text("no video")
    options = {"sample": "every:1", "num_actors": 0}
    videos = rd.catalog(tmp_path, stream_index=1, bars=True, num_actors=0)
    assert len(list(rd.Loader(videos, stream_index=1, **options))) == 5
    with pytest.raises(rd.OptionError, match="the catalog was made with stream_index 1"):
        rd.Loader(videos, **options)
    with pytest.raises(rd.OptionError, match="the catalog was made without stream_index"):
        rd.Loader(rd.catalog(tmp_path, num_actors=0), stream_index=1, **options)
    cutting = {"columns": {"box": "video_box"}, "sample": "uniform:1"}
    assert len(rd.FrameReader(stream_index=1, **cutting).read(videos[:1])) == 1
    with pytest.raises(rd.VideoError, match="the catalog was made with stream_index 1"):
        rd.FrameReader(**cutting).read(videos[:1])
