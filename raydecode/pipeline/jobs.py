"""What every job does before Ray starts: open its manifest and check its options against it."""

from __future__ import annotations

from collections.abc import Sequence

from raydecode.errors import OptionError
from raydecode.manifest import Manifest, open_manifest
from raydecode.manifest.lerobot import is_lerobot, open_lerobot
from raydecode.options import JobOptions, LeRobotOptions, SourceOptions
from raydecode.reader.opener import stored_indexes
from raydecode.reader.recipe import Recipe, make_recipe


def open_source(source: object, options: SourceOptions, *, lerobot: bool = False) -> Manifest:
    given = {name: getattr(options, name, None) for name in LeRobotOptions.model_fields}
    if lerobot or is_lerobot(source, options.storage_options):
        if options.columns or options.root:
            raise OptionError("a LeRobot dataset says where its videos are; drop columns and root")
        return open_lerobot(source, storage_options=options.storage_options, **given)
    for name, value in given.items():
        if value is not None:
            raise OptionError(f"{name} is for LeRobot datasets, and this has no meta/info.json")
    return open_manifest(
        source, columns=options.columns, root=options.root, storage_options=options.storage_options
    )


def recipe_for(
    options: JobOptions,
    manifest: Manifest,
    *,
    with_epoch: bool = False,
    also_added: Sequence[str] = (),
) -> Recipe:
    stored_indexes(options)  # Raises here, not in every worker, if there are none.
    return make_recipe(options, manifest, with_epoch=with_epoch, also_added=also_added)


def shared_paths(manifest: Manifest, *folders: str | None) -> tuple[str, ...]:
    """The local paths that workers must be able to see."""
    return (*manifest.local_paths, *(each for each in folders if each and "://" not in each))


def threads_per_actor(options: JobOptions) -> int:
    return max(1, int(options.cpus_per_actor or 1))
