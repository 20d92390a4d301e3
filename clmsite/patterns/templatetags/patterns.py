import re
from functools import cache
from pathlib import Path

from django import template
from django.contrib.staticfiles import finders
from django.templatetags.static import static
from django.utils.html import conditional_escape, format_html, format_html_join
from django.utils.safestring import mark_safe

from clm_engine.suffix.template import parse

register = template.Library()

_PLOTLY = "vendor/plotly/plotly.min.js"


@register.filter
def wording(text: str) -> str:
    """A pattern's text as a reply has it, with its slots set apart."""
    phrase = parse(text)
    pairs = zip(phrase.literals, phrase.placeholders, strict=False)
    start = format_html_join("", '{}<var class="slot">{}</var>', pairs)
    return mark_safe(start + conditional_escape(phrase.literals[-1]))


@register.simple_tag
def plotly() -> str:
    """Loads Plotly without the <style> elements that the Content-Security-Policy forbids.

    Plotly makes each one only if its id is free. Its own rules go into the sheet of that id,
    through the CSSOM. The other is for maps, which the console does not draw.
    """
    return format_html(
        '<link id="plotly.js-style-global" rel="stylesheet" href="{}">{}'
        '<script defer src="{}"></script>',
        static("css/charts.css"),
        format_html_join("", '<template id="{}"></template>', _bundled_style_ids()),
        static(_PLOTLY),
    )


@cache
def _bundled_style_ids() -> list[tuple[str]]:
    script = Path(str(finders.find(_PLOTLY))).read_bytes()
    found = re.findall(rb'createElement\("style"\);\w+\.id="(\w+)"', script)
    return [(style_id.decode(),) for style_id in found]
