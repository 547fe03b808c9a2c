"""kecal cache"""

from typing import Annotated

import typer
from rich.filesize import decimal

from lm_eval_kecal.cache import cache_folder, edits_limit
from lm_eval_kecal.cache_contents import KINDS, cached_files, delete
from lm_eval_kecal.errors import InputError


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete all but the trained editors.")
    ] = False,
    editors: Annotated[
        bool, typer.Option("--editors", help="With --clear: delete the trained editors too.")
    ] = False,
) -> None:
    """Show what is kept between runs, or clear it."""
    if editors and not clear:
        raise InputError("--editors goes with --clear.")
    folder, limit = cache_folder(), edits_limit()
    typer.echo(folder)
    for kind, (label, _) in KINDS.items():
        files = list(cached_files(folder / kind))
        size = decimal(sum(file.size for file in files))
        note = ""
        if clear and (editors or kind != "editors"):
            try:
                for file in files:
                    delete(file.path)
            except OSError as error:
                raise InputError(
                    f"Cannot delete {error.filename}: {error.strerror}. Check KECAL_CACHE."
                ) from None
            note = "deleted"
        elif clear:
            note = "kept: --editors deletes them too"
        elif kind == "edits":
            note = f"of at most {decimal(limit)}" if limit else "switched off"
        typer.echo(f"{label:<16}{len(files):>7,} files{size:>12}  {note}".rstrip())
