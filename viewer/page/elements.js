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
    "not answering", "stall", "warning",
  ],
  bad: ["gone", "refused", "failed", "killed", "missing", "disconnected", "fault", "cause", "error"],
};

// Returns the class that colours a state, or a kind of event.
function toneOf(word) {
  return Object.keys(WORDS_BY_TONE).find((tone) => WORDS_BY_TONE[tone].includes(word)) ?? "";
}

function formatNumber(value) {
  const digits = Math.abs(value) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 };
  return Number.isFinite(value) ? value.toLocaleString("en", digits) : "–";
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
