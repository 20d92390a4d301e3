"""The kinds of job. An app adds its own here."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class JobKind:
    title: str
    description: str
    function: str
    """The path of `function(run, progress) -> summary`, which works on `run.tenant`.

    The message of a `ValidationError` becomes the run's error.
    """
    results_route: str
    """The name of the page that shows the outcome. It takes the tenant's slug."""
    results_label: str
    scheduled: bool = False


AUTO_LEARN = "auto-learn"
MINE_UPLOAD = "mine-upload"

KINDS = {
    AUTO_LEARN: JobKind(
        title="Auto-learn",
        description="Mines each tenant's request log, queues new phrases for review and proposes "
        "retiring unused patterns. It also runs when a pattern keeps missing.",
        function="clmsite.patterns.learning.auto_learn",
        results_route="patterns:list",
        results_label="Open the review queue",
        scheduled=True,
    ),
    MINE_UPLOAD: JobKind(
        title="Mine a log",
        description="Mines an uploaded log and queues its phrases for review.",
        function="clmsite.patterns.learning.mine_upload",
        results_route="patterns:list",
        results_label="Open the review queue",
    ),
}
