"""The served models, as clients name and see them."""

from pathlib import PurePath
from typing import Any

from clmsite.gateway.errors import ApiError, no_worker
from clmsite.workers.interface import ServedModel
from clmsite.workers.selectors import recent_models, served_models, worker_statuses


def available() -> list[ServedModel]:
    if models := served_models():
        return models
    raise no_worker()


def find(name: str | None) -> ServedModel:
    """By its id or the id's last part, in any case. No name means the first worker's model."""
    models = {model.info.model: model for model in available()}
    # A model whose workers are all away is neither unknown nor replaced by another.
    known = [*(worker.info.model for worker in worker_statuses() if worker.info), *models]
    for model_id in [*known, *recent_models()]:
        folded = model_id.casefold()
        if not name or name.casefold() in (folded, PurePath(folded).name):
            if model_id not in models:
                raise no_worker()
            return models[model_id]
    served = ", ".join(f"`{model_id}`" for model_id in models)
    message = f"The model `{str(name)[:200]}` is not served here. Use {served}."
    raise ApiError(404, message, code="model_not_found", param="model")


def describe(model: ServedModel) -> dict[str, Any]:
    return {
        "id": model.info.model,
        "object": "model",
        "created": model.loaded_at,
        "owned_by": "clm",
        "max_model_len": model.info.window,
    }
