"""The file that lets Hugging Face's `datasets.load_dataset` open an extraction.

Without it, that takes every file in every subfolder for data, refuses Arrow's tensors, and guesses
a tar shard's columns from five samples.
"""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

NAME = ".huggingface.yaml"
_HEADING = b"# Written by raydecode, version 1.\n"
_NAMES = {pa.float16(): "float16", pa.date32(): "date32", pa.date64(): "date64"}

Features = list[dict[str, Any]]


def card_for(
    data_files: str | list[str],
    contents: object,
    features: Features | None = None,
    members: Features | None = None,
) -> bytes:
    """JSON, which is YAML too. ``features`` are a Parquet part's, and ``members`` a tar shard's.

    `datasets` caches by the folder's name and this file, so it has a digest of the ``contents``.
    """
    config: dict[str, Any] = {"config_name": "default", "data_files": data_files}
    config["description"] = f"Extraction {hashlib.sha256(repr(contents).encode()).hexdigest()[:12]}"
    if features:
        config["features"] = features
    info = {"dataset_info": {"features": members}} if members else {}
    return _HEADING + json.dumps({"configs": [config], **info}, indent=1).encode()


def tensor_features(schema: pa.Schema | None) -> Features | None:
    """Those of a Parquet part, with a tensor as a flat list. None if it has no tensor."""
    if not (schema and any(isinstance(kind, pa.FixedShapeTensorType) for kind in schema.types)):
        return None
    features = _features(schema)
    media = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    for name, feature in media.get("features", {}).items():
        is_list = isinstance(feature, list)
        kind = (feature[0] if is_list else feature)["_type"].lower()
        features[schema.get_field_index(name)] = {
            "name": name,
            "list" if is_list else "dtype": kind,
        }
    return features


def _features(fields: Iterable[pa.Field]) -> Features:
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


def json_feature(kind: pa.DataType) -> dict[str, Any]:
    """What values of this type are once they have been written as JSON."""
    if pa.types.is_dictionary(kind):
        return json_feature(kind.value_type)
    if isinstance(kind, pa.FixedShapeTensorType):
        return json_feature(kind.storage_type)
    if pa.types.is_struct(kind):
        return {"struct": [{"name": field.name, **json_feature(field.type)} for field in kind]}
    if pa.types.is_map(kind) or isinstance(kind, pa.BaseExtensionType):
        return {"dtype": "json"}
    if pa.types.is_nested(kind):
        return {"list": json_feature(kind.value_type)}
    if pa.types.is_integer(kind):
        return {"dtype": "uint64" if kind == pa.uint64() else "int64"}
    if pa.types.is_floating(kind):
        return {"dtype": "float64"}
    return {"dtype": str(kind) if kind in (pa.bool_(), pa.null()) else "string"}
