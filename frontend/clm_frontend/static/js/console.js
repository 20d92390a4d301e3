// Behaviour that any page can ask for with a data- attribute.

const localTime = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

function showLocalTimes() {
  for (const time of document.querySelectorAll("time[datetime]")) {
    time.textContent = localTime.format(new Date(time.dateTime));
  }
}

function toggleTheme() {
  const root = document.documentElement.dataset;
  root.bsTheme = root.bsTheme === "dark" ? "light" : "dark";
  localStorage.setItem("clm-theme", root.bsTheme);
}

async function copy(button) {
  const source = document.getElementById(button.dataset.copy);
  try {
    await navigator.clipboard.writeText(source.textContent.trim());
    button.textContent = "Copied";
  } catch {
    // Browsers offer the clipboard only on HTTPS and localhost.
    getSelection().selectAllChildren(source);
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

function showProblem(text) {
  const banner = document.getElementById("connection-problem");
  banner.textContent = text;
  banner.hidden = !text;
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("[data-theme-toggle]")) toggleTheme();
  const button = target.closest("[data-copy]");
  if (button) copy(button);
});

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

// A refresh would take away the focus or selection, and nobody sees a hidden tab.
document.addEventListener("htmx:beforeRequest", (event) => {
  const area = event.target;
  if (!area.matches("[data-polls]")) return;
  const selection = getSelection();
  const selecting = !selection.isCollapsed && area.contains(selection.anchorNode);
  if (document.hidden || selecting || area.querySelector(":focus-visible")) event.preventDefault();
});
document.addEventListener("htmx:afterSwap", () => {
  showProblem("");
  showLocalTimes();
});
document.addEventListener("htmx:sendError", () =>
  showProblem("The server cannot be reached. What you see may be out of date."),
);
document.addEventListener("htmx:responseError", ({ detail }) =>
  showProblem(`The server answered with error ${detail.xhr.status}. Reload the page to try again.`),
);

// Reloading a new key or password must not post its form again.
const shownOnce = document.querySelector("[data-shown-once]");
if (shownOnce) history.replaceState(null, "", shownOnce.dataset.shownOnce);

showLocalTimes();
