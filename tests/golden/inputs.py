"""Files and manifests as people save them. URIs are relative, for a ``root`` to resolve."""

import datetime
import decimal
import gzip
import io
import struct
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tests.golden.expected import DATA

LEROBOT = DATA.parent / "lerobot"
PLAIN = (DATA.parent / "stored/videos/plain.mp4").read_bytes()
HEVC = (DATA / "videos/hevc_open_gop.mp4").read_bytes()
IN_PACK = [
    {"uri": "pack.bin", "offset": 512, "length": len(PLAIN)},
    {"uri": "pack.bin", "offset": 512 + len(PLAIN), "length": None},
]


def derived_files():
    return {
        "pack.bin": bytes(512) + PLAIN + HEVC,
        "late.mp4": HEVC,
        "é 50% #1.mp4": PLAIN,
        "empty.mp4": b"",
        "page.mp4": b"<!DOCTYPE html><html><body>403 Forbidden</body></html>\n",
    }


def tar(members):
    with tarfile.open(
        fileobj=(data := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT
    ) as file:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            file.addfile(member, io.BytesIO(content))
    return data.getvalue()


def listed_files():
    """The manifests whose rows hold their own location, which must therefore never vary."""
    sidecars = {"1.json": b'{"a": [1]}', "1.txt": "é\n".encode(), "1.cls": b"3\n"}
    return {
        "folder/b.mp4": PLAIN,
        "folder/A c.MP4": HEVC,
        "folder/deep/_a.mp4": HEVC,
        "folder/.hidden.mp4": PLAIN,
        "folder/notes.csv": b"uri\nb.mp4\n",
        "shards/s-000.tar": tar({"1.left.mp4": PLAIN, **sidecars, "in/2.mp4": HEVC}),
        "shards/s-001.tar": tar({"3.cls": b"12", "3.mp4": HEVC}),
        "text-labels.tar": tar({"1.mp4": HEVC, "1.cls": b"cat", "2.mp4": HEVC, "2.cls": b"7"}),
        "table.csv": b"uri,label\nfolder/b.mp4,1\nfolder/deep/_a.mp4,2.5\n",
        "tables/1.jsonl": b'{"uri": "../folder/b.mp4", "label": 1}\n',
        "tables/2.jsonl": b'{"uri": "../folder/b.mp4", "note": "x"}\n',
    }


LISTED = [
    "folder/",
    "folder/**/*.mp4",
    "folder/b.mp4",
    "shards/",
    "shards/s-{000..001}.tar",
    "text-labels.tar",
    "table.csv",
    "tables/",
]

TYPED = pa.table(
    {
        "uri": pa.array(["plain.mp4", "av1_plain.mp4"]).dictionary_encode(),
        "frame_index": pa.array([3, 4], pa.uint8()),
        "small": pa.array([1, None], pa.int16()),
        "single": pa.array([0.1, float("nan")], pa.float32()),
        "flag": [True, None],
        "large": pa.array(["é", ""], pa.large_string()),
        "blob": [b"\x00\xff", None],
        "price": [decimal.Decimal("1.10"), None],
        "day": [datetime.date(2020, 1, 2), None],
        "when": pa.array([0, 1500], pa.timestamp("ms", "UTC")),
        "box": pa.array([[1, 2], [3, 4]], pa.list_(pa.int32(), 2)),
        "nested": [{"a": [1, None], "b": "x"}, None],
        "tags": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int64())),
        "nothing": pa.nulls(2),
    }
)


def _descriptor(frame):
    fields = struct.pack("<5q", 512, len(PLAIN), frame, -1, 0)
    return b"\x01MRFOEDIV" + struct.pack("<I", 8) + b"pack.bin" + fields


