"""The file that lets Hugging Face's `datasets.load_dataset` open an extraction.

Without it, that takes every file in every subfolder for data, and refuses Arrow's tensors.
"""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

NAME = ".huggingface.yaml"
HEADING = b"# Written by raydecode, version 1.\n"
_NAMES = {pa.float16(): "float16", pa.date32(): "date32", pa.date64(): "date64"}


def card_for(schema: pa.Schema | None, data_files: str | list[str], contents: object) -> bytes:
    """JSON, which is YAML too. A tensor is declared as a flat list.

    `datasets` caches by the folder's name and this file, so it has a digest of the ``contents``.
    """
    config: dict[str, Any] = {"config_name": "default", "data_files": data_files}
    config["description"] = f"Extraction {hashlib.sha256(repr(contents).encode()).hexdigest()[:12]}"
    if schema and any(isinstance(kind, pa.FixedShapeTensorType) for kind in schema.types):
        config["features"] = features = _features(schema)
        media = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        for name, feature in media.get("features", {}).items():
            is_list = isinstance(feature, list)
            kind = (feature[0] if is_list else feature)["_type"].lower()
            features[schema.get_field_index(name)] = {
                "name": name,
                "list" if is_list else "dtype": kind,
            }
    return HEADING + json.dumps({"configs": [config]}, indent=1).encode()


def _features(fields: Iterable[pa.Field]) -> list[dict[str, Any]]:
    return [{"name": field.name, **_feature(field.type)} for field in fields]


def _feature(kind: pa.DataType) -> dict[str, Any]:
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_dictionary(kind):
        return _feature(kind.value_type)
    if pa.types.is_struct(kind):
        return {"struct": _features(kind)}
    if pa.types.is_fixed_size_list(kind):
        return {"list": _feature(kind.value_type), "length": kind.list_size}
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return {"list": _feature(kind.value_type)}
    return {"dtype": _NAMES.get(kind, str(kind))}
