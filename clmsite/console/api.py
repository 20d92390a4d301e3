"""What all of the console's REST API shares."""

from typing import Any

from django.core.exceptions import ValidationError
from rest_framework import serializers, views
from rest_framework.response import Response
from rest_framework.routers import APIRootView

from clmsite.console.roles import IsViewer


class ApiRootView(APIRootView):
    permission_classes = [IsViewer]


def refuse_unknown_fields(serializer: serializers.Serializer[Any]) -> None:
    """Ignoring a misspelt `store_text` would leave text stored that was meant to be erased."""
    if unknown := serializer.initial_data.keys() - serializer.fields.keys():
        raise serializers.ValidationError(dict.fromkeys(unknown, "No such field."))


def exception_handler(error: Exception, context: dict[str, Any]) -> Response | None:
    """A change that a service refuses is a 400, as it is a form error on a page."""
    if isinstance(error, ValidationError):
        error = serializers.ValidationError(serializers.as_serializer_error(error))
    return views.exception_handler(error, context)
