"""What all of the console's REST API shares."""

from typing import Any, TypeVar

from django import forms
from django.core.exceptions import ValidationError
from drf_spectacular.openapi import AutoSchema
from rest_framework import exceptions, serializers, views
from rest_framework.response import Response
from rest_framework.routers import APIRootView

from clmsite.console.roles import IsViewer

Form = TypeVar("Form", bound=forms.Form)


class ApiRootView(APIRootView):
    permission_classes = [IsViewer]


class OneObjectSchema(AutoSchema):
    """For a view set whose own route answers with one report, not with a list."""

    def _is_list_view(self, serializer: Any = None) -> bool:
        return getattr(self.view, "action", "") != "list" and super()._is_list_view(serializer)


def valid_query(form: Form) -> Form:
    if not form.is_valid():
        raise ValidationError(form.errors.as_data())
    return form


def refuse_unknown_fields(serializer: serializers.Serializer[Any]) -> None:
    """Ignoring a misspelt `store_text` would leave text stored that was meant to be erased."""
    if unknown := serializer.initial_data.keys() - serializer.fields.keys():
        raise serializers.ValidationError(dict.fromkeys(unknown, "No such field."))


def exception_handler(error: Exception, context: dict[str, Any]) -> Response | None:
    """A change that a service refuses is a 400, as it is a form error on a page."""
    if isinstance(error, ValidationError):
        error = serializers.ValidationError(serializers.as_serializer_error(error))
    elif getattr(context["request"], "axes_locked_out", False):
        # Axes marks the framework's request, which its own middleware never sees.
        error = exceptions.Throttled(detail="Too many failed sign-ins. Try again in 15 minutes.")
    return views.exception_handler(error, context)
