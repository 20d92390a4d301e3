from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import msgspec
from django.conf import settings

from clmsite.console.commands import Report, ReportCommand
from clmsite.database.backup import DATABASE, restore


class Command(ReportCommand):
    help = "Fill the data folder from a backup."

    def add_options(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", type=Path, metavar="FILE.zip", help="from 'clm backup'")
        parser.add_argument(
            "--replace", action="store_true", help="move the folder's present data aside"
        )

    def report(self, **options: Any) -> Report:
        manifest, aside = restore(options["file"], replace=options["replace"])
        folder, made = settings.CLM.data_dir, f"{manifest.created:%Y-%m-%d %H:%M} UTC"
        lines = [f"Restored {folder} as of {made}. Repeat the erasures made since then."]
        if aside:
            lines.append(f"Its earlier data is in {aside}. Delete that when all is well.")
        if DATABASE not in manifest.files:
            lines.append("The backup has no database. Restore that with PostgreSQL's tools.")
        elif settings.CLM.database_url:
            lines.append(
                "The database at CLM_DATABASE_URL is unchanged: see 'clm database import'."
            )
        data = {"data_dir": str(folder), "replaced": aside and str(aside)}
        return Report("\n".join(lines), data | msgspec.to_builtins(manifest))
