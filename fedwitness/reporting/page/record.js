// One record with all its fields. It needs to know no type of record: a field that the glossary lacks has no note.
const OPEN_VALUES = 12;

function copyable(text, label) {
  return element("span.digest", element("code", text), element("button", { "data-copy": text, "aria-label": `Copy ${label}` }, "Copy"));
}

function fieldValue(value, name) {
  if (value === null) return element("span.hint", "none");
  if (typeof value !== "object") return /^[0-9a-f]{64,}(\.safetensors)?$/.test(value) ? copyable(value, name) : String(value);
  const entries = Object.entries(value), isList = Array.isArray(value);
  if (!entries.length) return element("span.hint", "none");
  if (isList && value.every((one) => typeof one !== "object" && String(one).length < 64)) return folded(entries.length, () => value.join(", "));
  const pair = ([key, inner]) => element("div", element("dt", isList ? Number(key) + 1 : key), element("dd", fieldValue(inner, key)));
  return folded(entries.length, () => element("dl.fields", entries.map(pair)));
}

const folded = (count, content) => (count > OPEN_VALUES ? element("details", element("summary", counted(count, "value")), content()) : content());

async function recordView(given) {
  const places = placesWhere((row) => String(row[BLOCK]) === given.block), place = places[given.at ?? 0];
  if (place === undefined) return [element("h2", "No such record"), element("p", `The ledger has no record of these tasks in block ${given.block ?? ""}. `, link(address("ledger"), "All records"))];
  const record = await recordAt(place), { block, node, round, kind, fields } = record, [use, why] = useOf(record) ?? [];
  const notes = new Map(Object.entries(item("glossary").fields));
  const field = (name, value, note = notes.get(`${kind}.${name}`) ?? notes.get(name)) =>
    element("div", element("dt", name), element("dd", fieldValue(value, name), note && element("p.hint", note)));
  const isAbout = (f) => (f.block === block && (places.length === 1 || [node, null].includes(f.node_id))) ||
    (kind !== "global" && f.task_id === record.task && f.node_id === node && f.round_id !== null && f.round_id === round);
  const shown = roundOf({ task: record.task, round: kind === "global" ? Math.max(1, round - 1) : round });
  const inGrid = shown && address("clients", { node, round: shown.number, task: shown === item("round", chosenTask(), shown.number) ? route.given.task : record.task });
  return [
    element("h2", `${record.title}, signed by ${node}`, round !== null && `, ${roundInWords(kind, round)}`),
    element("p", item("kinds")[kind][1]),
    use && element(`p.answer.${use.replace(" ", "-")}`, { id: "use" }, why, roundOf(record).closing && [" ", link(address("record", closingOf(roundOf(record))), "The server's record")]),
    someFindings(allFindings().filter(isAbout), "short"),
    fields ? element("dl.fields", { id: "fields", "data-key": place },
      field("block", block, "Its place in the ledger."),
      field("transaction", record.txId, "The digest of what was signed, by which other records name this one."),
      Object.entries(fields).map(([name, value]) => field(name, value)),
    ) : element("p.warning", isLive ? "The server did not send this record's fields." : "This file leaves out this record's fields. fedwitness explore shows them."),
    element("p.row",
      fields && element("button", { "data-copy": JSON.stringify(fields, null, 2) }, "Copy the fields as JSON"),
      shown && link(addressOfRound(shown), `All records of round ${shown.number}`),
      inGrid && link(inGrid, "Show in the grid")),
  ];
}

// Gives the keys of the address of the global record that closed a round.
function closingOf({ closing, number }) {
  const inBlock = placesWhere((row) => row[BLOCK] === closing.block).map(rowAt);
  return { block: closing.block, at: inBlock.findIndex((row) => row[KIND] === "global" && row[ROUND] === number + 1) || null };
}

document.addEventListener("click", async ({ target }) => {
  if (target.dataset?.copy === undefined) return;
  try {
    await navigator.clipboard.writeText(target.dataset.copy);
    target.classList.add("copied");
    setTimeout(() => target.classList.remove("copied"), 1500);
  } catch {
    getSelection().selectAllChildren(target.previousSibling ?? byId("fields")); // The reader can copy it from there.
  }
});
