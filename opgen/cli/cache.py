"""`opgen cache info` and `opgen cache clear`."""

import enum
from typing import Annotated

import typer

from opgen import options
from opgen.errors import BackendError
from opgen.runtime import store


class Action(enum.StrEnum):
    INFO = "info"
    CLEAR = "clear"


def _megabytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


def cache(action: Annotated[Action, typer.Argument(metavar="info|clear")] = Action.INFO) -> None:
    """Show or empty the disk cache. OPGEN_CACHE_DIR sets its folder."""
    folder, entries, size = store.usage()
    if action is Action.INFO:
        print(f"folder   {folder}\nentries  {entries}")
        print(f"size     {_megabytes(size)} of {_megabytes(options.current().cache_size)}")
        return
    store.clear()
    if entries and store.usage().entries >= entries:
        raise BackendError(f"The entries in {folder} cannot be removed. Check that you may write there.")
    print(f"Removed {entries} {'entry' if entries == 1 else 'entries'} ({_megabytes(size)}) from {folder}.")
