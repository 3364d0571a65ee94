// Zoom and search for the flame graph. Names are only ever set as text.
"use strict";
const MARGIN = 10;
const SPAN = document.documentElement.viewBox.baseVal.width - 2 * MARGIN;
const LETTER_WIDTH = 7.25;
const ROUNDING = 1e-6;

const frames = Array.from(document.querySelectorAll(".frame"), (group) => ({
  group,
  name: group.dataset.name,
  start: Number(group.dataset.start),
  share: Number(group.dataset.share),
  depth: Number(group.dataset.depth),
}));

function contains(outer, inner) {
  return outer.depth <= inner.depth
    && outer.start <= inner.start + ROUNDING
    && inner.start + inner.share <= outer.start + outer.share + ROUNDING;
}

function place(frame, start, share) {
  const x = MARGIN + start * SPAN;
  const letters = Math.floor((share * SPAN - 6) / LETTER_WIDTH);
  const box = frame.group.querySelector("rect");
  const label = frame.group.querySelector("text");
  box.setAttribute("x", x);
  box.setAttribute("width", share * SPAN);
  label.setAttribute("x", x + 3);
  if (letters < 3) label.textContent = "";
  else if (frame.name.length <= letters) label.textContent = frame.name;
  else label.textContent = frame.name.slice(0, letters - 1) + "+";
}

function zoom(target) {
  for (const frame of frames) {
    const isInside = contains(target, frame);
    const isAbove = !isInside && contains(frame, target);
    frame.group.style.display = isInside || isAbove ? "" : "none";
    frame.group.classList.toggle("above", isAbove);
    if (isAbove) place(frame, 0, 1);
    if (isInside) place(frame, (frame.start - target.start) / target.share, frame.share / target.share);
  }
}

function search(words) {
  const wanted = words.toLowerCase();
  const found = [];
  for (const frame of frames) {
    const isFound = wanted !== "" && frame.name.toLowerCase().includes(wanted);
    frame.group.classList.toggle("found", isFound);
    // A parent comes before its children, and what is found inside it is counted once.
    if (isFound && !found.some((outer) => contains(outer, frame))) found.push(frame);
  }
  const share = found.reduce((sum, frame) => sum + frame.share, 0);
  document.getElementById("found").textContent = wanted && `${words}: ${(100 * share).toFixed(1)}%`;
}

function askForSearch() {
  search(prompt("Find frames that contain") || "");
}

for (const frame of frames) {
  frame.group.addEventListener("click", () => zoom(frame));
  frame.group.addEventListener("mouseover", () => {
    document.getElementById("details").textContent = frame.group.querySelector("title").textContent;
  });
}
document.getElementById("search").addEventListener("click", askForSearch);
document.addEventListener("keydown", (event) => {
  if (event.key === "/") {
    event.preventDefault();
    askForSearch();
  } else if (event.key === "Escape" && frames.length > 0) {
    zoom(frames[0]);
    search("");
  }
});
