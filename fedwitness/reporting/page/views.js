// Shows the view that the address names, such as #/ledger?q=round+9. All that the reader chooses is in the address.
const TYPING_MS = 200;
const hasPart = (...names) => names.some((name) => partNamed(name).childElementCount > 0);
// `tab` is a view's label in the bar, and `under` the tab that it belongs to. `show` may return the view's content.
const VIEWS = new Map(Object.entries({
  overview: { tab: "Overview", show: (given) => void (showNetwork(given), showChain()) },
  trace: { tab: "Trace", exists: () => hasPart("trace") },
  findings: { tab: "Findings", show: findingsView },
  clients: { tab: "Clients", show: showGrid },
  training: { tab: "Training", exists: () => hasPart("training") },
  ledger: { tab: "Ledger", show: ledgerView },
  sums: { tab: "Sums", show: showSums, exists: () => item("task", chosenTask())?.isSecure },
  privacy: { tab: "Privacy", exists: () => hasPart("budget", "privacy") },
  traffic: { tab: "Traffic", show: showTraffic },
  limits: { under: "overview" },
  evidence: { under: "findings", show: evidenceView },
  record: { under: "ledger", show: recordView },
}));
const TASK_PARTS = ["figures", "facts", "training", "budget", "traffic"];
const shownParts = new Map();
let route = readAddress(), turn = 0, isNavigating = false, typing;

const partNamed = (name) => document.querySelector(`[data-part=${name}]`);
const link = (href, content, attributes = {}) => element("a", { href, ...attributes }, content);
const chosenTask = () => (item("tasks").includes(route.given.task) ? route.given.task : item("tasks").at(-1));

function readAddress(hash = location.hash) {
  const [, view, query] = hash.match(/^#?\/?(\w*)\??(.*)$/s);
  return { view: VIEWS.has(view) ? view : "overview", given: Object.fromEntries(new URLSearchParams(query)) };
}

function address(view, given = {}) {
  const query = String(new URLSearchParams(Object.entries({ task: route.given.task, ...given }).filter(([, value]) => value != null && value !== "")));
  return `#/${view}${query && "?"}${query}`;
}

function go(to) {
  location.hash = to;
}

// Changes the address within a view, without a further step for Back.
function revise(changes) {
  const revised = (route = readAddress(address(route.view, { ...route.given, ...changes })));
  // Browsers ignore or refuse an address that changes as often as a dragged slider does, so the last one is sent again.
  const write = () => route === revised && history.replaceState(history.state, "", address(route.view, route.given));
  setTimeout(write, 1000);
  render(true);
  write();
}

function showParts() {
  const parts = { ...Object.fromEntries(TASK_PARTS.map((name) => [name, ""])), ...item("parts"), ...item("parts", chosenTask()) };
  for (const [name, html] of Object.entries(parts)) {
    if (shownParts.get(name) === html) continue;
    const hadHeldBack = hasHeldBack;
    hasHeldBack = false;
    patch(partNamed(name), parsed(html));
    shownParts.set(name, hasHeldBack ? null : html);
    hasHeldBack ||= hadHeldBack;
  }
}

function showBar() {
  const current = VIEWS.get(route.view).under ?? route.view, tasks = item("tasks");
  const count = allFindings().filter((finding) => finding.kind !== "note").length;
  const tabs = [...VIEWS].filter(([name, view]) => view.tab && (name === current || !view.exists || view.exists()));
  patch(document.querySelector("#bar nav"), tabs.map(([name, { tab }]) =>
    link(address(name), [tab, name === "findings" && count > 0 && element("small", number(count))], { "data-key": name, "aria-current": name === current && "page" })));
  byId("tasks").hidden = tasks.length < 2;
  patch(byId("task"), tasks.map((task) => element("option", { "data-key": task }, task)));
  if (byId("task").value !== chosenTask()) byId("task").value = chosenTask();
}

// `isAsked` says that the reader wants the change. News must leave alone what they have selected or focused.
async function render(isAsked) {
  const mine = ++turn, section = document.querySelector(`[data-view=${route.view}]`);
  isNavigating ||= isAsked;
  document.body.ariaBusy = "true";
  [keepsPlace, hasHeldBack] = [!isNavigating, false];
  showParts();
  showBar();
  for (const other of document.querySelectorAll("[data-view]")) other.hidden = other !== section;
  const content = await VIEWS.get(route.view).show?.(route.given);
  if (mine !== turn) return;
  if (content) patch(section, content);
  [keepsPlace, isNavigating] = [true, false];
  document.body.ariaBusy = "false";
}

// Shows a new address: at the place where the reader left it, or else at its top.
async function arrive() {
  const before = route, top = history.state?.top ?? 0;
  route = readAddress();
  const section = document.querySelector(`[data-view=${route.view}]`), isTyping = document.activeElement === byId("search") && route.view === "ledger";
  if (byId("search").value.trim() !== (route.given.q ?? "")) byId("search").value = route.given.q ?? "";
  document.title = `${section.ariaLabel}: ${document.querySelector("h1").textContent}`;
  grid.pointed = null;
  await render(true);
  if (!isTyping && before.view !== route.view && !document.activeElement.closest("#bar nav")) section.focus({ preventScroll: true });
  scrollTo(0, top);
}

function search() {
  clearTimeout(typing);
  typing = undefined;
  const q = byId("search").value.trim();
  if (route.view === "ledger") revise({ q, page: null });
  else go(address("ledger", { q }));
}

function listen() {
  history.scrollRestoration = "manual";
  let scrolling;
  const rememberPlace = () => document.body.ariaBusy === "true" || history.replaceState({ top: scrollY }, "");
  addEventListener("scroll", () => (clearTimeout(scrolling), (scrolling = setTimeout(rememberPlace, TYPING_MS))));
  for (const event of ["click", "keydown"]) addEventListener(event, () => scrollY !== (history.state?.top ?? 0) && rememberPlace(), true);
  addEventListener("hashchange", arrive);
  addEventListener("resize", () => route.view === "clients" && render(false));
  for (const event of ["selectionchange", "focusin", "focusout"]) document.addEventListener(event, () => hasHeldBack && setTimeout(render, 0, false));
  byId("search").oninput = () => (clearTimeout(typing), (typing = setTimeout(search, TYPING_MS)));
  byId("find").onsubmit = (event) => (event.preventDefault(), search());
  byId("task").onchange = ({ target }) => go(address(VIEWS.get(route.view).under ?? route.view, { task: target.value }));
}

async function start() {
  document.body.ariaBusy = "true";
  if (!isLive) {
    takeItems(JSON.parse(await unpacked(byId("items"))), true);
    const newest = Object.fromEntries(TASK_PARTS.map((name) => [name, partNamed(name).innerHTML]));
    items.set(`parts/${item("tasks").at(-1) ?? ""}`, newest);
    for (const entry of Object.entries(newest)) shownParts.set(...entry);
    listen();
    return arrive();
  }
  followNews((news, isFresh, named) => {
    const isFirst = !edition;
    edition = named;
    if (!isFresh && !Object.keys(news).length) return undefined;
    takeItems(news, isFresh);
    return isFirst ? (listen(), arrive()) : render(false);
  });
}

start();
