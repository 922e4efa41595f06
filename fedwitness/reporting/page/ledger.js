// The tables: the ledger's records, the secure sums and the traffic. Only one page of rows is ever in the document.
const PAGE_ROWS = 25, SHOWN_DIGITS = 12;

// Gives the rows of the page that the address names, and the links to the other pages.
function paged(rows, given) {
  const last = Math.max(1, Math.ceil(rows.length / PAGE_ROWS)), page = Math.min(last, Math.max(1, parseInt(given.page) || 1));
  const first = (page - 1) * PAGE_ROWS, shown = rows.slice(first, first + PAGE_ROWS);
  const to = (label, other) => link(address(route.view, { ...given, page: other > 1 ? other : null }), label, { class: "chip", "data-key": label, "aria-disabled": other === page && "true" });
  const turns = last > 1 && [to("First", 1), to("Previous", Math.max(1, page - 1)), to("Next", Math.min(last, page + 1)), to("Last", last)];
  const status = rows.length ? `${number(first + 1)} to ${number(first + shown.length)} of ${number(rows.length)}` : "None.";
  return [shown, element("p.pager.row", turns, element("span", status))];
}

// On a phone, each row becomes a card whose cells are labelled by `data-label`.
function table(id, columns, rows) {
  const cells = (row) => row.cells.map((cell, n) => element("td", { "data-label": columns[n] }, cell));
  return rows.length > 0 && element("table.cards", { id },
    element("thead", element("tr", columns.map((column) => element("th", column)))),
    element("tbody", rows.map((row) => element(row.isShaded ? "tr.shaded" : "tr", { "data-key": row.key }, cells(row)))));
}

// Says whether a client's offer was used, as [short, long], or nothing for any other record.
function useOf(record) {
  const round = ["local", "key", "masked"].includes(record.kind) && roundOf(record), outcome = round && outcomeOf(round, record.node);
  if (!outcome) return undefined;
  if (!round.closing) return ["not yet", "Not yet used: the round is still open."];
  if (outcome.state !== "included") return ["not used", `Not used. ${outcome.words}`];
  if (record.kind === "masked") return undefined; // Only the last attempt's is in the sum.
  return ["used", `Used: by the server's record, it went into the global model that closed round ${round.number}.`];
}

// A repair shares rounds with its parent, and may close one differently. The chosen task's account comes first.
function roundOf({ task, round }) {
  const chosen = item("round", chosenTask(), round);
  return chosen?.task === task ? chosen : item("round", task, round);
}

async function recordTable(id, places, given, isShaded = () => false) {
  const [shown, pager] = paged(places, given), hasTasks = item("tasks").length > 1;
  const rows = (await Promise.all(shown.map(recordAt))).map((record) => {
    const [use, why] = useOf(record) ?? [], digest = record.fields?.sha256;
    const cells = [
      link(record.href, record.title, { class: "opens" }),
      record.node,
      record.kind === "global" ? roundInWords(record.kind, record.round).replace("round ", "") : record.round,
      record.block,
      [use && element(`span.tag.${use.replace(" ", "-")}`, { title: why }, use), use && " ", record.summary],
      digest && element("code", `${digest.slice(0, SHOWN_DIGITS)}…`),
    ];
    return { key: record.place, isShaded: isShaded(record.place), cells: hasTasks ? [...cells, record.task] : cells };
  });
  return [table(id, ["record", "signed by", "round", "block", "what it says", "digest", ...(hasTasks ? ["task"] : [])], rows), pager];
}

// What the page knows beside the records, if a search names a round or a node.
function answerTo({ node, round, block, task: named }) {
  const task = item("tasks").includes(named[0]) ? named[0] : chosenTask();
  const isIn = (ranges, value) => !ranges.length || ranges.some(([first, last]) => value !== null && first <= value && value <= last);
  const matches = (f) => f.kind !== "note" && (!node.length || node.includes(f.node_id)) && isIn(round, f.round_id) && isIn(block, f.block) &&
    (!named.length || named.includes(f.task_id));
  const one = round.length === 1 && round[0][0] === round[0][1] && item("round", task, round[0][0]);
  const known = node.filter((name) => gridNodes(task).includes(name));
  return [
    one && known.map((name) => element("p.answer", element("b", `${name}, round ${one.number}: `), wordsFor(task, one, name), " ",
      link(address("clients", { node: name, round: one.number, ...(task !== chosenTask() && { task }) }), "Show in the grid"))),
    node.length + round.length + block.length > 0 && someFindings(allFindings().filter(matches), "short"),
  ];
}

async function ledgerView(given) {
  const terms = readSearch(given.q ?? ""), meaning = describeSearch(terms), isSecure = item("tasks").some((task) => item("task", task).isSecure);
  const places = await placesFound(terms, Boolean(meaning || given.phases));
  const isCut = !isLive && item("chunks") > 0 && !byId(`chunk-${item("chunks") - 1}`);
  return [
    element("h2", "Ledger"),
    element("p.hint", { id: "meaning", role: "status" }, meaning ? `${counted(places.length, "record")} ${meaning}.` : "Every signed record, oldest first. Open one to see all its fields."),
    isCut && element("p.warning", "This ledger is too large for one file, so its later records have no fields here, and no word finds them. fedwitness explore shows them all."),
    isSecure && !meaning && element("p", { "data-key": "phases" }, link(address("ledger", { phases: given.phases ? null : 1 }), `${given.phases ? "Hide" : "Show"} the keys and phases of secure aggregation`, { id: "phases" })),
    element("div", answerTo(terms)),
    await recordTable("records", places, given),
  ];
}

function showSums(given) {
  const task = chosenTask(), sums = range(item("task", task)?.rounds, (n) => item("round", task, n + 1).sums).flat(), [shown, pager] = paged(sums, given);
  const rows = shown.map((sum) => ({ key: sum.slice(0, 2).join(), cells: [...sum, link(addressOfRound(item("round", task, sum[0]), sum[1]), "records")] }));
  patch(byId("sums"), table("sum-rows", ["round", "group", "offered", "summed", "attempts", "phases", "outcome", ""], rows), pager);
}

function showTraffic(given) {
  const [shown, pager] = paged(item("links", chosenTask()) ?? [], given), megabytes = (bytes) => (bytes / 1e6).toFixed(3);
  const rows = shown.map((counts) => ({ key: counts[0], cells: counts.map((count, n) => (n === 2 || n === 4 ? megabytes(count) : count)) }));
  patch(byId("links"), table("link-rows", ["client", "downloads", "MB down", "uploads", "MB up", "failed downloads", "failed uploads"], rows), pager);
}
