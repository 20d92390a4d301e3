// The rows of variables. htmx refreshes the preview on each `input` event.

const form = document.getElementById("editor");
const blank = document.getElementById("blank-variable").content.firstElementChild;
let unsaved = "unsaved" in form.dataset;

function addVariable(name) {
  const row = document.getElementById("variables").appendChild(blank.cloneNode(true));
  const input = row.querySelector("input");
  input.value = name;
  if (!name) input.focus();
}

form.addEventListener("click", ({ target }) => {
  const button = target.closest("[data-declare], [data-remove-variable]");
  if (!button) return;
  if ("declare" in button.dataset) button.dataset.declare.split(" ").forEach(addVariable);
  else button.closest("tr").remove();
  if (button.closest("#preview")) button.disabled = true;
  form.dispatchEvent(new Event("input"));
});
form.addEventListener("input", () => (unsaved = true));
form.addEventListener("submit", () => (unsaved = false));
addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
