const form = document.getElementById("filter");
const sites = [...document.querySelectorAll("tbody")].map((body) => {
  const [row, more] = body.rows;
  row.addEventListener("click", () => {
    more.hidden = !more.hidden;
    row.querySelector("button").setAttribute("aria-expanded", !more.hidden);
  });
  return { body, text: `${row.textContent} ${body.dataset.operator}`.toLowerCase() };
});

function filter() {
  const words = form.elements.words.value.toLowerCase().split(/\s+/);
  const status = form.elements.status.value;
  let shown = 0;
  for (const { body, text } of sites) {
    body.hidden = !(words.every((word) => text.includes(word)) && (!status || body.dataset.status === status));
    shown += !body.hidden;
  }
  const isFiltering = Boolean(status || words.join(""));
  for (const group of document.querySelectorAll(".group")) {
    group.hidden = isFiltering && !group.querySelector("tbody:not([hidden])");
    if (isFiltering && group.id === "folded") group.open = true;
  }
  form.elements.shown.value = `${shown} of ${sites.length}`;
}

form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
filter();
document.querySelector('tbody[data-status="blocked"] .site')?.click();
