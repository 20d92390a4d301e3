"""Pieces that the views of several apps share."""

from typing import Any

from django.conf import settings
from django.core.paginator import Page, Paginator
from django.db.models import QuerySet
from django.http import HttpRequest

PAGE_SIZE = 50


def paginate(request: HttpRequest, rows: QuerySet[Any] | list[Any]) -> Page[Any]:
    """The page that `?page=` names. Draw its links with console/_pagination.html."""
    return Paginator(rows, PAGE_SIZE).get_page(request.GET.get("page"))


def api_base_url(request: HttpRequest) -> str:
    origin = settings.CLM.public_origin
    return f"{origin}/v1" if origin else request.build_absolute_uri("/v1")
