from typing import Any

from django.db.models import QuerySet
from rest_framework import serializers, viewsets

from clmsite.console.roles import IsViewer, signed_in_user
from clmsite.monitoring.filters import RequestFilter
from clmsite.monitoring.models import RequestRecord
from clmsite.monitoring.selectors import request_log


class RequestSerializer(serializers.ModelSerializer[RequestRecord]):
    tenant = serializers.CharField(source="tenant.slug")

    class Meta:
        model = RequestRecord
        fields = [
            *("request_id", "created", "tenant", "key", "source", "model", "worker"),
            *(
                "priority",
                "template",
                "arm",
                "status",
                "error",
                "error_code",
                "finish_reason",
                "streamed",
            ),
            *("submitted_tokens", "prompt_tokens", "cached_tokens", "completion_tokens"),
            *("forward_passes", "miss_reason", "first_token_ms", "total_ms", "timings_ms"),
            *("layers", "reuse", "policy_version", "conversation", "parameters"),
        ]


class RequestWithTextSerializer(RequestSerializer):
    class Meta(RequestSerializer.Meta):
        fields = [*RequestSerializer.Meta.fields, "messages", "replies"]

    def to_representation(self, instance: RequestRecord) -> dict[str, Any]:
        if not signed_in_user(self.context["request"]).is_reviewer:
            instance.drop_text()
        return super().to_representation(instance)


class RequestViewSet(viewsets.ReadOnlyModelViewSet[RequestRecord]):
    """The request log. One request also has its text, if stored, for a reviewer or an admin."""

    permission_classes = [IsViewer]
    filterset_class = RequestFilter
    lookup_field = "request_id"

    def get_queryset(self) -> QuerySet[RequestRecord]:
        return request_log().defer(None) if self.detail else request_log()

    def get_serializer_class(self) -> type[RequestSerializer]:
        return RequestWithTextSerializer if self.detail else RequestSerializer
