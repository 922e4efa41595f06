// What became of each node in each round. One canvas of the window's size draws only what is scrolled into view.
const [TOP, WIDEST, SCROLLBAR] = [24, 96, 18];
const ROW = matchMedia("(pointer: coarse)").matches ? 32 : 22;
const [FONT, SERVER_COLOUR, MARKS] = ["12px system-ui, sans-serif", "#c9cfe8", { suspicion: "#7a4a00", proof: "#c00000" }];
const frame = byId("grid"), [canvas, spacer] = frame.children;
// `nodes` are the rows, and `columns` has the rounds. `width` and `height` are a cell's.
const grid = { nodes: [], columns: [], left: 0, width: 0, height: 0, pointed: null, revealed: "" };
const runsOf = new WeakMap();

const gridNodes = (task) => (task ? [item("task", task).server, ...item("clients", task)] : []);

function notableNodes(columns) {
  const isUsual = (state) => ["included", "unavailable", "round still open"].includes(state);
  return new Set(columns.flatMap((round) => [
    ...round.outcomes.flatMap((outcome) => (isUsual(outcome.state) ? [] : outcome.clients)),
    ...(item("marks", round.task, round.number) ?? []).map(([node]) => node),
  ]));
}

// Gives a round's column as [first row, rows, state], with the rare states last, to show where cells share a pixel.
function runs(round) {
  if (runsOf.get(round)?.nodes !== grid.nodes) {
    const found = [], order = Object.keys(item("glossary").states);
    for (const { state, clients } of round.outcomes.toSorted((one, other) => order.indexOf(one.state) - order.indexOf(other.state))) {
      for (const row of clients.map((client) => grid.rowOf.get(client)).filter(Boolean)) {
        const last = found.at(-1);
        if (last?.[2] === state && last[0] + last[1] === row) last[1]++;
        else found.push([row, 1, state]);
      }
    }
    runsOf.set(round, { nodes: grid.nodes, found });
  }
  return runsOf.get(round).found;
}

function showGrid(given) {
  const task = chosenTask(), about = item("task", task), pen = canvas.getContext("2d");
  grid.columns = range(about?.rounds, (n) => item("round", task, n + 1));
  const notable = given.only && notableNodes(grid.columns);
  const nodes = gridNodes(task).filter((node, row) => !notable || !row || notable.has(node));
  if (nodes.join() !== grid.nodes.join()) {
    pen.font = FONT;
    const widest = nodes.reduce((most, node) => Math.max(most, pen.measureText(node).width), 40);
    Object.assign(grid, { nodes, rowOf: new Map(nodes.map((node, row) => [node, row])), widest });
  }
  const zoom = Math.min(1, Math.max(0, Number(given.zoom) || 0)), zoomed = (fitted) => fitted * Math.max(1, ROW / fitted) ** zoom;
  // A running task has room for all its rounds, so that no cell moves when one is added.
  const count = Math.max(1, grid.columns.length, item("isRunning") && about ? Math.min(about.planned, 2 * grid.columns.length + 300) : 0);
  grid.left = Math.ceil(Math.min((grid.widest ?? 0) + 10, frame.offsetWidth / 3));
  const tallest = Math.max(240, innerHeight / 2); // Beneath it, there is room for what a cell says.
  grid.height = zoomed(Math.min(ROW, (tallest - TOP) / nodes.length));
  grid.width = zoomed(Math.min(WIDEST, (frame.offsetWidth - grid.left - SCROLLBAR) / count));
  frame.style.height = `${Math.min(tallest, TOP + nodes.length * grid.height) + SCROLLBAR}px`;
  Object.assign(spacer.style, { width: `${grid.left + count * grid.width}px`, height: `${TOP + nodes.length * grid.height}px` });
  canvas.style.width = canvas.style.height = "0";
  Object.assign(canvas.style, { width: `${frame.clientWidth}px`, height: `${frame.clientHeight}px` });
  byId("zoom").value = zoom;
  byId("notable").checked = Boolean(given.only);
  reveal(chosenCell(), zoom);
  showLegend();
  showCell();
}

function chosenCell() {
  const row = grid.rowOf?.get(route.given.node), column = route.given.round - 1;
  return row !== undefined && grid.columns[column] ? { row, column } : null;
}

