from django.urls import path

from clmsite.dashboard import views
from clmsite.dashboard.pages import TABS

app_name = "dashboard"
urlpatterns = [
    *(
        path("" if name == "overview" else f"dashboard/{name}/", views.page, {"name": name}, name)
        for name in TABS
    ),
    path("dashboard/objectives/", views.edit_objectives, name="objectives"),
    path("dashboard/<slug:name>/<slug:key>.csv", views.export, name="export"),
]
