"""Hit rate against capacity, as one HTML file that needs no network."""

from collections.abc import Sequence
from html import escape

from plotly.graph_objects import Figure

from clm_engine.trace.replay import Point

_LINES = [
    ("optimal_hit_rate", "Optimum (knows the future)", {"color": "#2fb344", "dash": "dot"}),
    ("hit_rate", "CLM", {"color": "#066fd1", "width": 3}),
    ("lru_hit_rate", "LRU", {"color": "#f76707", "dash": "dash"}),
]


def chart_html(name: str, points: Sequence[Point], ceiling: float) -> str:
    blocks = [point.blocks for point in points]
    figure = Figure(layout={"template": "plotly_white", "hovermode": "x unified"})
    for field, label, line in _LINES:
        rates = [getattr(point, field) for point in points]
        figure.add_scatter(x=blocks, y=rates, name=label, line=line, mode="lines+markers")
    figure.add_hline(
        ceiling,
        line={"color": "gray", "width": 1},
        annotation_text=f"With no limit: {ceiling:.1%}",
        annotation_position="top left",
    )
    figure.update_layout(title=f"Hit rate against capacity: {escape(name, quote=False)}")
    figure.update_xaxes(title="Capacity, blocks", type="log", tickvals=blocks, tickformat=",d")
    figure.update_yaxes(
        title="Blocks that hit", tickformat=".0%", hoverformat=".1%", rangemode="tozero"
    )
    html: str = figure.to_html(include_plotlyjs=True, config={"displaylogo": False})
    return html
