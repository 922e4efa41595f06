// Holds the page's items, and opens chunks of records. report.html has them inside it, and a live page fetches them.
const [BLOCK, TASK, ROUND, NODE, KIND, GROUP, STARTS] = Array(7).keys();
const KEPT_CHUNKS = 40;
const items = new Map(), chunks = new Map(), derived = new Map();
const isLive = !byId("items");
let edition = "";

const item = (...key) => items.get(key.join("/"));
const range = (count, make) => Array.from({ length: count ?? 0 }, (_, n) => make(n));

function takeItems(news, isFresh) {
  if (isFresh) for (const held of [items, chunks]) held.clear();
  for (const [key, value] of Object.entries(news)) {
    items.set(key, value);
    if (key.startsWith("index/")) chunks.delete(Number(key.slice(6)));
  }
  derived.clear();
}

// Computes a value once, until news arrives.
function remembered(key, compute) {
  if (!derived.has(key)) derived.set(key, compute());
  return derived.get(key);
}

function unpacked(script) {
  const text = atob(script.textContent), bytes = new Uint8Array(text.length);
  for (let n = 0; n < text.length; n++) bytes[n] = text.charCodeAt(n);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

// Gives a line of JSON for each record of a chunk, or none if the file leaves it out or the server is gone.
async function readChunk(chunk) {
  if (!isLive) return byId(`chunk-${chunk}`) ? (await unpacked(byId(`chunk-${chunk}`))).split("\n") : [];
  const response = await fetch(`records/${chunk}?edition=${edition}`).catch(() => null);
  if (response?.ok) return (await response.text()).split("\n");
  chunks.delete(chunk);
  return [];
}

function linesOf(chunk) {
  if (!chunks.has(chunk)) chunks.set(chunk, readChunk(chunk));
  if (chunks.size > KEPT_CHUNKS) chunks.delete(chunks.keys().next().value);
  return chunks.get(chunk);
}

// A record's place is its chunk and its line in one number, since a search may find all of a large ledger.
const LINES = 1024;
const rowAt = (place) => item("index", Math.floor(place / LINES))[place % LINES];

function placesWhere(test) {
  const places = [];
  for (let chunk = 0; chunk < item("chunks"); chunk++) {
    item("index", chunk).forEach((row, line) => test(row) && places.push(chunk * LINES + line));
  }
  return places;
}

async function recordAt(place) {
  const [block, task, round, node, kind] = rowAt(place), chunk = Math.floor(place / LINES), href = addressOfRecord(place);
  const line = (await linesOf(chunk))[place % LINES];
  const [txId, summary, fields] = line ? JSON.parse(line) : [];
  return { place, href, block, task, round, node, kind, txId, summary, fields, title: item("kinds")[kind][0] };
}

// A global record opens the round whose number it bears, but a reader knows it as the result of the round before.
const roundInWords = (kind, round) => (kind !== "global" ? round && `round ${round}` : round > 1 ? `after round ${round - 1}` : "before round 1");

function placeBefore(place) {
  if (place % LINES) return place - 1;
  return place ? place - LINES + item("index", place / LINES - 1).length - 1 : undefined;
}

// A record's address is its block, and its position there if the block has several.
function addressOfRecord(place) {
  const block = rowAt(place)[BLOCK];
  let at = 0;
  while ((place = placeBefore(place)) !== undefined && rowAt(place)[BLOCK] === block) at++;
  return address("record", { block, at: at || null });
}

// Gives the address of the records that fit these words in a round, and in no other task's round of that number.
const addressOfRound = (round, words = "") =>
  address("ledger", { q: `${words} round ${round.number}${item("tasks").length > 1 ? ` task:${round.task}` : ""}`.trim() });

const allFindings = () =>
  remembered("findings", () =>
    ["findings", "unchecked", "notes"]
      .flatMap((list) => range(item("audit")?.[list], (n) => item(list, n)).flat())
      .toSorted((one, other) => (other.kind === "proof") - (one.kind === "proof")),
  );

// What a round's item says of each client. A round that changes gets a new item.
const outcomeMaps = new WeakMap();
function outcomeOf(round, client) {
  if (!outcomeMaps.has(round)) {
    outcomeMaps.set(round, new Map(round.outcomes.flatMap((outcome) => outcome.clients.map((name) => [name, outcome]))));
  }
  return outcomeMaps.get(round).get(client);
}

// Gives [kind, code] for each thing that the audit holds against a node in a round.
const marksOf = (round, node) => item("marks", round.task, round.number)?.find(([name]) => name === node)?.[1] ?? [];

// Says what became of any node in a round, drawn or not.
function wordsFor(task, round, node) {
  if (node === item("task", task).server) {
    const included = round.outcomes.filter((outcome) => outcome.state === "included").flatMap((outcome) => outcome.clients);
    if (!round.closing) return "It has published the global model, and waits for the clients.";
    if (!included.length) return "It closed the round without any client's work.";
    return `By its own record, it made the next global model from the work of ${counted(included.length, "client")}.`;
  }
  if (outcomeOf(round, node)) return outcomeOf(round, node).words;
  return item(round.members).includes(node) ? "Not drawn: it was not asked to train in this round." : "Not a member of the task in this round.";
}
