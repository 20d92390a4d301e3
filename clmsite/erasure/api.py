from drf_spectacular.utils import extend_schema
from rest_framework import serializers, status, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from clmsite.console.api import StrictSerializer, valid
from clmsite.console.roles import IsAdmin
from clmsite.erasure import selectors, services
from clmsite.erasure.models import Erasure, Kind
from clmsite.tenants.models import Tenant


class EndUserSerializer(StrictSerializer):
    tenant = serializers.SlugRelatedField("slug", queryset=Tenant.objects.all())
    kind = serializers.ChoiceField(Kind.choices, default=Kind.USER)
    identifier = serializers.CharField()


class NewErasureSerializer(EndUserSerializer):
    reference = serializers.CharField(max_length=100, default="", allow_blank=True)


class ErasurePreviewSerializer(serializers.ModelSerializer[Erasure]):
    tenant = serializers.CharField(source="tenant.slug")
    counts = serializers.DictField(child=serializers.IntegerField())
    patterns_to_review = serializers.ListField(child=serializers.CharField())

    class Meta:
        model = Erasure
        fields = ["tenant", "kind", "key", "counts", "patterns_to_review"]


class ErasureSerializer(ErasurePreviewSerializer):
    workers = serializers.ListField(child=serializers.CharField())

    class Meta(ErasurePreviewSerializer.Meta):
        fields = [
            *("id", *ErasurePreviewSerializer.Meta.fields),
            *("author", "reference", "created", "finished", "workers"),
        ]


class ErasureViewSet(viewsets.ReadOnlyModelViewSet[Erasure]):
    """Erasures of end users. `finished` is set once the workers have removed the KV."""

    queryset = selectors.erasures()
    serializer_class = ErasureSerializer
    permission_classes = [IsAdmin]

    @extend_schema(request=NewErasureSerializer, responses={201: ErasureSerializer})
    def create(self, request: Request) -> Response:
        """Erase an end user. It cannot be undone."""
        given = valid(NewErasureSerializer, request.data)
        erasure = services.erase(author=str(request.user), **given)
        return Response(ErasureSerializer(erasure).data, status.HTTP_201_CREATED)

    @extend_schema(request=EndUserSerializer, responses=ErasurePreviewSerializer)
    @action(detail=False, methods=["post"])
    def preview(self, request: Request) -> Response:
        """What an erasure would take. It changes nothing."""
        given = valid(EndUserSerializer, request.data)
        return Response(ErasurePreviewSerializer(services.plan(**given)).data)
