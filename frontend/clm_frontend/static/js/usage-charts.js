// Draws the daily rollups in #usage-days, in the colours of the current theme.

const days = JSON.parse(document.getElementById("usage-days").textContent);
const OUTCOMES = [
  ["hits", "Hits", "teal"],
  ["diverged", "Model diverged", "orange"],
  ["verifier_refused", "Verifier refused", "pink"],
  ["expired", "Entry expired", "purple"],
  ["load", "Cut by load", "gray-500"],
];

// Plotly cannot read var() or color-mix(), so a canvas turns each colour into plain numbers.
function colour(name) {
  const probe = document.body.appendChild(document.createElement("i"));
  probe.style.color = `var(--tblr-${name})`;
  const canvas = new OffscreenCanvas(1, 1).getContext("2d");
  canvas.fillStyle = getComputedStyle(probe).color;
  probe.remove();
  canvas.fillRect(0, 0, 1, 1);
  const [red, green, blue, alpha] = canvas.getImageData(0, 0, 1, 1).data;
  return `rgba(${red}, ${green}, ${blue}, ${alpha / 255})`;
}

function bars([column, name, shade]) {
  const marker = { color: colour(shade), line: { width: 0 } };
  return { type: "bar", name, marker, x: days.map((day) => day.day), y: days.map((day) => day[column]) };
}

function draw(id, series, showlegend) {
  const [line, traces] = [colour("border-color"), series.map(bars)];
  const highest = Math.max(...days.map((day) => series.reduce((sum, [column]) => sum + day[column], 0)));
  const layout = {
    showlegend,
    barmode: "stack",
    hovermode: "x unified",
    margin: { t: 12, r: 16, b: 32, l: 44 },
    paper_bgcolor: "rgba(0, 0, 0, 0)",
    plot_bgcolor: "rgba(0, 0, 0, 0)",
    font: { color: colour("secondary"), family: getComputedStyle(document.body).fontFamily, size: 12 },
    hoverlabel: { bgcolor: colour("bg-surface"), bordercolor: line, font: { color: colour("body-color") } },
    legend: { orientation: "h", traceorder: "normal", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { type: "date", tickformat: "%b %-d", fixedrange: true, showgrid: false },
    yaxis: { gridcolor: line, zerolinecolor: line, rangemode: "nonnegative", fixedrange: true, automargin: true, dtick: highest < 6 ? 1 : null },
  };
  Plotly.react(id, traces, layout, { displayModeBar: false, responsive: true });
}

function drawAll() {
  draw("saved-chart", [["passes_saved", "Passes saved", "blue"]], false);
  draw("outcome-chart", OUTCOMES.filter(([column]) => days.some((day) => day[column])), true);
}

drawAll();
new MutationObserver(drawAll).observe(document.documentElement, { attributeFilter: ["data-bs-theme"] });
