"use strict";

const kernels = [...document.querySelectorAll("article")];
const picker = document.querySelector("select");
const shown = () => kernels[picker.selectedIndex];
// For each pane, which of its marked stretches is in view.
const places = new Map();

function reveal(pane, place, scroll = true) {
  const marked = pane.querySelectorAll(".chosen");
  const button = pane.querySelector("button");
  const code = pane.querySelector(".code");
  places.set(pane, place % (marked.length || 1));
  button.hidden = pane.dataset.stage === "python" || !shown().querySelector(".chosen");
  button.disabled = marked.length < 2;
  button.textContent = marked.length ? `${places.get(pane) + 1} of ${marked.length} ↓` : "none";
  if (scroll && marked.length) code.scrollTop = marked[places.get(pane)].offsetTop - code.clientHeight / 3;
}

function choose(block, wasClicked) {
  for (const old of shown().querySelectorAll(".chosen")) old.classList.remove("chosen");
  for (const same of shown().querySelectorAll(`[data-line="${block.dataset.line}"]`)) same.classList.add("chosen");
  for (const pane of shown().querySelectorAll("section")) {
    const own = [...pane.querySelectorAll(".chosen")].indexOf(block);
    reveal(pane, Math.max(own, 0), own < 0 || !wasClicked);
  }
}

function arrange() {
  for (const kernel of kernels) kernel.hidden = kernel !== shown();
  for (const box of document.querySelectorAll("nav input")) {
    const pane = shown().querySelector(`[data-stage="${box.value}"]`);
    const appears = pane.hidden && box.checked;
    pane.hidden = !box.checked;
    if (appears) reveal(pane, 0);
  }
}

document.addEventListener("change", arrange);

document.addEventListener("click", ({ target }) => {
  const block = target.closest("[data-line]");
  const pane = target.closest("section");
  if (block) choose(block, true);
  else if (target.matches("h2 button")) reveal(pane, places.get(pane) + 1);
});

document.addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step || event.target === picker) return;
  event.preventDefault();
  const lines = [...shown().querySelectorAll('[data-stage="python"] [data-line]')];
  const next = lines[lines.findIndex((line) => line.classList.contains("chosen")) + step];
  if (next) choose(next, false);
});

arrange();
for (const first of shown().querySelectorAll('[data-stage="python"] .code')) {
  first.scrollTop = (first.querySelector("[data-line]")?.offsetTop ?? 0) - 60;
}
