from django import template

from clmsite.alerts import kinds

register = template.Library()
register.filter("summary", kinds.summary)
