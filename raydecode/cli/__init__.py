"""The ``raydecode`` command. Each subcommand imports what it needs only when it runs."""

import csv
import json
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from raydecode.cli import display
from raydecode.cli.flags import Function, flags_for, given_values, settings
from raydecode.errors import RaydecodeError, VideoError, blame_of
from raydecode.options import validated
from raydecode.options.models import (
    CatalogOptions,
    ClusterOptions,
    ExtractOptions,
    JobOptions,
    ProxyOptions,
    SourceOptions,
)
from raydecode.storage.urls import redact
from raydecode.version import __version__

if TYPE_CHECKING:
    from raydecode.storage.folder import Folder

_RESULTS = "raydecode.results"


class Commands(click.Group):
    def main(self, args: Sequence[str] | None = None, *more: Any, **settings: Any) -> Any:
        """The last line that a failed command prints is its cause."""
        arguments = sys.argv[1:] if args is None else args
        status, message, results = 0, None, sys.stdout
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if "--verbose" not in arguments:
            _mute_native_code()
        try:
            status = super().main(arguments, *more, **{**settings, "standalone_mode": False}) or 0
        except click.exceptions.NoArgsIsHelpError as error:
            click.echo(error.format_message())
        except click.ClickException as error:
            status, message = error.exit_code, error.format_message()
        except click.Abort:
            status, message = 130, "interrupted; the same command, without --overwrite, carries on"
        except RaydecodeError as error:
            status, message = 1, str(error)
        except Exception as error:
            cause = getattr(error, "cause", error)
            blame = blame_of(cause)
            click.echo(redact(blame.traceback if blame else traceback.format_exc()), err=True)
            status, message = 1, f"{type(cause).__name__}: {cause}"
            message = f"{blame.summary}: {message}" if blame else message
        if ray := sys.modules.get("ray"):
            ray.shutdown()  # Now, so that nothing that it prints follows the cause.
        if message is not None:
            message = " ".join(redact(message).splitlines())
            if "--json" in arguments:
                click.echo(json.dumps({"error": message}), results)
            click.echo(f"Error: {message}", err=True)
        sys.exit(status)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def output_flags(command: Function) -> Function:
    as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    verbose = click.option(
        "--verbose", is_flag=True, callback=_set_up_logs, help="Show Ray's and the workers' logs."
    )
    return as_json(verbose(command))


def show(as_json: bool, data: object, lines: Sequence[str]) -> None:
    results = click.get_current_context().meta[_RESULTS]
    click.echo(json.dumps(data, indent=2) if as_json else "\n".join(lines), results)


def _mute_native_code() -> None:
    """Ray's native code writes to descriptor 2 whatever the logging level, so move off it."""
    stderr = sys.stderr
    sys.stderr = os.fdopen(os.dup(2), "w", 1, stderr.encoding, "backslashreplace")
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)


def _set_up_logs(context: click.Context, option: click.Parameter, verbose: bool) -> bool:
    # Ray prints news, such as a lost node, on standard output, at any time until the process ends.
    context.meta[_RESULTS], sys.stdout = sys.stdout, sys.stderr
    if not verbose:
        warnings.filterwarnings("ignore", module=r"ray\b")
        logging.getLogger("ray").disabled = True
    return verbose


_STORAGE = click.option(
    "--storage-options",
    metavar="PAIRS",
    help=SourceOptions.model_fields["storage_options"].description,
)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="raydecode")
def main() -> None:
    """Exact video frames from a manifest, on Ray.

    A MANIFEST is a folder, glob or list of videos, a table (Parquet, Arrow, CSV, TSV, JSON), tar
    or zip shards, MCAP logs, folders of frames, a LeRobot dataset or an earlier extraction, on a
    local disk or any fsspec store.
    """


@main.command()
@click.argument("manifest", required=False)
@click.argument("output", required=False)
@flags_for(ExtractOptions)
@output_flags
def extract(as_json: bool, verbose: bool, **flags: Any) -> None:
    """Write frames or clips to a folder, as Parquet, image files or WebDataset shards.

    After any interruption, the same command does what is left, and so does resume.
    """
    options, (manifest, output) = settings(ExtractOptions, flags, ("manifest", "output"))
    from raydecode.jobs.extract import Extraction

    report = display.run_shown(Extraction, manifest, output, options, verbose)
    show(as_json, report.to_dict(), display.extraction_summary(report))


