"use strict";
const byId = (id) => document.getElementById(id);
const cards = [...document.querySelectorAll(".photo")];
const classes = [...byId("classes").options].map((option) => option.value);
const dialog = document.querySelector("dialog");
const given = new Map(); // a card -> the person's label
let current = null;
let unsaved = false;

const labelOf = (card) => given.get(card) ?? card.dataset.label;
const suggestions = (card) => JSON.parse(card.dataset.suggested).map((n) => classes[n]);
const plainly = (name) => name.toLowerCase().replace(/[-_ ]+/g, " ");

function filter() {
  const [label, kind, words] = ["label", "kind", "search"].map((id) => byId(id).value);
  for (const card of cards) {
    card.hidden =
      (label !== "" && label !== card.dataset.label && label !== labelOf(card)) ||
      (kind !== "" && !card.matches(kind)) ||
      !card.querySelector("figcaption").title.toLowerCase().includes(words.toLowerCase());
  }
  for (const section of document.querySelectorAll("section")) {
    section.hidden = !section.querySelector(".photo:not([hidden])");
  }
  byId("overview").hidden = Boolean(label || kind || words);
  byId("shown").textContent = `${cards.filter((card) => !card.hidden).length} of ${cards.length} shown`;
}

function setLabel(card, label) {
  if (label) given.set(card, label);
  else given.delete(card);
  card.classList.toggle("labelled", given.has(card));
  card.querySelector(".given").textContent = label ? `Your label: ${label}` : "";
  byId("save").textContent = `Save ${given.size} label${given.size === 1 ? "" : "s"}`;
  byId("save").disabled = given.size === 0;
  unsaved = given.size > 0;
}

function enlarge(card) {
  current = card;
  byId("large").replaceChildren(card.querySelector(".frame").cloneNode(true));
  const whose = given.has(card) ? "you labelled it" : "classified as";
  byId("about").textContent = `${card.querySelector("figcaption").title}: ${whose} ${labelOf(card)}`;
  byId("suggestions").replaceChildren(
    ...suggestions(card).map((label, i) => {
      const button = document.createElement("button");
      button.textContent = `${i + 1}: ${label}`;
      button.onclick = () => choose(label);
      return button;
    }),
  );
  byId("typed").value = "";
  if (!dialog.open) dialog.showModal();
  dialog.focus();
}

function move(by) {
  const shown = cards.filter((card) => !card.hidden);
  const card = shown[shown.indexOf(current) + by] ?? current;
  if (dialog.open) enlarge(card);
  else card.focus();
}

function choose(label) {
  setLabel(current, label);
  move(label ? 1 : 0);
}

// As in predictions.csv, an apostrophe keeps a spreadsheet from running a cell as a formula.
const cell = (text) => `"${text.replace(/^(?= *[=+\-@\t\r\n])/, "'").replaceAll('"', '""')}"`;

byId("save").onclick = () => {
  const rows = [...given].map(([card, label]) => `${cell(card.dataset.path)},${cell(label)}\r\n`);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeffpath,label\r\n", ...rows], { type: "text/csv" }));
  link.download = "corrections.csv";
  link.click();
  unsaved = false;
};

dialog.querySelector("form").onsubmit = (event) => {
  event.preventDefault();
  const typed = byId("typed").value.trim().replace(/\s+/g, " ");
  if (!typed) return;
  const alike = typed.length > 1 && classes.find((name) => plainly(name) === plainly(typed));
  const label = alike || typed;
  if (!classes.includes(label)) {
    classes.push(label);
    byId("classes").append(new Option("", label));
  }
  choose(label);
};

document.onkeydown = (event) => {
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (!dialog.open && !(current = event.target.closest(".photo"))) return;
  const suggested = suggestions(current)[event.key - 1];
  if (suggested !== undefined) choose(suggested);
  else if (event.key === "ArrowRight") move(1);
  else if (event.key === "ArrowLeft") move(-1);
  else if (event.key === "Delete" || event.key === "Backspace") choose("");
  else if (event.key === "Enter" && !dialog.open) enlarge(current);
  else if (event.key === "/" && dialog.open) byId("typed").focus();
  else return;
  event.preventDefault();
};

for (const card of cards) card.onclick = () => enlarge(card);
for (const id of ["label", "kind", "search"]) byId(id).oninput = filter;
byId("undo").onclick = () => choose("");
byId("back").onclick = () => move(-1);
byId("on").onclick = () => move(1);
byId("close").onclick = () => dialog.close();
dialog.onclose = () => current?.focus();
byId("heat")?.addEventListener("input", () => document.body.classList.toggle("cool", !byId("heat").checked));
window.onbeforeunload = (event) => {
  if (unsaved) event.preventDefault();
};
filter();
