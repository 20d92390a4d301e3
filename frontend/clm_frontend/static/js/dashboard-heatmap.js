// Turns a Heatmap of clmsite/dashboard/panels.py into Plotly's traces and layout.

import { FORMATS, asText, colour, themedLayout, timeTicks } from "./plots.js";

// From fast to slow. Each keeps the theme's own text colour readable.
const SHADES = {
  light: ["#d5f2ea", "#a9dfd3", "#fbe9a7", "#f9b572", "#f07c75"],
  dark: ["#173a45", "#14605c", "#77691f", "#a5561c", "#b92c3c"],
};
const CELL = { width: 36, height: 38 };
const compact = new Intl.NumberFormat("en", { notation: "compact" });

export function heatmap(panel, _axis, words) {
  const cells = (value) => panel.rows.map((_, y) => panel.columns.map((_, x) => value(y, x)));
  const level = (ms) => Math.log10(Math.max(ms, 0.1));
  const levels = panel.p99_ms.flat().filter((ms) => ms !== null).map(level);
  // At least a factor of ten, so that an even map does not look alarming.
  const zmin = Math.min(...levels);
  const zmax = Math.max(...levels, zmin + 1);
  const ticks = timeTicks(10 ** zmin, 10 ** zmax);
  const shades = SHADES[document.documentElement.dataset.bsTheme];
  const filled = (y, x, thin) => panel.samples[y][x] > 0 && panel.thin[y][x] === thin;

  // No <b>: Plotly gives it a style attribute, which the Content-Security-Policy forbids.
  const label = (y, x) => {
    const time = FORMATS.ms(panel.p99_ms[y][x], 2).replace(" ", "");
    return `${time}<br>${compact.format(panel.samples[y][x])}${panel.thin[y][x] ? "*" : ""}`;
  };
  const tip = (y, x) =>
    [
      `${asText(panel.rows[y].label)}, ${panel.columns[x].label}`,
      `P99: ${FORMATS.ms(panel.p99_ms[y][x])}`,
      `${words.samples}: ${FORMATS.count(panel.samples[y][x])}`,
      ...(panel.thin[y][x] ? [words.thin] : []),
    ].join("<br>");
  const layer = (thin) => ({
    type: "heatmap",
    z: cells((y, x) => (filled(y, x, thin) ? level(panel.p99_ms[y][x]) : null)),
    text: cells((y, x) => (filled(y, x, thin) ? label(y, x) : "")),
    hovertext: cells((y, x) => (filled(y, x, thin) ? tip(y, x) : "")),
    texttemplate: "%{text}",
    textfont: { size: 10, color: colour("body-color", thin ? 0.75 : 1) },
    hoverinfo: "text",
    hoverongaps: false,
    xgap: 2,
    ygap: 2,
    zmin,
    zmax,
    colorscale: shades.map((shade, at) => [at / (shades.length - 1), thin ? `${shade}66` : shade]),
    showscale: !thin && panel.rows.length > 2,
    colorbar: { thickness: 8, outlinewidth: 0, xpad: 0, x: 1.01, tickvals: ticks.map(level), ticktext: ticks.map((tick) => FORMATS.ms(tick)) },
  });

  const axis = { showgrid: false, zeroline: false, fixedrange: true, ticks: "" };
  const short = (name) => asText(name.length > 16 ? `${name.slice(0, 15)}…` : name);
  const layout = {
    ...themedLayout(),
    height: panel.rows.length * CELL.height + 44,
    margin: { t: 4, r: 80, b: 40, l: 96, pad: 4, autoexpand: false },
    plot_bgcolor: colour("secondary", 0.04),
    xaxis: { ...axis, tickangle: 0, tickfont: { size: 11 }, tickvals: [...panel.columns.keys()], ticktext: panel.columns.map(heading) },
    yaxis: { ...axis, autorange: "reversed", tickvals: [...panel.rows.keys()], ticktext: panel.rows.map((row) => short(row.label)) },
  };
  const filtersAt = ({ x, y }) => ({ ...panel.rows[y].filters, ...panel.columns[x].filters });
  return { traces: [layer(true), layer(false)], layout, filtersAt, minWidth: 176 + Math.max(panel.columns.length, 6) * CELL.width };
}

// The date goes under the time, where it changes.
function heading({ label }, at, columns) {
  const [, date, time] = label.match(/^(\d\d-\d\d) (\S+)/) ?? [];
  if (!date) return label.length === 10 ? `${label.slice(5)}<br>${label.slice(0, 4)}` : label.replace(" ", "<br>");
  return columns[at - 1]?.label.startsWith(date) ? time : `${time}<br>${date}`;
}
