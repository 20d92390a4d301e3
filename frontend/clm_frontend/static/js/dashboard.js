// Draws the panels in #live, again after each refresh, and keeps the viewer's choices in the URL.

import { chart } from "./dashboard-chart.js";
import { heatmap } from "./dashboard-heatmap.js";
import { CONFIG, onThemeChange } from "./plots.js";

const KINDS = { chart, heatmap };
const choices = document.getElementById("choices");

function open(address, changes) {
  const url = new URL(address, location.href);
  for (const [name, value] of Object.entries(changes)) {
    if (value) url.searchParams.set(name, value);
    else url.searchParams.delete(name);
  }
  location.assign(url);
}

function zoom({ range }, { spans }) {
  const [first, last] = range.x.map((x) => spans[Math.min(Math.max(Math.round(x), 0), spans.length - 1)]);
  open(location.href, { range: "", after: first.after, before: last.before });
}

async function draw(frame, words) {
  const [panel, axis, plot] = [JSON.parse(frame.dataset.panel), JSON.parse(words.axis), frame.firstElementChild];
  const { traces, layout, filtersAt, minWidth = 0 } = KINDS[frame.dataset.kind](panel, axis, words);
  plot.style.minWidth = `${minWidth}px`;
  plot.style.height = layout.height ? `${layout.height}px` : "";
  plot.classList.toggle("linked", Boolean(panel.link));
  await Plotly.react(plot, traces, { ...layout, height: undefined }, CONFIG);
  if (layout.height) Plotly.Plots.resize(plot);
  for (const event of ["plotly_click", "plotly_selected"]) plot.removeAllListeners(event);
  if (panel.link) plot.on("plotly_click", ({ points }) => open(panel.link, { range: "", ...filtersAt(points[0]) }));
  plot.on("plotly_selected", (selection) => selection?.range && zoom(selection, axis));
}

function drawAll() {
  const live = document.getElementById("live");
  for (const frame of document.querySelectorAll("[data-panel]")) draw(frame, live.dataset);
}

function showCustomTimes() {
  for (const field of choices.querySelectorAll("[data-custom]")) field.hidden = Boolean(choices.range.value);
}

// The inputs hold the browser's clock time. The URL holds UTC, so that it means the same to everyone.
for (const input of choices.querySelectorAll("[data-moment]:not([data-moment=''])")) {
  const moment = new Date(input.dataset.moment);
  input.value = new Date(moment - moment.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}

choices.addEventListener("submit", (event) => {
  event.preventDefault();
  const chosen = Object.fromEntries(new FormData(choices));
  for (const name of ["after", "before"]) {
    chosen[name] = !chosen.range && chosen[name] && new Date(chosen[name]).toISOString().replace(".000", "");
  }
  open(location.pathname, chosen);
});

choices.addEventListener("input", ({ target }) => {
  showCustomTimes();
  if (target.matches("select") && (target.name !== "range" || target.value)) choices.requestSubmit();
  else choices.querySelector(".apply").hidden = false;
});

// Back returns to a page whose form still holds the choice that led away from it.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

drawAll();
onThemeChange(drawAll);
document.addEventListener("htmx:afterSettle", drawAll);

// The first page of a visit may have been made before console.js told the server the zone.
addEventListener("load", () => {
  const live = document.getElementById("live");
  const elsewhere = live && live.dataset.zone !== Intl.DateTimeFormat().resolvedOptions().timeZone;
  if (elsewhere && !choices.zone) htmx.trigger(live, "refresh");
});
