from django.urls import path

from clmsite.misses import views

app_name = "misses"
urlpatterns = [path("", views.causes, name="causes")]
