from django.urls import path

from clmsite.costs import views

app_name = "costs"
urlpatterns = [
    path("", views.spend, name="spend"),
    path("prices/", views.prices, name="prices"),
]
