"""Shuffled random clips through ``iter_torch_batches``, against a DataLoader on TorchCodec."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.batches import milliseconds_an_item
from benchmarks.case import Case, Contender
from benchmarks.contenders.training import Pass, Training
from benchmarks.default_footage import shrunk
from benchmarks.footage import Video, lay_out
from benchmarks.launch import scratch_folder, usable_cores
from benchmarks.proxy_folder import build_proxies, cropped_checksums, proxy_checksums
from benchmarks.reference import checksums
from benchmarks.results import Figures
from benchmarks.seek_mode import fastest_seek_mode
from benchmarks.settings import Settings
from benchmarks.store import LATENCY, Store, slow_store


@dataclass(frozen=True)
class _Work:
    footage: tuple[Video, ...]
    paths: list[str]
    clips: int

    def __str__(self) -> str:
        return (
            f"{len(self.paths):,} H.264 videos, {len(usable_cores())} workers; "
            f"VideoDecoder seeks in {fastest_seek_mode(self.footage)} mode"
        )


@dataclass(frozen=True)
class _ProxyWork:
    """Each contender gets about as many seconds' worth of videos."""

    sources: _Work
    shrunk: _Work
    places: dict[str, tuple[list[str], str]]
    """The videos and their proxies, on local disk and on S3."""
    store: Store

    def __str__(self) -> str:
        counts = len(self.places["local"][0]), len(self.shrunk.paths)
        return "{}; {:,} of them by proxy, and {:,} of the copies".format(self.sources, *counts)


def cases(settings: Settings) -> Iterator[Case]:
    title = "random clips of 16 frames, stride 4, at 224x224, shuffled, start-up taken off"
    one = tuple(Contender(name, partial(_run, name)) for name in ("raydecode", "dataloader"))
    yield Case("clips-1", f"One a video: {title}", partial(_set_up, settings, 1), one)
    yield Case(
        "clips-4",
        f"Four a video: {title}. The grouped DataLoader decodes a video's four together, and so "
        "leaves them side by side in a batch",
        partial(_set_up, settings, 4),
        (*one, Contender("dataloader_grouped", partial(_run, "dataloader_grouped"))),
    )
    yield Case(
        "proxy-train",
        f"One a video, by proxy, cropped from 256: {title}. The second DataLoader reads "
        "copies made by `ffmpeg -vf scale=-2:256`; on S3, a request takes 30 ms",
        partial(_set_up_proxies, settings),
        (
            Contender("raydecode", partial(_by_proxy, "local")),
            Contender("dataloader", lambda work: _run("dataloader", work.sources, True)),
            Contender("dataloader_256p", lambda work: _run("dataloader", work.shrunk, True)),
            Contender("raydecode_s3", partial(_by_proxy, "s3")),
            Contender("raydecode_loader", partial(_by_proxy, "local", loader="loader")),
            Contender(
                "raydecode_loader_processes", partial(_by_proxy, "local", loader="loader_processes")
            ),
        ),
    )


@contextmanager
def _set_up(settings: Settings, clips: int) -> Iterator[_Work]:
    footage = settings.of_codec("h264")
    # About as much decoding as this many spread-out frames.
    copies = max(3, settings.copies(footage, 8 if clips == 1 else 64, one_core=False))
    with scratch_folder() as scratch:
        names = lay_out(footage * copies, scratch / "videos")
        yield _Work(footage, [str(scratch / "videos" / name) for name in names], clips)


def _run(loader: Any, work: _Work, is_cropped: bool = False) -> Figures:
    passes = [Pass(work.paths), Pass(work.paths[: len(work.footage)])]
    seek_mode = fastest_seek_mode(work.footage)
    training = Training(
        loader, passes, len(usable_cores()), work.clips, seek_mode, is_cropped=is_cropped
    )
    videos = work.footage * (len(work.paths) // len(work.footage))
    reference = cropped_checksums if is_cropped else checksums
    return {"ms a clip": milliseconds_an_item(training, videos, None, reference)[0]}


@contextmanager
def _set_up_proxies(settings: Settings) -> Iterator[_ProxyWork]:
    footage = settings.of_codec("h264")
    copies = max(3, settings.copies(footage, 8, one_core=False) // 3)
    with slow_store() as store:

        def laid_out(videos: tuple[Video, ...], times: int, name: str) -> _Work:
            names = lay_out(videos * copies * times, store.folder / name)
            return _Work(videos, [str(store.folder / name / each) for each in names], 1)

        sources, small = laid_out(footage, 1, "few"), laid_out((*map(shrunk, footage),), 8, "small")
        paths = laid_out(footage, 24, "many").paths
        urls = [store.url(Path(path)) for path in paths]
        local = build_proxies(paths, str(store.folder / "local"))
        # The store serves a folder and takes no writes, so these are written into that folder.
        store.proxy.delay(0)
        build_proxies(urls, str(store.folder / "remote"), storage_options=store.options)
        store.proxy.delay(LATENCY)
        places = {"local": (paths, local), "s3": (urls, store.url(store.folder / "remote"))}
        yield _ProxyWork(sources, small, places, store)


def _by_proxy(place: str, work: _ProxyWork, loader: Any = "raydecode") -> Figures:
    (paths, proxies), footage = work.places[place], work.sources.footage
    passes = [Pass(paths), Pass(paths[: len(footage)])]
    passes += [replace(each, is_again=True) for each in passes if place == "s3"]
    training = Training(loader, passes, len(usable_cores()), 1, proxies=proxies, is_cropped=True)
    videos, environment = footage * (len(paths) // len(footage)), work.store.environment
    reference = partial(proxy_checksums, is_cropped=True)
    figures = milliseconds_an_item(training, videos, environment, reference)
    return dict(zip(("ms a clip", "ms a clip in the next epoch"), figures, strict=False))