// Scrolls to a cell when it is newly chosen, but not when news arrives.
function reveal(cell, zoom) {
  if (!cell || grid.revealed === (grid.revealed = [cell.row, cell.column, zoom].join())) return;
  const nearest = (now, start, size, room) => Math.min(start, Math.max(now, start + size - room));
  frame.scrollLeft = nearest(frame.scrollLeft, cell.column * grid.width, grid.width, frame.clientWidth - grid.left);
  frame.scrollTop = nearest(frame.scrollTop, cell.row * grid.height, grid.height, frame.clientHeight - TOP);
}

function showLegend() {
  const present = new Set(grid.columns.flatMap((round) => round.outcomes.map((outcome) => outcome.state)));
  const kinds = new Set(grid.columns.flatMap((round) => (item("marks", round.task, round.number) ?? []).flatMap(([, marks]) => marks.map(([kind]) => kind))));
  const states = [["the server", SERVER_COLOUR], ...Object.entries(item("glossary").states).filter(([state]) => present.has(state)), ["not drawn", "#fff"]];
  patch(byId("legend"), states.map(([label, colour]) => element("span", swatch(colour), label)),
    [...kinds].sort().map((kind) => element("span", element(`b.mark.${kind}`, kind === "proof" ? "✕" : "?"), kind)));
}

function showCell() {
  const cell = grid.pointed ?? chosenCell(), task = chosenTask();
  draw();
  if (!cell || !grid.columns[cell.column]) return patch(byId("cell"), element("p.hint", "Tap or click a cell, or use the arrow keys, to read what happened there."));
  const node = grid.nodes[cell.row], round = grid.columns[cell.column];
  const group = Object.entries(item("groups", task)).find(([, clients]) => clients.includes(node))?.[0];
  const marks = [...Map.groupBy(marksOf(round, node), ([kind]) => kind)];
  patch(byId("cell"),
    element("p", element("b", `${node}${group ? ` of ${group}` : ""}, round ${round.number}: `), wordsFor(task, round, node)),
    marks.map(([kind, all]) => element("p", tag(kind), " ", all.map(([, code]) => plainWords(code) || `${code}.`).join(" "), " ", link(address("findings", { kind, node }), "Findings"))),
    element("p", { "data-key": "records" }, link(addressOfRound(round, node), "Its records", { id: "cell-records" })));
  // At one width it never shrinks, or a scrolled page would jump under the mouse.
  if (grid.cellWidth !== (grid.cellWidth = byId("cell").offsetWidth)) byId("cell").style.minHeight = "";
  byId("cell").style.minHeight = `${byId("cell").offsetHeight}px`;
}

function draw() {
  const [right, bottom, pen] = [frame.clientWidth, frame.clientHeight, canvas.getContext("2d")], { left, width, height } = grid;
  [canvas.width, canvas.height] = [right * devicePixelRatio, bottom * devicePixelRatio];
  pen.scale(devicePixelRatio, devicePixelRatio);
  const [x0, y0, colours] = [left - frame.scrollLeft, TOP - frame.scrollTop, item("glossary").states];
  const xOf = (column) => x0 + column * width, yOf = (row) => y0 + row * height;
  const visible = grid.columns.filter((_, column) => xOf(column) > left - width && xOf(column) < right);
  const fill = (round, row, rows, colour, least) => {
    pen.fillStyle = colour;
    pen.fillRect(Math.floor(xOf(round.number - 1)), Math.floor(yOf(row)), Math.ceil(width), Math.max(Math.ceil(rows * height), least));
  };
  for (const isUsual of [true, false]) {
    for (const round of visible) {
      for (const [row, rows, state] of runs(round)) if (isUsual === (state === "included")) fill(round, row, rows, colours[state], isUsual ? 1 : 2);
    }
  }
  for (const round of visible) fill(round, 0, 1, round.closing ? SERVER_COLOUR : colours["round still open"], 2);
  if (Math.min(width, height) > 6) {
    for (const round of visible) pen.clearRect(Math.floor(xOf(round.number)) - 1, 0, 2, bottom);
    grid.nodes.forEach((_, row) => pen.clearRect(0, Math.floor(yOf(row + 1)) - 1, right, 2));
  }
  Object.assign(pen, { textBaseline: "middle", textAlign: "center", font: `bold ${FONT}` });
  for (const round of visible) {
    for (const [node, marks] of item("marks", round.task, round.number) ?? []) {
      drawMark(pen, xOf(round.number - 0.5), yOf(grid.rowOf.get(node) + 0.5), marks.some(([kind]) => kind === "proof") ? "proof" : "suspicion");
    }
  }
  for (const [cell, thickness] of [[grid.pointed, 1], [chosenCell(), 2.5]]) {
    Object.assign(pen, { strokeStyle: "#10181f", lineWidth: thickness });
    if (cell) pen.strokeRect(xOf(cell.column) - (width < 6) * 2, yOf(cell.row) - (height < 6) * 2, width + (width < 6) * 4, height + (height < 6) * 4);
  }
  drawLabels(pen, xOf, yOf, right, bottom);
}

