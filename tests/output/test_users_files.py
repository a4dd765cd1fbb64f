"""Only what the ledger lists is deleted or replaced: leftovers go, and the user's files stay."""

import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.output import dataset_card, layout, receipts
from raydecode.output.status import status_of
from raydecode.reader.columns import optional
from raydecode.storage.folder import Folder
from tests.support import awkward
from tests.support.awkward import read_number
from tests.support.tables import extracted_rows

HERE = {"num_actors": 0, "backend": "pyav", "sample": "uniform:2"}
IMAGES = HERE | {"format": "images"}


class Killed(BaseException):
    pass


@pytest.fixture
def killed(monkeypatch):
    """Runs an extraction that dies when its files are written, and their receipt is not."""

    def die(*_):
        raise Killed

    def extract(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(receipts, "commit", die)
            with pytest.raises(Killed):
                rd.extract(*arguments, **options)

    return extract


def put(files):
    for path, data in files.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
    return files


def are_intact(files):
    return {path: path.read_bytes() for path in files} == files


def state_of(out):
    return status_of(Folder(out, None)).state


def shown(out):
    return [read_number(row["frame"]) for row in extracted_rows(out)]


def named_images(out):
    return sorted(
        out / name for name in pq.read_table(out / "metadata.parquet")["file_name"].to_pylist()
    )


def add_column(path, name, values):
    pq.write_table(pq.read_table(path).append_column(name, pa.array(values)), path)


@pytest.mark.parametrize("has_ledger", [True, False])
@pytest.mark.parametrize("format", layout.WRITERS)
def test_files_that_look_like_ours_outlive_append_retry_and_overwrite(
    format, has_ledger, copies, tmp_path
):
    uris, out, options = copies(2), tmp_path / "out", HERE | {"format": format}
    rows = [uris[0], late := tmp_path / "late.mp4"]
    rd.extract(rows, out, **options)
    if not has_ledger:
        shutil.rmtree(out / "_written")
    part, card = next(out.glob("part-*")), out / dataset_card.NAME
    theirs = put(
        {
            out / f"part-0000-000000-0-{'a' * 12}{part.suffix}": part.read_bytes(),
            out / f"part-0007-000007-9-{'b' * 12}.tar": b"mine",
            out / f"_errors/errors-0000-000000-0-{'c' * 12}.parquet": b"mine",
            out / "_plan/0123abcd-0000.parquet": b"mine",
            out / "_done/0123abcd-0000-000000-0.json": b"{}",
            out / f"_written/{'d' * 32}.parquet" if has_ledger else out / "notes": b"mine",
            card: card.read_bytes().replace(b'"default"', b'"defaulT"'),
            **{image.with_suffix(".png"): b"mask" for image in out.rglob("*.jpg")},
        }
    )
    assert state_of(out) == "complete"
    shutil.copy(uris[0], late)
    rd.extract(rows, out, retry_errors=True, **options)
    rd.extract([*rows, uris[1]], out, append=True, **options)
    assert are_intact(theirs)
    assert (shown(out), state_of(out)) == ([25, 75] * 3, "complete")

    rd.extract(uris[:1], out, overwrite=True, encoding="png", **options)
    assert are_intact(theirs)
    assert shown(out) == [25, 75]
    assert len({*out.glob("part-*")} - {*theirs}) == 1
    assert not [*out.rglob("*.jpg"), *out.glob("_edited/*")]


@pytest.mark.parametrize("has_ledger", [True, False])
@pytest.mark.parametrize("format", layout.WRITERS)
def test_what_a_killed_attempt_left_is_deleted(format, has_ledger, plain, tmp_path, killed):
    (video := tmp_path / "a.mp4").write_bytes(Path(plain).read_bytes()[:11_000])
    out, options = tmp_path / "out", HERE | {"format": format, "sample": "uniform:4"}
    killed([video], out, **options)
    left = [*out.glob("part-*"), *out.glob("_errors/*"), *out.rglob("*.jpg")]
    assert len(left) == 2 + (format == "images")
    if not has_ledger:
        shutil.rmtree(out / "_written")
    awkward.encode("-pix_fmt yuv420p", count=16)(video)
    rd.extract([video], out, **options)
    assert not [path for path in left if path.exists()]
    assert (shown(out), len([*out.glob("_written/*")])) == ([2, 6, 10, 14], 1)


def test_a_killed_retry_leaves_the_committed_images_as_they_were(plain, tmp_path, killed):
    (video := tmp_path / "a.mp4").write_bytes(Path(plain).read_bytes()[:11_000])
    out, options = tmp_path / "out", IMAGES | {"sample": "uniform:4"}
    rd.extract([video], out, **options)
    before = {path: path.read_bytes() for path in named_images(out)}
    awkward.ffmpeg(f"-i {plain} -vf vflip -threads 1", tmp_path / "flipped.mp4")
    os.replace(tmp_path / "flipped.mp4", video)
    killed([video], out, retry_errors=True, **options)
    assert len(before) == 1
    assert are_intact(before)

    rd.extract([video], out, **options)
    rd.extract([video], fresh := tmp_path / "fresh", **options)
    assert sorted(out.rglob("*.jpg")) == named_images(out)
    assert [*map(Path.read_bytes, named_images(out))] == [
        *map(Path.read_bytes, named_images(fresh))
    ]


@pytest.mark.parametrize("has_ledger", [True, False])
def test_a_column_added_to_the_metadata_stays_with_its_images(has_ledger, copies, tmp_path):
    uris, out = copies(3), tmp_path / "out"
    rd.extract(uris[:1], out, **IMAGES)
    if not has_ledger:
        shutil.rmtree(out / "_written")
    add_column(table := out / "metadata.parquet", "caption", ["first", "second"])
    pq.write_table(pq.read_table(table).take([1, 0]), table)
    edited = table.read_bytes()
    for count in (2, 3):
        rd.extract(uris[:count], out, append=True, **IMAGES)
    assert pq.read_table(table)["caption"].to_pylist() == ["first", "second", *[None] * 4]
    assert [path.read_bytes() for path in out.glob("_edited/*")] == [edited]

    with pytest.raises(rd.RunError, match=r"metadata\.parquet .* move it away"):
        rd.extract(uris, out, overwrite=True, **IMAGES)
    assert state_of(out) == "complete"
    rd.extract(uris, out, overwrite=True, **HERE)
    assert "caption" in pq.read_schema(table).names


def test_an_edited_part_is_kept_apart_and_made_again(plain, tmp_path):
    rd.extract([plain], tmp_path, **HERE)
    for overwrite in (False, True):
        add_column(part := next(tmp_path.glob("part-*")), "score", [1, 2])
        edited = part.read_bytes()
        assert state_of(tmp_path) == "incomplete"
        rd.extract([plain], tmp_path, overwrite=overwrite, **HERE)
        assert edited in map(Path.read_bytes, tmp_path.glob("_edited/*"))
        assert len(pq.read_table(tmp_path)) == 2


@pytest.mark.parametrize("how", ["overwrite", "append", "lost errors"])
def test_a_part_edited_within_its_size_is_kept_apart(how, plain, tmp_path):
    out, options = tmp_path / "out", HERE | {"format": "webdataset"}
    rows = [{"uri": plain, "label": "cat", "start": start} for start in (0, 1000)]
    rd.extract(rows, out, **options)
    written = (part := next(out.glob("part-*"))).read_bytes()
    part.write_bytes(edited := written.replace(b'"cat"', b'"dog"'))
    assert edited != written
    if how == "lost errors":
        next(out.glob("_errors/errors-*")).unlink()
    else:
        rows, options = [row | {"label": "cow"} for row in rows], options | {how: True}
    rd.extract(rows, out, **options)
    assert [path.read_bytes() for path in out.glob("_edited/*")] == [edited]
    assert [row["label"] for row in extracted_rows(out)] == [rows[0]["label"]] * 2


@pytest.mark.parametrize(
    ("has_ledger", "edit"),
    [(True, lambda _: b"blurred"), (False, lambda _: b"blurred"), (True, lambda data: data[::-1])],
)
def test_an_edited_image_outlives_an_overwrite(has_ledger, edit, plain, tmp_path):
    rd.extract([plain], tmp_path, **IMAGES)
    if not has_ledger:
        shutil.rmtree(tmp_path / "_written")
    theirs = put({(image := named_images(tmp_path)[0]): edit(image.read_bytes())})
    rd.extract([plain], tmp_path, overwrite=True, **IMAGES)
    assert are_intact(theirs)
    assert shown(tmp_path) == [25, 75]


@pytest.mark.parametrize("has_ledger", [True, False])
@pytest.mark.parametrize(
    "lose",
    [Path.unlink, lambda path: path.write_bytes(b""), lambda path: shutil.rmtree(path.parent)],
)
def test_a_lost_image_is_noticed_and_made_again(lose, has_ledger, copies, tmp_path):
    uris, out = copies(2), tmp_path / "out"
    rd.extract(uris, out, **IMAGES)
    if not has_ledger:
        shutil.rmtree(out / "_written")
    lose(named_images(out)[0])
    assert state_of(out) == "incomplete"
    with pytest.raises(rd.RunError, match="incomplete"):
        extracted_rows(out)
    assert rd.extract(uris, out, **IMAGES).units_run == 1
    assert (shown(out), state_of(out)) == ([25, 75] * 2, "complete")


def test_a_lost_error_file_among_others_is_noticed(tmp_path, plain):
    rows = [plain, tmp_path / "gone.mp4", tmp_path / "lost.mp4"]
    for count in (2, 3):
        rd.extract(rows[:count], out := tmp_path / "out", append=True, **HERE)
    first, _ = out.glob("_errors/errors-*")
    first.unlink()
    assert state_of(out) == "incomplete"


@pytest.mark.parametrize(
    ("videos", "rows", "sample"),
    [(14, 1, "uniform:1"), (1, 1, "uniform:30"), (1, 3, "uniform:4"), (1, 1, "uniform:20,stack")],
)
def test_no_folder_of_images_outgrows_its_limit(
    videos, rows, sample, copies, tmp_path, monkeypatch
):
    monkeypatch.setattr(optional, "FOLDER_FILES", 4)
    options = IMAGES | {"sample": sample, "crop": 16}
    report = rd.extract(copies(videos) * rows, out := tmp_path / "out", **options)
    assert max(len(folders + files) for _, folders, files in os.walk(out / "images")) <= 8
    assert len([*out.rglob("*.jpg")]) == report.frames >= 12
    assert len(extracted_rows(out)) == report.samples
