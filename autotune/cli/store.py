"""`autotune store`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autotune.errors import TuneError
from autotune.schema.units import format_bytes, plural
from autotune.schema.wording import printable

_MISSES = {
    "new": "for a file or arguments not seen before",
    "full": "with no room left",
    "too_recent": "for a file that had only just been written",
}


def store(
    folder: Annotated[Path, Argument(help="The folder that was given to --keep.")],
    clear: Annotated[bool, Option("--clear", help="Remove the store, and no other file.")] = False,
) -> None:
    """Show the size and the hits of a kept store, or remove it."""
    from autotune.fast.calls.store import header_in, lookups
    from autotune.fast.calls.store_files import KEPT_NAME

    if not (folder := folder.expanduser()).is_dir():
        raise TuneError(f"There is no folder {folder}. Name the one that was given to --keep.")
    found = sorted(folder.glob(KEPT_NAME.format("[0-9]*")))
    if not found:
        print(printable(f"{folder} holds no store."))
    for file in found:
        try:
            with file.open("rb") as opened:
                header, size = header_in(opened.read(4096)), format_bytes(file.stat().st_size)
            if clear:
                file.unlink()
        except OSError as error:
            raise TuneError(f"Cannot use {file}: {error.strerror}.") from None
        if clear:
            print(printable(f"Removed {file}, {size}."))
        elif header is None:
            print(printable(f"{file} is damaged. The next run starts it anew."))
        else:
            counts, limit = header.counts, format_bytes(header.capacity)
            print(printable(f"{file}: {size} of at most {limit}."))
            print(
                f"It holds {plural(counts['entries'], 'result')}, "
                f"from {format_bytes(counts['source_bytes'])} of files."
            )
            print(f"It answered {counts['hits']:,} of {lookups(counts):,} calls.")
            for name, why in _MISSES.items():
                if counts[name]:
                    print(f"{counts[name]:,} missed {why}.")
            if counts["damaged"]:
                print(f"{counts['damaged']:,} found a damaged entry.")
