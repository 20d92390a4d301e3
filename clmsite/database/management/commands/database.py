from pathlib import Path
from typing import Any

from django.conf import settings

from clmsite.console.commands import Report, VerbCommand
from clmsite.database import compaction
from clmsite.database.transfer import import_sqlite


class Command(VerbCommand):
    help = "Compact the SQLite database, or move it to PostgreSQL."

    def add_verbs(self) -> None:
        self.verb("compact", self._compact, "Rewrite it without any trace of deleted rows.")
        summary = "Copy a SQLite database into the new one at CLM_DATABASE_URL."
        self.verb("import", self._import, summary).add_argument(
            "file",
            nargs="?",
            type=Path,
            default=settings.CLM.data_dir / "clm.sqlite3",
            help="default: %(default)s",
        )

    def _compact(self, **_: Any) -> Report:
        compaction.compact()
        size = compaction.size()
        return Report(f"Rewrote the database. It has {size:,} bytes.", {"bytes": size})

    def _import(self, file: Path, **_: Any) -> Report:
        rows = import_sqlite(file)
        return Report(f"Copied {sum(rows.values()):,} rows of {len(rows)} tables.", {"rows": rows})
