// Turns a Chart of clmsite/dashboard/panels.py into Plotly's traces and layout.

import { FORMATS, asText, colour, themedLayout, timeTicks } from "./plots.js";

const AXES = {
  count: { tickformat: "~s", rangemode: "tozero" },
  share: { tickformat: ".0%", range: [0, 1.04], dtick: 0.25 },
  ratio: { tickformat: ".2f", ticksuffix: "×" },
  bytes: { tickformat: "~s", ticksuffix: "B", rangemode: "tozero" },
  money: { tickformat: ",.3~r", rangemode: "tozero" },
};

function look({ style, values, colour: name }) {
  const line = { color: colour(name), width: 2 };
  // A value between two gaps has no line to show it.
  const size = values.map((_, at) => ((values[at - 1] ?? values[at + 1] ?? null) === null ? 6 : 0));
  const marker = { color: line.color, size, opacity: 1, line: { width: 0 } };
  const unseen = { mode: "lines", line: { width: 0 }, hoverinfo: "skip", hovertemplate: "" };
  switch (style) {
    case "bar":
      return { type: "bar", marker: { color: line.color, line: { width: 0 } } };
    case "level":
      return { type: "bar", marker: { color: colour(name, 0.75), line: { width: 0 } } };
    case "guide":
      return { mode: "lines", line: { ...line, width: 1, dash: "dash" } };
    case "band-low":
      return { ...unseen, showlegend: false };
    case "band-high":
      return { ...unseen, fill: "tonexty", fillcolor: colour(name, 0.12) };
    default:
      return { mode: "lines+markers", line, marker };
  }
}

function valueAxis({ unit, lines, log_range: [least, most] }) {
  if (unit === "ms") {
    const tickvals = timeTicks(least / 1.6, most * 1.6);
    const range = [least / 1.6, most * 1.6].map(Math.log10);
    return { type: "log", range, tickvals, ticktext: tickvals.map((tick) => FORMATS.ms(tick)) };
  }
  const values = lines.flatMap((line) => line.values).filter((value) => value !== null);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  if (unit === "count" && high < 4) return { ...AXES.count, dtick: 1 };
  if (unit === "ratio") return { ...AXES.ratio, range: [low * 0.96, high * 1.04] };
  return AXES[unit];
}

export function chart(panel, axis) {
  const overTime = !panel.categories.length;
  const x = overTime ? axis.labels : panel.categories.map((name) => name.replaceAll(" ", "<br>"));
  const shown = panel.lines.filter((line) =>
    line.values.some((value) => (line.style === "bar" && overTime ? value : value !== null)),
  );
  const traces = shown.map((line) => ({
    name: asText(line.label),
    x,
    y: line.values,
    text: line.values.map((value) => (value === null ? "" : FORMATS[panel.unit](value))),
    textposition: overTime ? "none" : "outside",
    cliponaxis: overTime,
    hovertemplate: "%{text}",
    ...look(line),
  }));
  const grid = colour("border-color");
  const layout = {
    ...themedLayout(),
    showlegend: panel.lines.length > 1,
    barmode: overTime ? "relative" : "group",
    bargap: overTime ? (shown[0].style === "level" ? 0 : 0.15) : 0.35,
    hovermode: "x unified",
    dragmode: overTime ? "select" : false,
    selectdirection: "h",
    margin: { t: 8, r: 16, b: 28, l: 44 },
    uirevision: panel.key, // A refresh keeps the lines that the viewer has hidden.
    xaxis: { type: "category", range: [-0.5, x.length - 0.5], showgrid: false, automargin: true, fixedrange: !overTime },
    yaxis: { gridcolor: grid, zerolinecolor: grid, automargin: true, ...valueAxis(panel) },
  };
  if (overTime) {
    const ticks = axis.ticks.filter((_, at) => panel.width > 4 && innerWidth > 600 || at % 2 === 0);
    const spike = { spikecolor: colour("secondary", 0.4), spikethickness: -2, spikedash: "solid" };
    Object.assign(layout.xaxis, { tickvals: ticks.map((at) => x[at]), tickangle: 0, ...spike });
  } else {
    layout.xaxis.tickangle = 0;
    layout.xaxis.tickfont = { size: 10 };
    layout.yaxis.range = [0, 1.15];
  }
  return { traces, layout, filtersAt: overTime && ((point) => axis.spans[x.indexOf(point.x)]) };
}
