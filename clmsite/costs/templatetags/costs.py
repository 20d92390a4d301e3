from django import template

register = template.Library()


@register.filter
def money(amount: float) -> str:
    """Small amounts get more places, since a whole day's tokens may cost under a cent."""
    size = abs(amount)
    places = 2 if size >= 1 or size == 0 else 4 if size >= 0.001 else 6
    return f"{'−' if amount < 0 else ''}{size:,.{places}f}"
