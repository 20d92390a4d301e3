from django.core.exceptions import ValidationError


class ContextError(ValidationError):
    """A refusal: a form's error in the console, and a response with `status` at /v1."""

    def __init__(self, message: str, code: str, status: int = 400, param: str | None = None):
        super().__init__(message, code)
        self.status, self.param = status, param


def not_found(context_id: str, param: str | None = None) -> ContextError:
    """The same for another tenant's context as for one that never was."""
    message = f"There is no context `{context_id[:64]}`. It may have expired."
    return ContextError(message, "context_not_found", 404, param)
