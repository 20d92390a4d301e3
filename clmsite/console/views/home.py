from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from clmsite.console.pages import api_base_url
from clmsite.console.roles import viewer_required
from clmsite.monitoring.selectors import past_days_traffic, request_log
from clmsite.workers.selectors import worker_statuses

LATEST_REQUESTS = 5


@viewer_required
def home(request: HttpRequest) -> HttpResponse:
    workers = worker_statuses()
    models = [worker.info.model for worker in workers if worker.info]
    context = {
        "workers": workers,
        "traffic": past_days_traffic(),
        "latest": request_log()[:LATEST_REQUESTS],
        "model": models[0] if models else settings.CLM.model,
        "base_url": api_base_url(request),
    }
    return render(request, "console/home.html", context)
