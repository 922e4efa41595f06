// Text reaches the page only through append(), which never parses it.
const data = JSON.parse(document.getElementById("data").textContent);
const PAGE_ROWS = 25, SHOWN_DIGITS = 16, DIGEST_BYTES = 32;
const [BLOCK, TASK, ROUND, NODE, KIND, DETAIL, SAMPLES, TRAIN, TEST, LOSS, TX, MODEL] = Array(12).keys();
const FIELDS = new Map([["block", BLOCK], ["task", TASK], ["round", ROUND], ["node", NODE], ["kind", KIND]]);
const search = document.getElementById("search"), phases = document.getElementById("phases");
const GROUP = /^group-(\d+), step/;

// Gives each record its transaction id in hex, and each model its digest.
function unpackDigests() {
  const bytes = atob(data.digests), digits = new Uint8Array(2 * bytes.length);
  const alphabet = new TextEncoder().encode("0123456789abcdef");
  for (let n = 0; n < bytes.length; n++) {
    digits[2 * n] = alphabet[bytes.charCodeAt(n) >> 4];
    digits[2 * n + 1] = alphabet[bytes.charCodeAt(n) & 15];
  }
  const hex = new TextDecoder().decode(digits);
  let end = 0;
  for (const row of data.records) {
    for (const column of row.length > LOSS ? [TX, MODEL] : [TX]) row[column] = hex.slice(end, (end += 2 * DIGEST_BYTES));
  }
}

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// Gives the function that shows a list of rows. Only one page of them is ever in the document.
function pagedTable(id, cellsOf) {
  const body = document.querySelector(`#${id} tbody`);
  const [previous, next, status] = document.getElementById(`${id}-pager`).children;
  return function show(rows, first = 0) {
    const shown = rows.slice(first, first + PAGE_ROWS), count = (number) => number.toLocaleString("en");
    body.replaceChildren(...shown.map((row) => element("tr", ...cellsOf(row).map((cell) => element("td", cell ?? "")))));
    status.textContent = rows.length ? `${count(first + 1)} to ${count(first + shown.length)} of ${count(rows.length)}` : "None.";
    previous.hidden = next.hidden = rows.length <= PAGE_ROWS;
    previous.disabled = first === 0;
    next.disabled = first + PAGE_ROWS >= rows.length;
    previous.onclick = () => show(rows, first - PAGE_ROWS);
    next.onclick = () => show(rows, first + PAGE_ROWS);
  };
}

// Its own block, and the records of its round that bear on it: all of them, unless it is about one client.
function behind(finding) {
  if (!finding) return () => false;
  const isAboutClient = finding.node_id !== null && finding.node_id !== data.server;
  return (row) =>
    row[BLOCK] === finding.block ||
    (row[TASK] === finding.task_id &&
      (finding.round_id === null ? row[NODE] === finding.node_id : row[ROUND] === finding.round_id) &&
      (!isAboutClient || row[NODE] === finding.node_id));
}

function testFor(word) {
  const [, key, value] = word.match(/^(\w+):(.+)$/) ?? [];
  if (key === "finding") return behind(data.findings[value - 1]);
  if (key === "group") return (row) => row[DETAIL].match(GROUP)?.[1] === value.replace(/^group-/, "");
  if (FIELDS.has(key)) return (row) => String(row[FIELDS.get(key)]).toLowerCase() === value;
  const digest = word.replace(/^([0-9a-f]{64})\.safetensors$/, "$1");
  return (row) =>
    row[TX].startsWith(digest) ||
    row[MODEL]?.startsWith(digest) ||
    [TASK, NODE, KIND, DETAIL].some((column) => row[column].toLowerCase().includes(word));
}

const figure = (value) => (value && Math.abs(value) < 1e-3 ? value.toExponential(3) : value?.toFixed(4));

const showRecords = pagedTable("records", (row) => [
  ...[BLOCK, TASK, ROUND, NODE, KIND, SAMPLES].map((column) => row[column]),
  ...[TRAIN, TEST, LOSS].map((column) => figure(row[column])),
  ...[MODEL, TX].map((column) => row[column]?.slice(0, SHOWN_DIGITS)),
  row[DETAIL],
]);

search.oninput = () => {
  const tests = search.value.toLowerCase().split(/\s+/).filter(Boolean).map(testFor);
  if (phases && !phases.checked && !tests.length) tests.push((row) => row[KIND] !== "key" && !GROUP.test(row[DETAIL]));
  showRecords(data.records.filter((row) => tests.every((test) => test(row))));
};

function lookUp(query) {
  search.value = query;
  search.oninput();
  document.getElementById("ledger").scrollIntoView();
}

function linkTo(query) {
  const link = element("a", "records");
  link.href = "#ledger";
  link.onclick = () => lookUp(query);
  return link;
}

function linkToRecords(finding) {
  if ((finding.block ?? finding.round_id ?? finding.node_id) === null) return "";
  return linkTo(`finding:${data.findings.indexOf(finding) + 1}`);
}

const megabytes = (bytes) => (bytes / 1e6).toFixed(3);
const placeOf = (finding) => [finding.round_id, data.tasks.length > 1 && finding.task_id].filter(Boolean).join(" of ");
unpackDigests();
search.oninput();
pagedTable("findings", (f) => [f.kind, f.code, f.node_id, placeOf(f), f.message, linkToRecords(f)])(data.findings);
if (phases) {
  phases.onchange = search.oninput;
  pagedTable("sums", (sum) => [...sum, linkTo(`round:${sum[0]} group:${sum[1]}`)])(data.sums);
}
pagedTable("links", (l) => [l[0], l[1], megabytes(l[2]), l[3], megabytes(l[4]), l[5], l[6]])(data.links);
