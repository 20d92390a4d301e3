from typing import Any

from rest_framework import mixins, serializers, viewsets

from clmsite.console.api import StrictSerializer
from clmsite.console.roles import IsAdminOrReadOnly
from clmsite.loadtest import services
from clmsite.loadtest.models import PLAN, LoadTest
from clmsite.workers.address import origin_reached


class LoadTestSerializer(StrictSerializer, serializers.ModelSerializer[LoadTest]):
    pauses = serializers.ListField(child=serializers.FloatField(), required=False)

    class Meta:
        model = LoadTest
        fields = ["id", *PLAN, "policy_of", "log_name", "author", "created", "run", "results"]

    def create(self, validated_data: dict[str, Any]) -> LoadTest:
        request = self.context["request"]
        test = services.plan(str(request.user), **validated_data)
        return services.enqueue(test, origin_reached(request))


class LoadTestViewSet(mixins.CreateModelMixin, viewsets.ReadOnlyModelViewSet[LoadTest]):
    """A new test runs as a job against this server. Follow or stop it at /api/runs/."""

    queryset = LoadTest.objects.all()
    serializer_class = LoadTestSerializer
    permission_classes = [IsAdminOrReadOnly]
