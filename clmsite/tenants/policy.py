"""Every knob that can vary by request."""

from pydantic import BaseModel, ConfigDict, Field

from clm_engine.protocol import Priority, SuffixMode


class Policy(BaseModel):
    """A new field needs a default, so that stored policies stay valid.

    The console builds its form from the titles and descriptions.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    prefix_cache: bool = Field(
        default=True,
        title="Prefix cache",
        description="Reuse the computed start of earlier prompts. Replies stay the same.",
    )
    suffix: SuffixMode = Field(
        default="verify",
        title="Suffix reuse",
        description="verify drafts likely phrases and has the model check them, so replies stay "
        "the same. splice also copies the stored state of patterns that allow it, which is "
        "approximate.",
    )
    priority: Priority = Field(
        default="interactive",
        title="Priority",
        description="interactive requests go ahead of batch ones, which still get a share.",
    )
    recent_replies: bool = Field(
        default=False,
        title="Draft from recent replies",
        description="Also take drafts from this tenant's other recent replies. The model checks "
        "each one.",
    )
