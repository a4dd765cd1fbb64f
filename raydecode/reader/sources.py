"""Opens what a call was given as its manifest, which may be a LeRobot dataset."""

from __future__ import annotations

from raydecode.errors import OptionError
from raydecode.manifest import Manifest, is_lerobot, open_lerobot, open_manifest
from raydecode.options import LeRobotOptions, SourceOptions


def manifest_of(
    source: object, options: SourceOptions, *, lerobot: bool = False, allow_empty: bool = False
) -> Manifest:
    given = {name: getattr(options, name, None) for name in LeRobotOptions.model_fields}
    if lerobot or is_lerobot(source, options.storage_options):
        if options.columns or options.root:
            raise OptionError("a LeRobot dataset says where its videos are; drop columns and root")
        return open_lerobot(source, storage_options=options.storage_options, **given)
    for name, value in given.items():
        if value is not None:
            raise OptionError(f"{name} is for LeRobot datasets, and this has no meta/info.json")
    return open_manifest(
        source,
        columns=options.columns,
        root=options.root,
        storage_options=options.storage_options,
        allow_empty=allow_empty,
    )