@main.command()
@click.argument("output")
@click.option("--manifest", metavar="MANIFEST", help="Only if it has moved, or couldn't be stored.")
@flags_for(ExtractOptions, but=["overwrite"])
@output_flags
def resume(output: str, as_json: bool, verbose: bool, **flags: Any) -> None:
    """Carry on an extraction with the options that it was started with.

    Flags override those. Secrets aren't stored, and your own sampler or transform runs only if you
    name it again.
    """
    given = given_values(ExtractOptions, flags, ("manifest",))
    from raydecode.jobs.extract import Extraction
    from raydecode.output import run
    from raydecode.output.invocation import resumed_call

    record = run.existing(_folder(output, given.get("storage_options")))
    manifest, options = resumed_call(record, given)
    report = display.run_shown(Extraction, manifest, output, options, verbose)
    show(as_json, report.to_dict(), display.extraction_summary(report))


@main.command()
@click.argument("output")
@_STORAGE
@output_flags
def status(output: str, storage_options: str | None, as_json: bool, verbose: bool) -> None:
    """Say how far an extraction is, with which options, and its errors by kind."""
    from raydecode.output.status import status_of

    found = status_of(_folder(output, storage_options))
    show(as_json, found.to_dict(), display.status_summary(found))


@main.command()
@click.argument("output")
@click.option("--csv", "as_csv", is_flag=True, help="Print the result as CSV.")
@_STORAGE
@output_flags
def errors(
    output: str, as_csv: bool, storage_options: str | None, as_json: bool, verbose: bool
) -> None:
    """List the bad videos of an extraction, an index or a folder of proxies, one a line."""
    if as_csv and as_json:
        raise click.UsageError("Give either --csv or --json.")
    from raydecode.output.status import ERROR_FIELDS, error_rows

    rows = error_rows(_folder(output, storage_options))
    results = click.get_current_context().meta[_RESULTS]
    if as_json:
        show(as_json, list(rows), [])
    elif as_csv:
        writer = csv.DictWriter(results, ERROR_FIELDS, lineterminator="\r\n")
        writer.writeheader()
        writer.writerows(rows)
        results.flush()
    else:
        line = None
        for line in map(display.error_line, rows):
            click.echo(line, results)
        if line is None:
            click.echo("No video has failed.", err=True)


def _folder(location: str, storage_options: object) -> "Folder":
    from raydecode.storage.folder import Folder

    options = validated(SourceOptions, {"storage_options": storage_options})
    return Folder(location, options.storage_options)


@main.command()
@click.argument("manifest", required=False)
@click.argument("catalog", required=False)
@flags_for(CatalogOptions)
@output_flags
def catalog(as_json: bool, verbose: bool, **flags: Any) -> None:
    """Write the manifest's rows to a Parquet file, with each video's size, length and codec."""
    options, (manifest, path) = settings(CatalogOptions, flags, ("manifest", "catalog"))
    from raydecode.jobs.catalog import catalog_of, check_destination, write_catalog
    from raydecode.output.as_manifest import manifest_of

    destination = check_destination(path, options.storage_options)
    opened = manifest_of(manifest, options)
    table = catalog_of(opened, options, quiet=not verbose)
    write_catalog(table, opened, *destination)
    errors = len(table) - table["video_error"].null_count
    line = f"Wrote {display.counted(len(table), 'row')} to {redact(path)}; {errors:,} are bad."
    show(as_json, {"catalog": redact(path), "rows": len(table), "errors": errors}, [line])


@main.command()
@click.argument("manifest", required=False)
@click.argument("index", required=False)
@flags_for(ClusterOptions)
@output_flags
def index(as_json: bool, verbose: bool, **flags: Any) -> None:
    """Store the videos' indexes, for use with --index.

    Only new and changed videos are indexed.
    """
    options, (manifest, folder) = settings(ClusterOptions, flags, ("manifest", "index"))
    from raydecode.jobs.index import IndexJob

    report = display.run_shown(IndexJob, manifest, folder, options, verbose)
    show(as_json, report.to_dict(), display.index_summary(report))


@main.command()
@click.argument("manifest", required=False)
@click.argument("proxies", required=False)
@flags_for(ProxyOptions)
@output_flags
def proxy(as_json: bool, verbose: bool, **flags: Any) -> None:
    """Store small copies of the videos, for use with --proxies.

    They give the same frames several times as fast, with pixels a little off. Only new and changed
    videos are encoded.
    """
    options, (manifest, folder) = settings(ProxyOptions, flags, ("manifest", "proxies"))
    from raydecode.jobs.proxy import ProxyJob

    report = display.run_shown(ProxyJob, manifest, folder, options, verbose)
    show(as_json, report.to_dict(), display.proxy_summary(report))


