from django.urls import path

from clmsite.workers import views

app_name = "workers"
urlpatterns = [
    path("", views.worker_list, name="list"),
    path("<str:name>/drain/", views.worker_drain, {"drain": True}, name="drain"),
    path("<str:name>/resume/", views.worker_drain, {"drain": False}, name="resume"),
]
