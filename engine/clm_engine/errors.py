"""Errors whose messages are meant for the user."""


class ModelError(Exception):
    """The model cannot be found or loaded, or needs a feature that is not implemented."""


class InvalidRequestError(ValueError):
    """The request can never be served as it stands. `param` and `code` follow OpenAI's names."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
