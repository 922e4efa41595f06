// Reads a search as people type it, such as "client 5, rounds 3-5" or "block #58", and finds its records.
const FILLERS = new Set("a an the in of on at by from for and to with record records model models".split(" "));
const NUMBERED = /(?<![\w.-])(round|block|group|r)s?[\s:=#-]*(?:no\.?\s*|number\s*|group-)?(\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\s*(?:-|to|\.\.)\s*(\d+))?(?![\w-])/g;
const LONGEST_NAME = 5;
const squeezed = (name) => name.toLowerCase().replace(/[^\p{L}\p{N}]/gu, "");

function knownNames() {
  return remembered("names", () => {
    const tasks = item("tasks") ?? [], nodes = [...item("signers"), ...tasks.flatMap((task) => item("clients", task))];
    const kinds = Object.entries(item("kinds") ?? {}).flatMap(([kind, [title]]) => [kind, `${kind}s`, title].map((name) => [name, "kind", kind]));
    const named = [...kinds, ...tasks.map((task) => [task, "task", task]), ...nodes.map((node) => [node, "node", node])];
    // A name as it is spelled comes last, so that it wins where two differ only in their punctuation.
    return new Map([squeezed, (name) => name.toLowerCase(), String].flatMap((spell) => named.map(([name, ...meant]) => [spell(name), meant])));
  });
}

// Gives the terms by what they are about. Terms of one sort are alternatives, but all `words` must occur.
function readSearch(text) {
  const terms = { node: [], task: [], kind: [], round: [], block: [], group: [], number: [], words: [] }, names = knownNames();
  const typed = text.normalize("NFKC").replace(/[‐-―−]/g, "-").replace(/["'“”‘’`?]|\.\.\./g, " ");
  const rest = typed.replace(new RegExp(NUMBERED, "gi"), (whole, sort, first, last = first) => {
    if (names.get(whole.toLowerCase())?.[0] === "node") return whole;
    terms[sort.toLowerCase().replace(/^r$/, "round")].push([first, last].map((digits) => Number(digits.replaceAll(",", ""))));
    return " ";
  });
  const words = rest.replace(/\b(node|task|kind|sha256|tx):\s+/gi, "$1:").split(/[\s,;]+/).filter(Boolean);
  while (words.length) {
    const [, key, value] = words[0].match(/^(node|task|kind):(.+)$/i) ?? [];
    const lookUp = (name) => names.get(name) ?? names.get(name.toLowerCase()) ?? names.get(squeezed(name));
    let length = key ? 0 : Math.min(LONGEST_NAME, words.length);
    while (length && !lookUp(words.slice(0, length).join(" "))) length--;
    if (length) {
      const [sort, meant] = lookUp(words.splice(0, length).join(" "));
      terms[sort].push(meant);
      continue;
    }
    const word = words.shift().toLowerCase().replace(/^(0x|sha256:|tx:|#)|\.safetensors$|\.$/g, "");
    if (key) terms[key.toLowerCase()].push(lookUp(value)?.[0] === key.toLowerCase() ? lookUp(value)[1] : value);
    else if (/^\d{1,7}$/.test(word)) terms.number.push(Number(word));
    else if (word && !FILLERS.has(word)) terms.words.push(word);
  }
  return terms;
}

function describeSearch({ node, task, kind, round, block, group, number, words }) {
  const either = (lead, values) => values.length > 0 && `${lead} ${values.join(" or ")}`;
  const spans = (ranges) => ranges.map(([first, last]) => (first === last ? first : `${first} to ${last}`));
  return [
    either("of the kind", kind),
    either("signed by", node),
    either("in round", spans(round)),
    either("in block", spans(block)),
    either("in group", spans(group)),
    either("in round or block", number),
    either("of task", task),
    words.length > 0 && `with ${words.map((word) => `“${word}”`).join(" and ")}`,
  ].filter(Boolean).join(", ");
}

const wordMatches = new WeakMap();
let searchedWords;

// Gives the lines of a chunk that have all the words. A digest is found by its start.
async function linesWith(words, chunk) {
  const index = item("index", chunk), key = words.join(" ");
  if (wordMatches.get(index)?.key !== key) {
    const escaped = (word) => word.replace(/[^\w]/g, (sign) => (sign > "~" ? sign : `\\${sign}`));
    const patterns = words.map((word) => new RegExp((/^[0-9a-f]{4,}$/.test(word) ? "\\b" : "") + escaped(word), "i"));
    const lines = await readChunk(chunk), found = new Set([...lines.keys()].filter((n) => patterns.every((one) => one.test(lines[n]))));
    if (!lines.length) return found;
    wordMatches.set(index, { key, found });
  }
  return wordMatches.get(index).found;
}

async function placesFound(terms, showsPhases) {
  const oneOf = (values, value) => !values.length || values.includes(value);
  const within = (ranges, value) => !ranges.length || (value !== null && ranges.some(([first, last]) => first <= value && value <= last));
  const places = placesWhere((row) =>
    oneOf(terms.node, row[NODE]) && oneOf(terms.task, row[TASK]) && oneOf(terms.kind, row[KIND]) &&
    (within(terms.round, row[ROUND]) || (row[KIND] === "global" && within(terms.round, row[ROUND] - 1))) &&
    within(terms.block, row[BLOCK]) && within(terms.group, row[GROUP]) &&
    (oneOf(terms.number, row[ROUND]) || oneOf(terms.number, row[BLOCK])) &&
    (showsPhases || (row[GROUP] === null && row[KIND] !== "key")));
  searchedWords = terms.words.join(" ");
  if (!terms.words.length) return places;
  // A digest means the record whose own it is. Only if there is none are all records opened, to see which name it.
  const start = terms.words.find((word) => /^[0-9a-f]{6,}$/.test(word))?.slice(0, 6);
  const isOwn = (starts) => starts.startsWith(start) || starts.endsWith(start);
  const own = start ? await placesWith(terms.words, places.filter((place) => isOwn(rowAt(place)[STARTS]))) : [];
  return own.length ? own : placesWith(terms.words, places);
}

async function placesWith(words, places) {
  const found = [];
  for (const [chunk, candidates] of Map.groupBy(places, (place) => Math.floor(place / LINES))) {
    if (searchedWords !== words.join(" ")) break; // The reader has typed on.
    const lines = await linesWith(words, chunk);
    found.push(...candidates.filter((place) => lines.has(place % LINES)));
  }
  return found;
}
