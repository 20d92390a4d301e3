from django.urls import path

from clmsite.erasure import views

app_name = "erasures"
urlpatterns = [path("", views.erasure_list, name="list")]
