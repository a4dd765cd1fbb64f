"""What every command shares: one line for a mistake, quiet logs, and text or JSON."""

from __future__ import annotations

import json
import logging
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import click

from raydecode.errors import RaydecodeError
from raydecode.options.validation import Function
from raydecode.storage.urls import redact

_RESULTS = "raydecode.results"


class Commands(click.Group):
    def main(self, args: Sequence[str] | None = None, *more: Any, **settings: Any) -> Any:
        """The last line that a failed command prints is its cause."""
        arguments = sys.argv[1:] if args is None else args
        status, message, results = 0, None, sys.stdout
        signal.signal(signal.SIGTERM, signal.default_int_handler)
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
            # Most likely the user's own sampler or transform, and they will want to see where.
            click.echo(redact(traceback.format_exc()), err=True)
            cause = getattr(error, "cause", error)
            status, message = 1, f"{type(cause).__name__}: {cause}"
        if cluster := sys.modules.get("raydecode.pipeline.cluster"):
            cluster.disconnect()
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


def _set_up_logs(context: click.Context, option: click.Parameter, verbose: bool) -> bool:
    # Ray prints news, such as a lost node, on standard output, at any time until the process ends.
    context.meta[_RESULTS], sys.stdout = sys.stdout, sys.stderr
    if not verbose:
        warnings.filterwarnings("ignore", module=r"ray\b")
        logging.getLogger("ray").disabled = True
    return verbose
