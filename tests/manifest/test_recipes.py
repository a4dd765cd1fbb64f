"""Runs each block of docs/recipes.md on a look-alike of its dataset."""

import csv
import io
import json
import re
import shlex
from functools import partial
from pathlib import Path

import pytest

import raydecode as rd
from tests.manifest.reading import write, zip_of
from tests.support import sources
from tests.support.awkward import encode, read_number
from tests.support.command import invoke
from tests.support.tables import extracted_rows

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"
RECIPES = {
    name: (language, code)
    for name, language, code in re.findall(
        r"^## (\S+)$.*?```(\w+)\n(.*?)```", PAGE.read_text(), re.M | re.S
    )
}
WHOLE = [3, 9, 15, 21, 28, 34, 40, 46]
"""``uniform:8`` of 50 frames. The first video's are numbered from 0, and the second's from 50."""
BOTH = [WHOLE, [50 + number for number in WHOLE]]
SPANS = [list(range(10, 18)), list(range(75, 83))]
"""Of 0.4 to 0.72 s in the first, and 1 to 1.32 s in the second."""


def as_csv(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def turns(answer):
    return [{"from": "human", "value": "<image>\nWhat is it?"}, {"from": "gpt", "value": answer}]


def activity(subset, *segments):
    labelled = [{"segment": [start, end], "label": label} for start, end, label in segments]
    return {"subset": subset, "duration": 2.0, "annotations": labelled}


KINETICS = (
    "label,youtube_id,time_start,time_end,split,is_cc\n"
    "abseiling,--3ouPhoy2A,20,30,train,0\n"
    '"tying knot (not on a tie)",01234567e89,0,10,train,1\n'
)
# The annotation file and its text, the two videos, a column and its values, and each row's frames.
DATASETS = {
    "Kinetics-400": (
        "annotations/train.csv",
        KINETICS,
        [
            "train/--3ouPhoy2A_000020_000030.mp4",
            "replacement/replacement_for_corrupted_k400/01234567e89_000000_000010.mp4",
        ],
        ("label", ["abseiling", "tying knot (not on a tie)"]),
        BOTH,
    ),
    "Kinetics-700": (
        "annotations/train.csv",
        KINETICS,
        [
            "train/abseiling/--3ouPhoy2A_000020_000030.mp4",
            "train/tying knot (not on a tie)/01234567e89_000000_000010.mp4",
        ],
        ("label", ["abseiling", "tying knot (not on a tie)"]),
        BOTH,
    ),
    "EPIC-Kitchens": (
        "EPIC_100_train.csv",
        "narration_id,participant_id,video_id,narration_timestamp,start_timestamp,stop_timestamp,"
        "start_frame,stop_frame,narration,verb_class,all_nouns\n"
        "P01_01_0,P01,P01_01,00:00:01.089,00:00:00.40,00:00:00.72,8,202,open door,3,['door']\n"
        "P02_01_0,P02,P02_01,,00:00:01.00,00:00:01.32,262,370,wash cup,6,\"['cup', 'tap']\"\n",
        ["P01/videos/P01_01.MP4", "P02/videos/P02_01.MP4"],
        ("verb_class", [3, 6]),
        SPANS,
    ),
    "Charades": (
        "Charades_v1_train.csv",
        "id,subject,scene,quality,verified,script,objects,actions,length\n"
        '46GP8,HR43,Kitchen,6,Yes,"Cooks, then sits.",food;stove,c092 1.9 2.2;c147 0 1.6,2.00\n'
        "001E5,0KZ7,Stairs,,No,Waits.,,,2.00\n",
        ["Charades_v1/46GP8.mp4", "Charades_v1/001E5.mp4"],
        ("actions", ["c092 1.9 2.2;c147 0 1.6", None]),
        BOTH,
    ),
    "MSR-VTT": (
        "MSRVTT_JSFUSION_test.csv",
        "key,vid_key,video_id,sentence\n"
        "ret0,msr9770,video9770,a cat\nret1,msr9771,video9771,a dog\n",
        ["videos/video9770.mp4", "videos/video9771.mp4"],
        ("sentence", ["a cat", "a dog"]),
        BOTH,
    ),
    "AVA": (
        "ava_train_v2.2.csv",
        "-5KQ66BBWC4,0001,0.077,0.151,0.283,0.811,80,1\nzC5Fh2tTS1U,0001,0.3,0.1,0.4,0.9,12,0\n",
        ["videos/-5KQ66BBWC4.mkv", "videos/zC5Fh2tTS1U.mp4"],
        ("action", [80, 12]),
        [[25], [75]],
    ),
    "UCF101": (
        "ucfTrainTestlist/trainlist01.txt",
        "Archery/v_Archery_g08_c01.avi 3\r\nYoYo/v_YoYo_g25_c05.avi 101\r\n",
        ["UCF-101/Archery/v_Archery_g08_c01.avi", "UCF-101/YoYo/v_YoYo_g25_c05.avi"],
        ("label", [3, 101]),
        BOTH,
    ),
    "mmaction2": (
        "kinetics400_train_list_videos.txt",
        "air drumming/a.mp4 1\nmassaging person's head/b 2.mp4 197\n",
        ["videos_train/air drumming/a.mp4", "videos_train/massaging person's head/b 2.mp4"],
        ("label", [1, 197]),
        BOTH,
    ),
    "Something-Something": (
        "labels/train.json",
        '[\n{"id":"78687","label":"holding a pen",'
        '"template":"Holding [something]","placeholders":["a pen"]},\n'
        '{"id":"42","label":"pushing a cup",'
        '"template":"Pushing [something]","placeholders":["a cup"]}\n]',
        ["20bn-something-something-v2/78687.webm", "20bn-something-something-v2/42.webm"],
        ("label", ["holding a pen", "pushing a cup"]),
        BOTH,
    ),
    "LLaVA-Video": (
        "0_30_s_academic_v0_1_cap_processed.json",
        json.dumps(
            [
                {"id": name, "conversations": turns(name), "video": f"academic_source/{name}.mp4"}
                for name in "ab"
            ],
            indent=2,
        ),
        ["academic_source/a.mp4", "academic_source/b.mp4"],
        ("conversations", [turns("a"), turns("b")]),
        [[first + k * 49 // 63 for k in range(64)] for first in (0, 50)],
    ),
    "ActivityNet": (
        "activity_net.v1-3.min.json",
        json.dumps(
            {
                "database": {
                    "a": activity("training", (0.4, 0.72, "Surfing")),
                    "unlabelled": activity("testing"),
                    "b": activity("training", (1, 1.32, "Tango")),
                }
            }
        ),
        ["videos/v_a.mp4", "videos/v_b.mkv"],
        ("label", ["Surfing", "Tango"]),
        SPANS,
    ),
    "Panda-70M": (
        "panda70m_training_2m.csv",
        as_csv(
            ["videoID", "timestamp", "caption"],
            ["a", [["0:00:00.400", "0:00:00.720"]], ["A cat's nap, at noon."]],
            ["b", [["0:00:01.000", "0:00:01.320"]], ["Rain."]],
        ),
        ["videos/a.mp4", "videos/b.mp4"],
        ("caption", ["A cat's nap, at noon.", "Rain."]),
        SPANS,
    ),
}


@pytest.mark.parametrize(
    "name", sorted((RECIPES.keys() | DATASETS.keys()) - {"OpenVid-1M", "MOT17", "MCAP"})
)
def test_a_recipe_gives_the_right_frames_and_labels(name, tmp_path, monkeypatch):
    file, text, videos, (column, labels), frames = DATASETS[name]
    write(tmp_path / file, text)
    write(tmp_path / "train/01234567e89_000000_000010.mp4", "A damaged clip of Kinetics-400.")
    for first, video in zip((0, 50), videos, strict=True):
        encode("-pix_fmt yuv420p -q:v 2 -deadline realtime", first=first, count=50)(
            write(tmp_path / video)
        )
    shown, found = [[], []], [None, None]
    for row in follow(name, tmp_path, monkeypatch):
        shown[row["row_id"]] += map(read_number, row["clip"] if "clip" in row else [row["frame"]])
        found[row["row_id"]] = row[column]
    assert (shown, found) == (frames, labels)


def follow(name, folder, monkeypatch):
    """Runs a recipe in a folder, and gives the rows that it extracts."""
    monkeypatch.chdir(folder)
    language, code = RECIPES[name]
    if language == "bash":
        invoke(*shlex.split(code.replace("\\\n", ""))[1:], "--num-actors", 0)
    else:
        monkeypatch.setattr(rd, "extract", partial(rd.extract, num_actors=0))
        exec(code, {})
    return extracted_rows("out")


def test_the_openvid_recipe_finds_base_names_in_the_zips(tmp_path, monkeypatch):
    names = ["---_iRTHryQ_13_0to241.mp4", "celebv_--uyzf7X_0c_0.mp4"]
    for part, name in enumerate(names):
        encode("-pix_fmt yuv420p", first=50 * part, count=50)(video := tmp_path / "a.mp4")
        members = {f"mnt/data/OpenVid/part{part}/{name}": video.read_bytes()}
        write(tmp_path / f"OpenVid_part{part}.zip", zip_of(members, deflated=True, zip64=True))
    header = "video,caption,aesthetic score,motion score,temporal consistency score,camera motion"
    lines = [
        f'{name},"A cat, {n}.",5.4,2.1,0.99,static,50,25.0,2.0'
        for n, name in enumerate([*names, "x.mp4"])
    ]
    write(tmp_path / "OpenVid-1M.csv", "\n".join([f"{header},frame,fps,seconds", *lines]))
    found = [
        (row["caption"], read_number(row["frame"]))
        for row in follow("OpenVid-1M", tmp_path, monkeypatch)
    ]
    assert found == [(f"A cat, {n}.", number) for n in (0, 1) for number in BOTH[n]]


def test_the_mot_recipe_gives_each_frame_its_own_boxes(tmp_path, monkeypatch):
    sequence = tmp_path / "MOT17/train/MOT17-02-FRCNN"
    sources.frames_in(sequence / "img1", range(1, 4), "{:06d}.jpg")
    lines = ["1,1,11,21,30,40,1,1,0.86", "3,1,-9,1,30,48,1,1,1", "3,2,5,5,9,9,0,7,1"]
    write(sequence / "gt/gt.txt", "\n".join(lines))
    rows = follow("MOT17", tmp_path, monkeypatch)
    assert [(read_number(row["frame"]), row["ids"]) for row in rows] == [
        (1, [1]),
        (2, []),
        (3, [1]),
    ]
    assert rows[0]["boxes"] == [pytest.approx([60, 20 * 544 / 96, 180, 40 * 544 / 96])]
    assert [row["boxes"] for row in rows[1:]] == [[], [[0, 0, 120, 272]]]


def test_the_mcap_recipe_aligns_two_cameras(tmp_path, monkeypatch):
    sent = sources.camera("/camera/front", "h264", sources.packets("h264"))
    sent += sources.camera("/camera/wrist", "jpeg", sources.packets("jpeg"), 10, 0.02)
    sources.ros_log(write(tmp_path / "logs/run_0.mcap"), sent)
    rows = follow("MCAP", tmp_path, monkeypatch)
    shown = [[read_number(row[f"/camera/{name}"]) for name in ("front", "wrist")] for row in rows]
    assert shown == [[5 * n, 2 * n] for n in range(8)]
