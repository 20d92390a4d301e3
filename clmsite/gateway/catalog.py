"""The served models, as clients name and see them."""

from pathlib import PurePath
from typing import Any

from clmsite.gateway.errors import ApiError, no_worker
from clmsite.workers.interface import ServedModel
from clmsite.workers.selectors import served_models


def available() -> list[ServedModel]:
    if models := served_models():
        return models
    raise no_worker()


def find(name: str | None) -> ServedModel:
    """By its id or the id's last part, in any case. No name means the first model."""
    models = available()
    if not name:
        return models[0]
    for model in models:
        model_id = model.info.model.casefold()
        if name.casefold() in (model_id, PurePath(model_id).name):
            return model
    served = ", ".join(f"`{model.info.model}`" for model in models)
    message = f"The model `{name[:200]}` is not served here. Use {served}."
    raise ApiError(404, message, code="model_not_found", param="model")


def describe(model: ServedModel) -> dict[str, Any]:
    return {
        "id": model.info.model,
        "object": "model",
        "created": model.loaded_at,
        "owned_by": "clm",
        "max_model_len": model.info.window,
    }
