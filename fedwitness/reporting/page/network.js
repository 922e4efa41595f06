// The overview's pictures: the nodes of one round with the models that moved between them, and the newest blocks.
const SHOWN_CLIENTS = 8, SHOWN_BLOCKS = 5;
const LANES = {
  down: { done: "global model", failed: "did not arrive", none: "" },
  up: { done: "its model", offered: "announced", failed: "did not arrive", none: "" },
};

const swatch = (colour) => element("svg.swatch", { "aria-hidden": "true" }, element("rect", { width: "100%", height: "100%", fill: colour }));
const markTags = (round, node) => [...new Set(marksOf(round, node).map(([kind]) => kind))].map((kind) =>
  link(address("findings", { kind, node }), kind, { class: `tag ${kind}`, "data-key": kind }));

// The round that the address names. Else a live page follows the newest, and a report opens at the first finding.
function shownRound(task, given) {
  const count = item("task", task).rounds;
  if (given.round) return Math.min(count, Math.max(1, parseInt(given.round) || 1));
  const first = !item("isRunning") && allFindings().find((f) => f.task_id === task && f.round_id && f.node_id && ["proof", "suspicion"].includes(f.kind));
  return Math.min(count, first?.round_id ?? count);
}

function clientRow(task, round, client) {
  const outcome = outcomeOf(round, client), records = addressOfRound(round, client);
  const lane = (way) => {
    const label = LANES[way][outcome?.[way] ?? "none"].replace("its model", item("task", task).isSecure ? "masked update" : "its model");
    // The key is new whenever something has moved, so that its dot runs once.
    return element(`div.lane.${way}.${outcome?.[way] ?? "none"}`, element("span", label), isLive && element("i", { "data-key": `${round.number} ${outcome?.[way]}` }));
  };
  return element(outcome ? "li" : "li.idle", { "data-key": client }, element("div.lanes", lane("down"), lane("up")), element("div.node",
    element("p", swatch(outcome ? item("glossary").states[outcome.state] : "#fff"), link(records, client), markTags(round, client)),
    element("p.hint", wordsFor(task, round, client))));
}

function showNetwork(given) {
  const task = chosenTask(), about = item("task", task);
  byId("network").hidden = !about?.rounds;
  if (!about?.rounds) return;
  const round = item("round", task, shownRound(task, given)), members = item(round.members);
  const marked = new Set(item("marks", round.task, round.number)?.map(([node]) => node));
  const rank = (client) => (marked.has(client) ? 0 : { included: 2, "round still open": 2, undefined: 3 }[outcomeOf(round, client)?.state] ?? 1);
  const all = [...new Set([...members, ...round.outcomes.flatMap((outcome) => outcome.clients)])];
  const shown = new Set(all.length <= SHOWN_CLIENTS + 2 ? all : all.toSorted((one, other) => rank(one) - rank(other)).slice(0, SHOWN_CLIENTS));
  const others = Map.groupBy(all.filter((client) => !shown.has(client)), (client) => outcomeOf(round, client)?.state ?? "not drawn");
  const model = (label, record) => record && element("p.hint", label, " ", link(address("ledger", { q: `kind:global block ${record.block}` }), element("code", `${record.sha256.slice(0, 8)}…`)));
  patch(byId("round-title"), new Text(`Who sent what in round ${number(round.number)} of ${number(about.planned)}`));
  Object.assign(byId("round"), { max: about.rounds, value: round.number });
  byId("follow").hidden = !(item("isRunning") && given.round);
  patch(byId("nodes"),
    element("div.node.server", element("p", link(addressOfRound(round, about.server), about.server), markTags(round, about.server)),
      element("p.hint", wordsFor(task, round, about.server)),
      model("Sent out", round.opening), model("Published", round.closing)),
    element("ul", all.filter((client) => shown.has(client)).map((client) => clientRow(task, round, client)),
      others.size > 0 && element("li.others", { "data-key": "/" }, element("div.lanes"), element("div.node",
        element("p", link(address("clients"), counted(all.length - shown.size, "more client"))),
        element("p.hint", [...others].map(([state, clients]) => `${number(clients.length)} ${state}`).join(", "))))));
}

function showChain() {
  const blocks = new Map(), lastChunk = item("chunks") - 1;
  let place = lastChunk >= 0 ? lastChunk * LINES + item("index", lastChunk).length - 1 : undefined;
  for (; place !== undefined && (blocks.size < SHOWN_BLOCKS || blocks.has(rowAt(place)[BLOCK])); place = placeBefore(place)) {
    blocks.set(rowAt(place)[BLOCK], [place, ...(blocks.get(rowAt(place)[BLOCK]) ?? [])]);
  }
  const card = ([block, places]) => {
    const row = rowAt(places[0]), more = places.length - 1;
    return element("li", { "data-key": block }, link(more ? address("ledger", { q: `block ${block}` }) : addressOfRecord(places[0]), [
      element("small", `block ${number(block)}`), element("b", item("kinds")[row[KIND]][0]),
      element("span", row[NODE], row[ROUND] && `, ${roundInWords(row[KIND], row[ROUND])}`, more > 0 && `, and ${more} more`)]));
  };
  byId("chain").hidden = !blocks.size;
  patch(byId("chain"), element("div.row", element("h2", "The newest blocks"), link(address("ledger"), "The whole ledger")),
    element(isLive ? "ol.arriving" : "ol", [...blocks].reverse().map(card)));
}

const stepRound = (by) => revise({ round: Math.min(byId("round").max, Math.max(1, Number(byId("round").value) + by)) });
byId("round").oninput = () => stepRound(0);
byId("earlier").onclick = () => stepRound(-1);
byId("later").onclick = () => stepRound(1);
byId("follow").onclick = () => {
  byId("round").focus();
  revise({ round: null });
};
