"use strict";

// What the page's other scripts share. Strings from a server or a run are set only as text, never
// as HTML.

const $ = (id) => document.getElementById(id);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const headlineOf = (text) => text.split("\n", 1)[0];
const WORDS_BY_TONE = {
  good: ["running", "serving", "collecting", "learning", "done", "recovery"],
  wait: [
    "connecting", "starting", "leaving", "private", "stopped", "busy", "recovering", "stalled", "silent",
    "not answering", "no episodes", "many faults", "stall", "warning",
  ],
  bad: ["gone", "refused", "failed", "killed", "missing", "disconnected", "fault", "cause", "error"],
};

// Returns the class that colours a state, or a kind of event.
function toneOf(word) {
  return Object.keys(WORDS_BY_TONE).find((tone) => WORDS_BY_TONE[tone].includes(word)) ?? "";
}

function formatNumber(value) {
  if (!Number.isFinite(value)) return "–";
  const size = Math.abs(value);
  const notation = size >= 1e12 || (size > 0 && size < 1e-6) ? "scientific" : "standard";
  const isWhole = size >= 1000 && notation === "standard";
  return value.toLocaleString("en", isWhole ? { maximumFractionDigits: 0 } : { notation, maximumSignificantDigits: 4 });
}

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function pill(status) {
  return element("span", `pill ${toneOf(status)}`, status);
}

// Leaves the same text alone, so that the reader can select it.
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
