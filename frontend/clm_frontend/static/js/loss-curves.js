// Draws the loss curves in #curves, in the colours of the current theme.

import { CONFIG, colour, onThemeChange, themedLayout } from "./plots.js";

const charts = JSON.parse(document.getElementById("curves").textContent);
const SHADES = ["blue", "orange", "teal"];

function draw({ axis, lines }, index) {
  const traces = lines.map(([name, y], at) => ({ name, y, x0: 1, mode: "lines", line: { color: colour(SHADES[at]) } }));
  const grid = { gridcolor: colour("border-color"), zerolinecolor: colour("border-color"), fixedrange: true, automargin: true };
  const layout = {
    ...themedLayout(),
    height: 300,
    hovermode: "x unified",
    margin: { t: 12, r: 16, b: 40, l: 44 },
    xaxis: { ...grid, title: { text: axis }, showgrid: false },
    yaxis: { ...grid, rangemode: "tozero", hoverformat: ".3f" },
  };
  Plotly.react(`curves-${index}`, traces, layout, CONFIG);
}

charts.forEach(draw);
onThemeChange(() => charts.forEach(draw));
