from django.urls import path

from clmsite.experiments import views

app_name = "experiments"
urlpatterns = [
    path("", views.experiment_list, name="list"),
    path("new/", views.create, name="create"),
    path("<int:pk>/", views.detail, name="detail"),
    path("<int:pk>/results.csv", views.export, name="export"),
    path("<int:pk>/edit/", views.edit, name="edit"),
    path("<int:pk>/act/", views.act, name="act"),
    path("<int:pk>/arms/", views.arm_form, name="new-arm"),
    path("<int:pk>/arms/<slug:name>/", views.arm_form, name="arm"),
]
