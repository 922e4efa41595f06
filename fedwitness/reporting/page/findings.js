// The list of findings, and the evidence behind each.
const FINDING_KINDS = {
  proof: "Signed records show that a rule was broken.",
  suspicion: "It looks wrong, but may have an honest cause. It does not say that the node is at fault.",
  unchecked: "A check that could not be made.",
  note: "The rules allow it, but you should know.",
};
const FINDING_KEYS = { kind: "kind", code: "code", node: "node_id", round: "round_id", block: "block", of: "task_id" };
const SHOWN_FINDINGS = 5;

const tag = (kind) => element(`span.tag.${kind}`, kind);
const plainWords = (code) => (Object.hasOwn(item("glossary").findings, code) ? item("glossary").findings[code] : "");

function addressOfFinding(finding) {
  const { of, ...keys } = Object.fromEntries(Object.entries(FINDING_KEYS).map(([key, field]) => [key, finding[field]]));
  return address("evidence", { ...keys, of: item("tasks").length > 1 ? of : null });
}

const findingsAt = (given) =>
  allFindings().filter((finding) => Object.entries(FINDING_KEYS).every(([key, field]) => !given[key] || given[key] === String(finding[field])));

// `form` is "whole", "short" (without the audit's own message, if there are plain words) or "unlinked".
function findingItem(finding, form = "whole") {
  const { kind, code, node_id: node, round_id: round, task_id: task, block } = finding;
  const place = [round && `round ${round}`, item("tasks").length > 1 && task, block !== null && `block ${block}`].filter(Boolean);
  const plain = kind !== "unchecked" && plainWords(code), hasRecords = form !== "unlinked" && (block ?? round ?? node) !== null;
  return element("li", { "data-key": [code, node, round, task, block].join() }, tag(kind), element("div",
    element("p", node && element("b", node), node && place.length > 0 && ", ", place.join(", "), " ", element("code", code)),
    element("p", plain || finding.message, " ", hasRecords && link(addressOfFinding(finding), "See the evidence")),
    plain && form !== "short" && element("p.hint", finding.message),
  ));
}

// The first few of some findings, for the top of another view.
function someFindings(found, form) {
  if (!found.length) return null;
  const more = found.length - SHOWN_FINDINGS;
  return element("ul.charges.boxed", found.slice(0, SHOWN_FINDINGS).map((finding) => findingItem(finding, form)),
    more > 0 && element("li", { "data-key": "more" }, link(address("findings"), `And ${number(more)} more among the findings`)));
}

function findingsView(given) {
  const counts = Map.groupBy(allFindings(), (finding) => finding.kind), found = findingsAt(given), [shown, pager] = paged(found, given);
  const choice = (kind, label) => link(address("findings", { kind }), label, { class: "chip", "data-key": kind ?? "all", "aria-current": (kind ?? undefined) === given.kind && "true" });
  return [
    element("h2", "Findings"),
    element("p.row", choice(null, "All"), Object.keys(FINDING_KINDS).map((kind) => choice(kind, `${kind} ${number(counts.get(kind)?.length ?? 0)}`))),
    element("p.hint", Object.hasOwn(FINDING_KINDS, given.kind) ? FINDING_KINDS[given.kind] : "All that the audit reported, with the proofs first."),
    given.node && element("p", { "data-key": "about" }, `Only those about ${given.node} are listed.`),
    element("ul.charges", { id: "findings" }, shown.map((finding) => findingItem(finding))),
    pager,
  ];
}

// Tests for a finding's own block, and the records of its round that bear on it: all, unless it is about one client.
function behind(findings) {
  const blocks = new Set(findings.map((finding) => finding.block));
  const keys = new Set(findings.map(({ task_id: task, round_id: round, node_id: node }) =>
    [task, round, round && node === item("task", task)?.server ? null : node?.split("@")[0]].join()));
  const has = (...key) => keys.has(key.join());
  return (row) => blocks.has(row[BLOCK]) || has(row[TASK], null, row[NODE]) ||
    (row[ROUND] !== null && (has(row[TASK], row[ROUND], row[NODE]) || has(row[TASK], row[ROUND], null)));
}

async function evidenceView(given) {
  const found = findingsAt(given), blocks = new Set(found.map((finding) => finding.block));
  if (!found.length) return [element("h2", "Evidence"), element("p", "The audit has no such finding now. ", link(address("findings"), "All findings"))];
  const places = placesWhere(behind(found)), isCited = (place) => blocks.has(rowAt(place)[BLOCK]);
  return [
    element("h2", "Evidence"),
    element("p.hint", `${found[0].kind[0].toUpperCase()}${found[0].kind.slice(1)}: ${FINDING_KINDS[found[0].kind]}`),
    someFindings(found, "unlinked"),
    places.length > 0 && [
      element("h3", "The signed records"),
      element("p.hint", "The records that the audit points to come first, and are shaded. The others are those that they rest on. To check it yourself, run ", element("code", "fedwitness audit"), " on the folder."),
      await recordTable("evidence-records", [...places.filter(isCited), ...places.filter((place) => !isCited(place))], given, isCited),
    ],
  ];
}