# A dict whose keys are file names stands for those files. Anything else is a manifest in memory.
MANIFESTS = {
    "csv": {"m.csv": "uri,frame_index,label\nplain.mp4,3,cat\nav1_plain.mp4,4,dog\n"},
    "csv quoted": {
        "m.csv": 'uri,frame_index,text,n\n"plain.mp4","3","a, ""b""\nc","1"\n'
        '"é 50% #1.mp4",4,"",2\nplain.mp4,5, it\'s 5" ,3\n'
    },
    "csv numbers": {
        "m.csv": "uri,frame_index,ints,mixed,zeros,id,exponent,huge,signed,nan,all_nan,digits\n"
        "plain.mp4,12.0,1,1,007,1e5,1.5e3,99999999999999999999,+1,1,nan,9007199254740993\n"
        "plain.mp4,3,-2,1.10,8,2,1e-3,1,2,NaN,inf,0.5\n"
    },
    "csv other types": {
        "m.csv": "uri,frame_index,flag,bit,yes,na,null,day,clock,hex,blank,gaps,spaces\n"
        "plain.mp4,1,true,0,yes,NA,null,2020-01-02,01:02:03,0x10,,,  \n"
        "plain.mp4,2,FALSE,1,no,1,N/A,2020-01-03,04:05:06,0x11,,7,x \n"
    },
    "csv bom and crlf": {"m.csv": "\ufeffuri,frame_index,label\r\nplain.mp4,3,é\r\n"},
    "csv cr": {"m.csv": "uri,frame_index,label\rplain.mp4,3,a\rplain.mp4,4,b"},
    "csv utf-16": {"m.csv": "\ufeffuri\tframe_index\tx\r\nplain.mp4\t3\té\r\n".encode("utf-16-le")},
    "csv title, blanks and repeated header": {
        "m.csv": "My clips\n\nURI,Frame Index,My Label\nplain.mp4,3,1\n\n,,\n"
        "URI,Frame Index,My Label\nplain.mp4,4,2\n"
    },
    "csv padded": {"m.csv": 'uri, frame_index, n, s\n plain.mp4, 3, 1, "a"\nplain.mp4, 4, 2, b\n'},
    "csv semicolons": {"m.csv": "uri;timestamp;x\nplain.mp4;1,5;0,25\nplain.mp4;1,200;3\n"},
    "csv trailing commas": {"m.csv": "uri,frame_index,s,\nplain.mp4,3,a,\nplain.mp4,4,,\n"},
    "csv bars": {"m.csv": "uri|frame_index|text\nplain.mp4|3|a,b\n"},
    "csv unnamed column": {"m.csv": ",uri,frame_index\n0,plain.mp4,3\n1,plain.mp4,4\n"},
    "csv clock times": {
        "m.csv": "uri,timestamp\nplain.mp4,0:01.5\nplain.mp4,00:00:02.1\nplain.mp4,3"
    },
    "csv clips": {"m.csv": 'uri,frame_index\nplain.mp4,"[1, 2]"\nplain.mp4,[9 3]\nplain.mp4,\n'},
    "csv empty cells": {
        "m.csv": "uri,offset,length,frame_index,timestamp\npack.bin,512,18501,1,\n"
        "plain.mp4,,,NA,1\n,,,1,\nplain.mp4,-1,,1,\n"
    },
    "csv gzipped": {"m.csv.gz": gzip.compress(b"uri,frame_index,n\nplain.mp4,3,1\n")},
    "csv files": {
        "b.csv": "frame_index,uri,n,s,extra\n4,plain.mp4,0.5,x,true\n",
        "a.csv": "uri,frame_index,n,s\nplain.mp4,3,1,2\n",
    },
    "csv renamed": {"m.csv": "path,t,length\nplain.mp4,1,2.5\n"},
    "csv spans": {"m.csv": "uri,start,end\nplain.mp4,1,1.1\nplain.mp4,,0.05\nplain.mp4,0:03.25,\n"},
    "tsv": {"m.tsv": 'uri\tframe_index\ttext\tn\nplain.mp4\t3\ta,b\t\nplain.mp4\t4\t"c\td"\t1.5\n'},
    "text list": {"m.txt": "\ufeffplain.mp4\n\n é 50% #1.mp4 \r\n"},
    "jsonl nested": {
        "m.jsonl": '{"uri": "plain.mp4", "frame_index": 3, "meta": {"a": [1], "b": {"c": "x"}}}\n'
        '{"frame_index": 4, "uri": "plain.mp4", "meta": {"d": null, "a": [0.5]}, "e": [{"f": 1}]}\n'
    },
    "jsonl types": {
        "m.jsonl": '\ufeff{"uri": "plain.mp4", "timestamp": 1, "n": 1, "day": "2020-01-02", '
        '"none": null, "empty": [], "flag": true, "id": 9007199254740993}\r\n\r\n'
        '{"uri": "plain.mp4", "timestamp": 1.5, "n": 2.5, "day": "2020-01-03 04:05:06", "id": 1}'
    },
    "jsonl mixed": {
        "m.jsonl": '{"uri": "plain.mp4", "frame_index": "3", "a": 1, "b": true, "c": [1], '
        '"d": 99999999999999999999, "e": 9007199254740993}\n'
        '{"uri": "plain.mp4", "frame_index": 4.0, "a": "\\u00e9", "b": 0.5, "c": {"k": "v"}, '
        '"d": 1, "e": 0.5}\n'
    },
    "jsonl clips": {"m.jsonl": '{"uri": "plain.mp4", "timestamp": [0, 0.5, 1]}\n'},
    "jsonl files": {
        "a.jsonl": '{"uri": "plain.mp4", "frame_index": 3, "n": 1, "s": 1}\n',
        "b.jsonl.gz": gzip.compress(b'{"uri": "plain.mp4", "frame_index": 4, "n": 0.5, "s": "x"}'),
    },
    "parquet": {"m.parquet": TYPED},
    "parquet partitions": {
        "label=cat/n=1/a.parquet": TYPED.select(["uri", "frame_index", "small"]),
        "label=a%20b/n=2/a.parquet": pa.table(
            {"uri": ["plain.mp4"], "frame_index": [5], "small": [1 << 40], "extra": ["x"]}
        ),
    },
    "arrow": TYPED,
    "arrow views and durations": pa.table(
        {
            "uri": pa.array(["plain.mp4"], pa.string_view()),
            "timestamp": pa.array([1500], pa.duration("ms")),
        }
    ),
    "dicts": [
        {"uri": "plain.mp4", "frame_index": 3, "n": 1, "meta": {"a": [1]}},
        {"uri": Path("plain.mp4"), "frame_index": np.int32(4), "n": 0.5, "extra": "x"},
    ],
    "columns": {
        "uri": ["plain.mp4"] * 2,
        "frame_index": np.array([[1, 2], [3, 4]]),
        "single": np.array([1, 2], np.float32),
    },
    "paths": ["plain.mp4", Path("av1_plain.mp4")],
    "pandas": pd.DataFrame(
        {
            "uri": ["plain.mp4"] * 2,
            "frame_index": [3.0, np.nan],
            "kind": pd.Categorical(["b", "a"]),
            "n": pd.array([1, None], "Int64"),
        },
        index=[7, 5],
    ),
    "descriptors": {"video": [_descriptor(3), b"bad", _descriptor(50)]},
}
OPTIONS = {
    "csv renamed": {"columns": {"uri": "path", "timestamp": "t", "length": None}},
    "text list": {"sample": "uniform:1"},
    "paths": {"sample": "uniform:1"},
    "descriptors": {"columns": {"descriptor": "video"}},
}

# In each, only the last of several megabytes of rows decides a column's type.
LONG_MANIFESTS = {
    "csv long": {
        "m.csv": "uri,n,s,pad\n" + f"plain.mp4,1,2,{'x' * 200}\n" * 50_000 + "plain.mp4,0.5,a,\n"
    },
    "jsonl long": {
        "m.jsonl": f'{{"uri": "plain.mp4", "n": 1, "pad": "{"x" * 200}"}}\n' * 50_000
        + '{"uri": "plain.mp4", "n": 0.5, "new": [1]}\n'
    },
}


def saved(manifest, folder):
    """What to pass as the manifest, after writing its files, if it has any, into a new folder."""
    if not isinstance(manifest, dict) or "." not in next(iter(manifest)):
        return manifest
    for name, content in manifest.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pa.Table):
            pq.write_table(content, path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path if len(manifest) == 1 else folder
