"""What the browser is told about every console response."""

from urllib.parse import urlsplit

from django.http import HttpRequest, HttpResponseBase
from django.urls import reverse
from django.utils.cache import add_never_cache_headers
from django.utils.deprecation import MiddlewareMixin
from django_htmx.http import HttpResponseClientRefresh

# No inline scripts or styles, and nothing from another origin. Tabler's CSS has data: images.
# The hash is that of nothing: Plotly's colour bars set an empty style attribute.
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' data:; object-src 'none'; "
    "style-src 'self' 'unsafe-hashes' 'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)


class BrowserPolicyMiddleware(MiddlewareMixin):
    def process_response(
        self, request: HttpRequest, response: HttpResponseBase
    ) -> HttpResponseBase:
        target = urlsplit(response.get("Location") or "").path
        if "HX-Request" in request.headers and target == reverse("login"):
            # The session has ended. htmx would put the login page inside the current one.
            response = HttpResponseClientRefresh()
        response.headers.setdefault("Content-Security-Policy", CONTENT_SECURITY_POLICY)
        # Pages show message text and new keys.
        add_never_cache_headers(response)
        return response