function drawMark(pen, x, y, kind) {
  const radius = Math.max(kind === "proof" ? 3 : 1.5, Math.min(grid.width, grid.height, 22) * 0.38);
  pen.fillStyle = MARKS[kind];
  pen.beginPath();
  pen.arc(x, y, radius, 0, 2 * Math.PI);
  pen.fill();
  pen.fillStyle = "#fff";
  if (radius > 6) pen.fillText(kind === "proof" ? "✕" : "?", x, y + 1);
}

function drawLabels(pen, xOf, yOf, right, bottom) {
  const { left, width, height } = grid;
  pen.clearRect(0, 0, left - 2, bottom);
  pen.clearRect(0, 0, right, TOP - 2);
  Object.assign(pen, { fillStyle: "#4d5863", font: FONT });
  const step = (least) => [1, 2, 5, 10, 20, 50, 100, 200, 500].find((size) => size >= least) ?? 1000 * Math.ceil(least / 1000);
  const everyRound = step((12 + 7 * String(grid.columns.length).length) / width), everyRow = step(18 / height);
  for (let round = everyRound; round <= grid.columns.length; round += everyRound) {
    if (xOf(round - 0.5) >= left) pen.fillText(round, xOf(round - 0.5), TOP / 2);
  }
  pen.textAlign = "right";
  pen.fillText("round", left - 8, TOP / 2);
  for (let row = 0; row < grid.nodes.length; row += everyRow) {
    if (yOf(row + 0.5) >= TOP) pen.fillText(grid.nodes[row], left - 8, Math.max(TOP + 4, yOf(row + 0.5)), left - 8);
  }
}

function cellUnder({ offsetX, offsetY }) {
  const column = Math.floor((offsetX - grid.left + frame.scrollLeft) / grid.width), row = Math.floor((offsetY - TOP + frame.scrollTop) / grid.height);
  return offsetX >= grid.left && offsetY >= TOP && grid.columns[column] && row < grid.nodes.length ? { row, column } : null;
}

function choose(cell) {
  grid.pointed = null;
  if (cell) revise({ node: grid.nodes[cell.row], round: cell.column + 1 });
}

canvas.onclick = (event) => {
  choose(cellUnder(event));
  if (event.pointerType === "touch") byId("cell").scrollIntoView({ block: "nearest" });
};
canvas.onpointermove = canvas.onpointerleave = (event) => {
  const cell = event.type === "pointermove" && event.pointerType === "mouse" ? cellUnder(event) : null;
  if (JSON.stringify(cell) === JSON.stringify(grid.pointed)) return;
  grid.pointed = cell;
  showCell();
};
frame.onkeydown = (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || !grid.columns.length) return;
  if (event.key === "Enter" && chosenCell()) return go(addressOfRound(grid.columns[chosenCell().column], route.given.node));
  const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1], PageUp: [-25, 0], PageDown: [25, 0], Home: [0, -Infinity], End: [0, Infinity] }[event.key];
  if (!step) return;
  event.preventDefault();
  const now = chosenCell(), within = (value, { length }) => Math.min(length - 1, Math.max(0, value));
  choose(now ? { row: within(now.row + step[0], grid.nodes), column: within(now.column + step[1], grid.columns) } : { row: 0, column: 0 });
};
frame.onscroll = draw;
byId("zoom").oninput = ({ target }) => revise({ zoom: Number(target.value) || null });
byId("notable").onchange = ({ target }) => revise({ only: target.checked ? "notable" : null });
