from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from clmsite.console.pages import paginate, posted, saved
from clmsite.console.roles import admin_required
from clmsite.erasure import selectors, services
from clmsite.erasure.forms import ErasureForm
from clmsite.erasure.models import Erasure, Kind
from clmsite.tenants.models import DEFAULT_SLUG, Tenant


@admin_required
def erasure_list(request: HttpRequest) -> HttpResponse:
    """The identifier is only ever posted, so that it is in no proxy's log."""
    initial = {"tenant": request.GET.get("tenant", DEFAULT_SLUG)}
    if conversation := request.GET.get("conversation"):
        initial |= {"kind": Kind.CONVERSATION, "identifier": conversation}
    form, made = ErasureForm(posted(request), initial=initial), list[Erasure]()
    confirmed = "confirm" in request.POST

    def act(tenant: Tenant, kind: str, identifier: str, reference: str) -> None:
        if confirmed:
            made.append(services.erase(tenant, str(request.user), kind, identifier, reference))
        else:
            made.append(services.plan(tenant, kind, identifier))

    if not saved(form, act):
        page = paginate(request, selectors.erasures())
        return render(request, "erasure/list.html", {"form": form, "page": page})
    [erasure] = made
    if not confirmed:
        context = {
            "form": form,
            "erasure": erasure,
            "rows": [(selectors.LABELS[name], count) for name, count in erasure.counts.items()],
            "found": any(erasure.counts.values()),
            "earlier": selectors.earlier(erasure).first(),
        }
        return render(request, "erasure/preview.html", context)
    if erasure.finished:
        messages.success(request, "Erased.")
    else:
        messages.warning(request, "The rows are erased. Caches follow once a worker answers.")
    return redirect("erasures:list")
