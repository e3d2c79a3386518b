"""The `opgen` command. Each command is a module whose function of the same name is listed in `_COMMANDS`."""

import functools
import os
import sys
import warnings
from collections.abc import Callable
from importlib import metadata
from typing import Annotated, Any

import typer

from opgen.cli import bench, cache, check, generate, show
from opgen.errors import CheckError, OpgenError

_COMMANDS = (generate.generate, show.show, check.check, bench.bench, cache.cache)

app = typer.Typer(
    help="Write an op's forward math; get tuned, readable CUDA for its forward and backward.",
    epilog="Exit status: 0 good, 1 a check failed, 2 bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"opgen {metadata.version('opgen')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _without_tracebacks(command: Callable[..., None]) -> Callable[..., None]:
    """A user's mistake, or a fault of the file system, is a message and an exit status."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
            sys.stdout.flush()
        except BrokenPipeError:  # `opgen show ... | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (OpgenError, OSError) as error:
            message = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else error
            print(f"error: {message}", file=sys.stderr)
            raise typer.Exit(1 if isinstance(error, CheckError) else 2) from None

    return run


for _command in _COMMANDS:
    app.command()(_without_tracebacks(_command))


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"
    warnings.filterwarnings("ignore", ".* sizes of axis ")  # here many sizes are asked for
    app(prog_name="opgen")
