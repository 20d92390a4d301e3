// Asks before a change that erases stored message text.

const form = document.getElementById("tenant-form");
const stored = document.getElementById("stored").dataset;

form.addEventListener("submit", (event) => {
  if (stored.storeText !== "yes") return;
  const days = Number(form.elements.retention_days.value);
  let erased = "";
  if (!form.elements.store_text.checked) erased = "all stored text and named contexts";
  else if (days < Number(stored.retentionDays)) erased = `text older than ${days} days`;
  if (erased && !confirm(`This erases ${erased} of this tenant for good. Go on?`)) {
    event.preventDefault();
  }
});
