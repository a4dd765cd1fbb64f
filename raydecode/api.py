"""The public functions: their signatures and documentation. `jobs` does the work.

Their ``**options`` are listed, with types, in `raydecode.options.models`, and explained in
docs/api.md.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

from raydecode.errors import OptionError
from raydecode.jobs.catalog import catalog_of
from raydecode.jobs.dataset import extracted_dataset, frames_dataset
from raydecode.jobs.estimate import Estimate, run_plan
from raydecode.jobs.extract import Extraction
from raydecode.jobs.index import IndexJob
from raydecode.jobs.lerobot_stats import pooled_stats
from raydecode.jobs.proxy import ProxyJob
from raydecode.jobs.run import run_job
from raydecode.options import validated
from raydecode.options.models import (
    CatalogKeywords,
    CatalogOptions,
    ClusterOptions,
    DatasetKeywords,
    DatasetOptions,
    ExtractKeywords,
    ExtractOptions,
    FrameOptions,
    IndexKeywords,
    JobOptions,
    LeRobotKeywords,
    PreviewKeywords,
    ProxyKeywords,
    ProxyOptions,
)
from raydecode.output.as_manifest import manifest_of
from raydecode.reader import spec
from raydecode.stats import Report
from raydecode.storage.folder import Folder
from raydecode.storage.urls import StorageOptions

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image
    from pyarrow import Table
    from ray.data import Dataset

_Roots = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def read_frames(manifest: object, **options: Unpack[DatasetKeywords]) -> Dataset:
    """A manifest's frames, decoded by a pool of actors whenever the dataset is consumed.

    >>> dataset = read_frames("s3://bucket/manifest/", sample=Uniform(8), size=(224, 224))

    Args:
        manifest: The videos: a folder, glob or list of them, a table on disk or in memory, tar or
            zip shards, MCAP logs, folders of frames, or an extraction. See docs/manifest.md.
        **options: Those of `FrameReader`; ``shuffle``, ``epochs`` and ``start_epoch``; and
            ``num_actors``, ``cpus_per_actor``, ``gpus_per_actor`` and ``hang_timeout``.

    Returns:
        A lazy dataset. A row has the manifest's columns and ``frame`` (uint8 ``[H, W, 3]``) or
        ``clip`` (uint8 ``[T, H, W, 3]``). The order of the rows is unspecified: ``row_id`` and
        ``sample_index`` identify each.

    Raises:
        OptionError: An option is unknown, or doesn't suit the manifest or the cluster.
        ManifestError: The manifest is missing, empty or malformed.
        BackendError: The back end or the GPU that was asked for isn't there.
        RunError: The cluster can't be reached, its workers can't see a path, or they keep dying.
        VideoError: While the dataset is consumed: a sample failed, and ``on_error`` is ``"raise"``.
        StorageError: Storage is down, or refuses the credentials.
    """
    checked = validated(DatasetOptions, options)
    return frames_dataset(manifest_of(manifest, checked), checked)


def read_lerobot(root: _Roots, **options: Unpack[LeRobotKeywords]) -> Dataset:
    """A LeRobot dataset, v2.1 or v3.0, with its cameras decoded.

    >>> dataset = read_lerobot(root, delta_timestamps={"observation.images.top": [-0.1, 0.0]})

    Args:
        root: The folder or URL that holds ``meta/info.json``; or a list of them, which adds
            ``dataset_index``.
        **options: ``episodes`` and ``cameras`` choose what is read, and ``delta_timestamps`` turns
            features into windows of steps. The others are as in `read_frames`.

    Returns:
        A lazy dataset with a row for each step: its features, its task, and for each camera uint8
        ``[H, W, 3]``, or ``[T, H, W, 3]`` for a window.

    Raises:
        RaydecodeError: As in `read_frames`.
    """
    checked = validated(DatasetOptions, options)
    return frames_dataset(spec.manifest_of(root, checked, lerobot=True), checked)


def lerobot_stats(
    root: _Roots,
    *,
    cameras: Sequence[str] | None = None,
    storage_options: StorageOptions | None = None,
) -> dict[str, dict[str, NDArray[np.float64]]]:
    """The pooled statistics of LeRobot datasets, in the units that `read_lerobot` gives.

    >>> stats = lerobot_stats(["lab/pick", "s3://bucket/place"])
    >>> (batch["action"] - stats["action"]["mean"]) / stats["action"]["std"]

    Args:
        root: A dataset's folder or URL, or a list of them.
        cameras: Those to measure. Default: all.
        storage_options: Settings for fsspec.

    Returns:
        For each feature and camera that all the datasets have, its ``mean``, ``std``, ``min`` and
        ``max`` over their steps. A camera's are by channel, from 0 to 255 or in metres, and are
        measured on 256 steps of each dataset.

    Raises:
        ManifestError: A dataset has no statistics, or a feature has several shapes.
        RaydecodeError: The others, as in `read_frames`.
    """
    options = validated(FrameOptions, {"cameras": cameras, "storage_options": storage_options})
    return pooled_stats([root] if isinstance(root, str | os.PathLike) else root, options)


def extract(
    manifest: object, output: str | os.PathLike[str], **options: Unpack[ExtractKeywords]
) -> Report:
    """Writes a manifest's frames to a folder of Parquet parts, each row exactly once.

    >>> report = extract("videos/", "out/", sample=Fps(1), size=256, encoding="jpeg")

    After any interruption, the same call does what is left.

    Args:
        manifest: The videos, as in `read_frames`, or a LeRobot dataset.
        output: A local folder or a bucket's URL.
        **options: ``encoding``, ``quality``, ``overwrite``, ``retry_errors`` and ``max_errors``,
            and those of `read_frames` but for shuffling and epochs. ``on_error`` defaults to
            ``"skip"``. ``num_actors=0`` runs in this process, without Ray.

    Returns:
        What the whole folder holds, and what this call did.

    Raises:
        RunError: The folder holds a different run or is in use, nothing succeeded, more than
            ``max_errors`` samples failed, or the cluster can't run the job.
        RaydecodeError: The others, as in `read_frames`.
    """
    return run_job(Extraction, manifest, output, validated(ExtractOptions, options))


def read_extracted(
    output: str | os.PathLike[str],
    *,
    storage_options: StorageOptions | None = None,
    allow_incomplete: bool = False,
) -> Dataset:
    """The frames that `extract` wrote, as tensors again, whatever their encoding.

    >>> dataset = read_extracted("out/").select_columns(["frame", "label"])

    Args:
        output: The folder that was given to `extract`.
        storage_options: Settings for fsspec, such as ``{"anon": True}``.
        allow_incomplete: Read the finished units of a run that hasn't ended.

    Returns:
        A lazy dataset with the columns of `read_frames`. After ``select_columns``, only those
        columns are fetched and decoded.

    Raises:
        RunError: The folder holds no extraction, an incomplete one, or one of a newer format.
        StorageError: Storage is down, or refuses the credentials.
    """
    return extracted_dataset(Folder(output, storage_options), allow_incomplete)


def plan(
    manifest: object, *, max_videos: int = 256, **options: Unpack[ExtractKeywords]
) -> Estimate:
    """A dry run of `extract`, without Ray.

    >>> plan("videos/", sample=Fps(1), size=256, encoding="jpeg").bytes_written

    Args:
        manifest: The videos, as in `extract`.
        max_videos: How many videos to index. The counts of a larger job are scaled up from those.
        **options: As in `extract`.

    Returns:
        The samples that `extract` would give, and the bytes that it would read and write.

    Raises:
        OptionError: An option is unknown, or doesn't suit the manifest.
        ManifestError: The manifest is missing, empty or malformed.
        StorageError: Storage is down, or refuses the credentials.
    """
    if not isinstance(max_videos, int) or max_videos < 1:
        raise OptionError(f"max_videos must be 1 or more, not {max_videos!r}")
    return run_plan(manifest, validated(ExtractOptions, options), max_videos)


def catalog(manifest: object, **options: Unpack[CatalogKeywords]) -> Table:
    """A manifest's rows, with each video's size, length, rate and codec. It is a manifest too.

    >>> videos = catalog("s3://bucket/videos/")
    >>> long = videos.filter(pyarrow.compute.field("video_duration") > 5)

    Args:
        manifest: The videos, as in `extract`.
        **options: ``bars`` adds ``video_box``, the picture inside any black bars. The others are
            ``stream_index``, and those of `build_index`.

    Returns:
        The rows in order, with absolute paths. A bad video has a ``video_error``, and nulls.

    Raises:
        RaydecodeError: As in `read_frames`.
    """
    checked = validated(CatalogOptions, options)
    return catalog_of(manifest_of(manifest, checked), checked)


def preview(source: object, *, count: int = 24, **options: Unpack[PreviewKeywords]) -> Image:
    """A contact sheet, as a Pillow image, which a notebook shows. It needs no Ray.

    >>> preview("train.csv", size=256, crop=224, annotations={"boxes": "xyxy"}).save("sheet.png")

    Args:
        source: The folder of an extraction, or any manifest.
        count: The most pictures.
        **options: For a manifest, those of `read_frames`. Its ``annotations`` are drawn.

    Raises:
        RaydecodeError: As in `read_frames`, or if there is nothing to draw.
    """
    from raydecode.jobs.preview import sheet_of, tiles_of

    if not isinstance(count, int) or not 1 <= count <= 1024:
        raise OptionError(f"count must be from 1 to 1,024, not {count!r}")
    return sheet_of(tiles_of(source, validated(JobOptions, options), count)[0])


def build_index(
    manifest: object, index: str | os.PathLike[str], **options: Unpack[IndexKeywords]
) -> Report:
    """Stores the index of each of a manifest's videos, to be passed to other calls as ``index=``.

    >>> build_index("s3://bucket/manifest/", "s3://bucket/index/")

    Videos that are there already and haven't changed are left alone, so the same call resumes or
    extends an index.

    Args:
        manifest: The videos, as in `extract`.
        index: A local folder or a bucket's URL.
        **options: ``columns``, ``root``, ``storage_options``, ``backend``, ``num_actors``,
            ``cpus_per_actor`` and ``hang_timeout``. ``num_actors=0`` runs without Ray.

    Returns:
        This manifest's videos, frames and errors. A video that fails is left out of the index.

    Raises:
        RunError: No video could be indexed, the folder is in use, or the cluster can't run the job.
        RaydecodeError: The others, as in `read_frames`.
    """
    return run_job(IndexJob, manifest, index, validated(ClusterOptions, options))


def build_proxies(
    manifest: object, proxies: str | os.PathLike[str], **options: Unpack[ProxyKeywords]
) -> Report:
    """Stores a small copy of each of a manifest's videos, to be passed on as ``proxies=``.

    >>> build_proxies("s3://bucket/manifest/", "s3://bucket/proxies/", size=256)

    A job then gives the same rows, frame numbers and times, several times as fast, with pixels
    that are a little off. The same call resumes a build, or adds new and changed videos.

    Args:
        manifest: The videos, as in `extract`.
        proxies: A local folder or a bucket's URL.
        **options: ``size``, the copies' shorter side; and those of `build_index`. The default of
            256 suits a job's ``size`` up to that. A ``random_resized_crop`` of 224 wants 448, and
            `plan` gives any job's ``proxy_size``. ``stream_index`` copies that stream of each file.

    Returns:
        This manifest's videos, frames and errors, and the folder's shards and bytes.

    Raises:
        RunError: No video could be read, the folder is in use or holds another size, or the
            cluster can't run the job.
        RaydecodeError: The others, as in `read_frames`.
    """
    return run_job(ProxyJob, manifest, proxies, validated(ProxyOptions, options))
