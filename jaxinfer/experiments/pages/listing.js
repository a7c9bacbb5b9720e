// Shows the entries that listing.py stored in the page. Their text only ever becomes text nodes.
"use strict";

const PAGE_SIZE = 50;

const byId = (id) => document.getElementById(id);
const filterButtons = document.querySelectorAll("button[data-tag]");
const blocks = Array.from(document.querySelectorAll("script[data-size]"), (node) => ({
  node,
  // The empty tag stands for every entry.
  counts: { "": Number(node.dataset.size), ...JSON.parse(node.dataset.tags) },
  matches: { query: null, counts: null },
}));
let view = { tag: "", query: "", page: 0 };

async function unpack(block) {
  const binary = atob(block.node.textContent);
  const bytes = new Uint8Array(binary.length).map((_, at) => binary.charCodeAt(at));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const entries = await new Response(stream).json();
  return entries.map(([title, summary, tags, shown, folded]) => ({ title, summary, tags, shown, folded }));
}

function contains(entry, query) {
  const texts = [...entry.shown.flat(), ...entry.folded].map(([, text]) => text);
  return [entry.title, ...texts].some((text) => text.toLowerCase().includes(query));
}

// Returns how many of a block's entries match the query, for each tag.
async function countMatches(block, query) {
  if (!query) return block.counts;
  if (block.matches.query !== query) {
    const counts = {};
    for (const entry of await unpack(block)) {
      if (!contains(entry, query)) continue;
      for (const tag of ["", ...entry.tags]) counts[tag] = (counts[tag] ?? 0) + 1;
    }
    block.matches = { query, counts };
  }
  return block.matches.counts;
}

async function readPage({ tag, query, page }, countsByBlock) {
  const matches = (entry) => (!tag || entry.tags.includes(tag)) && (!query || contains(entry, query));
  const entries = [];
  let toSkip = page * PAGE_SIZE;
  for (const [number, block] of blocks.entries()) {
    const count = countsByBlock[number][tag] ?? 0;
    if (count > toSkip && entries.length < PAGE_SIZE) {
      const matching = (await unpack(block)).filter(matches);
      entries.push(...matching.slice(toSkip, toSkip + PAGE_SIZE - entries.length));
    }
    toSkip = Math.max(toSkip - count, 0);
  }
  return entries;
}

function element(name, className, ...children) {
  const node = document.createElement(name);
  node.className = className;
  node.append(...children);
  return node;
}

function drawShown([label, text]) {
  return element("div", "", element("p", "note", label), element("pre", "", text));
}

function drawFolded([label, text]) {
  const details = element("details", "", element("summary", "", label));
  // A prompt can have a million tokens, so it enters the page only when it is asked for.
  details.addEventListener("toggle", () => details.append(element("pre", "", text)), { once: true });
  return details;
}

function drawEntry(entry) {
  return element(
    "div",
    "sample",
    element("b", "", element("bdi", "", entry.title)),
    ` ${entry.summary} `,
    ...entry.tags.map((tag) => element("span", "tag", tag)),
    ...entry.shown.map((texts) => element("div", "texts", ...texts.map(drawShown))),
    ...entry.folded.map(drawFolded),
  );
}

function drawControls(total, numShown) {
  const format = (number) => number.toLocaleString("en-US");
  for (const button of filterButtons) {
    button.querySelector("span").textContent = format(total(button.dataset.tag));
    button.setAttribute("aria-pressed", button.dataset.tag === view.tag);
  }
  const start = view.page * PAGE_SIZE;
  const end = start + numShown;
  byId("page").value = view.page + 1;
  byId("previous").disabled = start === 0;
  byId("next").disabled = end === total(view.tag);
  byId("status").textContent = numShown
    ? `${format(start + 1)} to ${format(end)} of ${format(total(view.tag))}`
    : "None";
  byId("listing-controls").hidden = false;
}

// A search takes a while, so a call gives up as soon as a later one has changed the view.
async function show(changes) {
  const wanted = { ...view, page: 0, ...changes };
  view = wanted;
  byId("entries").setAttribute("aria-busy", true);
  if (wanted.query) byId("status").textContent = "Searching…";
  const countsByBlock = [];
  for (const block of blocks) {
    countsByBlock.push(await countMatches(block, wanted.query));
    if (view !== wanted) return;
  }
  const total = (tag) => countsByBlock.reduce((sum, counts) => sum + (counts[tag] ?? 0), 0);
  const lastPage = Math.ceil(total(wanted.tag) / PAGE_SIZE) - 1;
  wanted.page = Math.max(Math.min(wanted.page, lastPage), 0);
  const entries = await readPage(wanted, countsByBlock);
  if (view !== wanted) return;
  byId("entries").replaceChildren(...entries.map(drawEntry));
  drawControls(total, entries.length);
  byId("entries").setAttribute("aria-busy", false);
}

for (const button of filterButtons) button.onclick = () => show({ tag: button.dataset.tag });
byId("search").oninput = (event) => show({ query: event.target.value.toLowerCase() });
byId("previous").onclick = () => show({ page: view.page - 1 });
byId("next").onclick = () => show({ page: view.page + 1 });
byId("page").onchange = (event) => show({ page: Math.floor(Number(event.target.value)) - 1 });
show({});
