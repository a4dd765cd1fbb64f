"""What every job does before Ray starts: check its options against its manifest."""

from __future__ import annotations

from collections.abc import Sequence

from raydecode.manifest import Manifest
from raydecode.options import JobOptions
from raydecode.reader.opener import stored_indexes
from raydecode.reader.spec import JobSpec, make_spec


def recipe_for(
    options: JobOptions,
    manifest: Manifest,
    *,
    with_epoch: bool = False,
    also_added: Sequence[str] = (),
) -> JobSpec:
    stored_indexes(options)  # Raises here, not in every worker, if there are none.
    return make_spec(options, manifest, with_epoch=with_epoch, also_added=also_added)


def shared_paths(manifest: Manifest, *folders: str | None) -> tuple[str, ...]:
    """The local paths that workers must be able to see."""
    return (*manifest.local_paths, *(each for each in folders if each and "://" not in each))


def threads_per_actor(options: JobOptions) -> int:
    return max(1, int(options.cpus_per_actor or 1))
