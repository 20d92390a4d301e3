from django.urls import path

from clmsite.loadtest import views

app_name = "loadtest"
urlpatterns = [
    path("", views.load_test_list, name="list"),
    path("new/", views.create, name="create"),
    path("probe/", views.probe_page, name="probe"),
    path("<int:pk>/", views.detail, name="detail"),
    path("<int:pk>/report/", views.html_report, name="report"),
]
