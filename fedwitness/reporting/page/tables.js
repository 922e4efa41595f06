// Text reaches the page only through append(), which never parses it.
const data = JSON.parse(document.getElementById("data").textContent);
const PAGE_ROWS = 25, DIGEST = 16;
const [BLOCK, TASK, ROUND, NODE, KIND, TX, DETAIL, SAMPLES, TRAIN, TEST, LOSS, MODEL] = Array(12).keys();
const FIELDS = new Map([["block", BLOCK], ["task", TASK], ["round", ROUND], ["node", NODE], ["kind", KIND]]);
const search = document.getElementById("search");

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
  if (FIELDS.has(key)) return (row) => String(row[FIELDS.get(key)]).toLowerCase() === value;
  const text = /^[0-9a-f]+(\.safetensors)?$/.test(word) ? word.slice(0, DIGEST) : word;
  return (row) => row.some((cell) => typeof cell === "string" && cell.toLowerCase().includes(text));
}

const showRecords = pagedTable("records", (row) => [
  ...[BLOCK, TASK, ROUND, NODE, KIND, SAMPLES].map((column) => row[column]),
  ...[TRAIN, TEST, LOSS].map((column) => row[column]?.toFixed(4)),
  ...[MODEL, TX, DETAIL].map((column) => row[column]),
]);

search.oninput = () => {
  const tests = search.value.toLowerCase().split(/\s+/).filter(Boolean).map(testFor);
  showRecords(data.records.filter((row) => tests.every((test) => test(row))));
};

function lookUp(query) {
  search.value = query;
  search.oninput();
  document.getElementById("ledger").scrollIntoView();
}

function linkToRecords(finding) {
  if ((finding.block ?? finding.round_id ?? finding.node_id) === null) return "";
  const link = element("a", "records");
  link.href = "#ledger";
  link.onclick = () => lookUp(`finding:${data.findings.indexOf(finding) + 1}`);
  return link;
}

const megabytes = (bytes) => (bytes / 1e6).toFixed(3);
const placeOf = (finding) => [finding.round_id, data.tasks.length > 1 && finding.task_id].filter(Boolean).join(" of ");
search.oninput();
pagedTable("findings", (f) => [f.kind, f.code, f.node_id, placeOf(f), f.message, linkToRecords(f)])(data.findings);
pagedTable("links", (l) => [l[0], l[1], megabytes(l[2]), l[3], megabytes(l[4]), l[5], l[6]])(data.links);