@main.command()
@click.argument("manifest", required=False)
@click.option(
    "--max-videos",
    type=click.IntRange(min=1),
    default=256,
    metavar="N",
    help="Examine this many videos, and scale up. Default: 256.",
)
@flags_for(ExtractOptions)
@output_flags
def plan(max_videos: int, as_json: bool, verbose: bool, **flags: Any) -> None:
    """Say what extract would give, read and write."""
    options, (manifest,) = settings(ExtractOptions, flags, ("manifest",))
    from raydecode.jobs.estimate import run_plan

    estimate = run_plan(manifest, options, max_videos)
    show(as_json, estimate.to_dict(), display.estimate_summary(estimate))


@main.command()
@click.argument("videos", metavar="VIDEO...", nargs=-1, required=True)
@click.option("--offset", type=int, default=0, metavar="N", help="The video's first byte.")
@click.option("--length", type=int, metavar="N", help="Its bytes. Default: to the end.")
@click.option("--backend", default="auto", metavar="auto|torchcodec|pyav", help="The decoder.")
@click.option("--stream-index", type=int, metavar="N", help="The stream. Default: the main video.")
@click.option("--times", is_flag=True, help="Give every frame's time too.")
@_STORAGE
@output_flags
def probe(
    videos: Sequence[str],
    offset: int,
    length: int | None,
    times: bool,
    as_json: bool,
    verbose: bool,
    **flags: Any,
) -> None:
    """Describe videos, or those of a folder, and say how each will be read and why."""
    from raydecode.manifest.discover import videos_in
    from raydecode.reader.frame_reader import FrameReader

    def described(video: str) -> tuple[dict[str, Any], list[str]]:
        info = reader.probe(video, offset=offset, length=length)
        result, lines = asdict(info), display.video_summary(info)
        if not times:
            del result["frame_times"]
        return result, lines + [
            f"frame {n} at {t:.6f} s" for n, t in enumerate(info.frame_times) if times
        ]

    with FrameReader(**flags) as reader:
        storage = validated(SourceOptions, {"storage_options": flags["storage_options"]})
        is_range = bool(offset or length)
        found = (videos_in(video, storage.storage_options, is_range) for video in videos)
        files = [each for own in found for each in own]
        if files == [videos[0]]:
            return show(as_json, *described(videos[0]))
        results, lines = [], []
        for video in files:
            try:
                result, summary = described(video)
            except VideoError as error:
                result = {"error_kind": error.kind, "error": error.cause}
                summary = [f"error     {error.kind}: {error.cause}"]
            results.append({"uri": redact(video), **result})
            lines += ["", display.printable(redact(video)), *summary]
    show(as_json, results, lines[1:])
    click.get_current_context().exit(int(any("error" in result for result in results)))


@main.command("preview")
@click.argument("source", metavar="OUTPUT|MANIFEST")
@click.argument("sheet", default="sheet.png")
@click.option(
    "--count", type=click.IntRange(1, 1024), default=24, metavar="N", help="Pictures. Default: 24."
)
@flags_for(JobOptions)
@output_flags
def preview_command(
    source: str, sheet: str, count: int, as_json: bool, verbose: bool, **flags: Any
) -> None:
    """Draw a contact sheet of an output folder, or of what a manifest would give."""
    options, _ = settings(JobOptions, flags, ())
    from raydecode.jobs.preview import draw_preview

    drawn, frames = draw_preview(source, sheet, options, count)
    are = "may be" if frames is None else "are"
    some = "" if drawn == frames else f" They {are} only some of the frames; --count draws more."
    lines = [f"Drew {display.counted(drawn, 'picture')} in {sheet}.{some}"]
    show(as_json, {"sheet": sheet, "pictures": drawn}, lines)


@main.command("doctor")
@click.argument("url", required=False)
@click.option("--cluster", is_flag=True, help="Check every node of the Ray cluster.")
@_STORAGE
@output_flags
@click.pass_context
def doctor_command(
    context: click.Context,
    /,
    url: str | None,
    cluster: bool,
    as_json: bool,
    verbose: bool,
    **flags: Any,
) -> None:
    """Check the installation by using it, and optionally a storage URL."""
    options = validated(SourceOptions, flags)
    from raydecode.cli.doctor import examine

    findings = examine(url, options.storage_options, on_cluster=cluster, quiet=not verbose)
    show(as_json, findings.to_dict(), findings.lines())
    context.exit(0 if findings.is_healthy else 1)


@main.command()
@click.argument("folder", default="raydecode-demo")
@output_flags
def demo(folder: str, as_json: bool, verbose: bool) -> None:
    """Make a few videos, extract frames from them, and draw a contact sheet."""
    from raydecode.cli.demo import run_demo

    report, sheet = run_demo(folder, quiet=not verbose)
    lines = [*display.extraction_summary(report), f"A contact sheet of them is in {sheet}."]
    show(as_json, {**report.to_dict(), "sheet": sheet}, lines)
