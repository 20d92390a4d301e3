from django.urls import path

from clmsite.jobs import views

app_name = "jobs"
urlpatterns = [
    path("", views.job_list, name="list"),
    path("runs/<int:pk>/", views.run_detail, name="run"),
    path("runs/<int:pk>/stop/", views.run_stop, name="stop"),
    path("<slug:kind>/schedule/", views.schedule_edit, name="schedule"),
    path("<slug:kind>/run/", views.run_now, name="run-now"),
]
