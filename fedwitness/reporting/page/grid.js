// One canvas of the window's size, which draws only what is scrolled into view.
const [LEFT, TOP, TALLEST, ROW, WIDEST, MARK] = [84, 20, 520, 18, 64, "#c00000"];
const frame = document.getElementById("grid"), [canvas, spacer] = frame.children;
const zoom = document.getElementById("zoom"), notable = document.getElementById("notable");
const rounds = data.taskOfRound.length;
// The rare states come last, so that they show where many cells share a pixel.
const cells = data.cells.toSorted((one, other) => one[2] - other[2]);
const cellsOf = Map.groupBy(cells, (cell) => cell[1]);
let rows, rowOf, width, height;

function layOut() {
  rows = [...data.clients.keys()].filter((n) => !notable.checked || cellsOf.get(n)?.some((cell) => cell.length > 3));
  rowOf = new Map(rows.map((client, row) => [client, row]));
  const zoomed = (fitted) => fitted * Math.max(1, ROW / fitted) ** zoom.value;
  height = zoomed(Math.min(ROW, (TALLEST - TOP) / rows.length));
  frame.style.height = `${Math.min(TALLEST, TOP + rows.length * height) + 18}px`;
  width = zoomed(Math.min(WIDEST, (frame.offsetWidth - LEFT - 18) / rounds));
  spacer.style.width = `${LEFT + rounds * width}px`;
  spacer.style.height = `${TOP + rows.length * height}px`;
  canvas.style.width = canvas.style.height = "0";
  canvas.style.width = `${frame.clientWidth}px`;
  canvas.style.height = `${frame.clientHeight}px`;
  draw();
}

function draw() {
  const [right, bottom, pen] = [frame.clientWidth, frame.clientHeight, canvas.getContext("2d")];
  canvas.width = right * devicePixelRatio;
  canvas.height = bottom * devicePixelRatio;
  pen.scale(devicePixelRatio, devicePixelRatio);
  const [left, top] = [LEFT - frame.scrollLeft, TOP - frame.scrollTop], gap = Math.min(width, height) > 6 ? 1 : 0;
  const xOf = (round) => left + (round - 1) * width, yOf = (row) => top + row * height, marks = [];
  let state = null;
  for (const cell of cells) {
    const x = xOf(cell[0]), y = yOf(rowOf.get(cell[1]));
    if (!(x > LEFT - width && x < right && y > TOP - height && y < bottom)) continue;
    if (cell[2] !== state) pen.fillStyle = data.states[(state = cell[2])][1];
    pen.fillRect(Math.floor(x), Math.floor(y), Math.ceil(width) - gap, Math.max(Math.ceil(height) - gap, state ? 2 : 1));
    if (cell[4]) marks.push([x + width / 2, y + height / 2]);
  }
  pen.fillStyle = MARK;
  const size = Math.max(2.5, Math.min(width, height) / 2);
  for (const [x, y] of marks) pen.fillRect(x - size / 2, y - size / 2, size, size);
  pen.clearRect(0, 0, LEFT, bottom);
  pen.clearRect(0, 0, right, TOP);
  Object.assign(pen, { fillStyle: "#56616b", font: "12px system-ui, sans-serif", textBaseline: "middle", textAlign: "center" });
  const everyRound = Math.ceil(36 / width), everyRow = Math.ceil(ROW / height - 1e-9);
  for (let round = 1; round <= rounds; round += everyRound) {
    if (xOf(round) + width / 2 >= LEFT) pen.fillText(round, xOf(round) + width / 2, TOP / 2);
  }
  pen.textAlign = "right";
  pen.fillText("round", LEFT - 8, TOP / 2 - 2);
  for (let row = 0; row < rows.length; row += everyRow) {
    if (yOf(row) + height / 2 >= TOP + 5) pen.fillText(data.clients[rows[row]], LEFT - 8, yOf(row) + height / 2, LEFT - 8);
  }
}

function cellUnder(event) {
  if (event.offsetX < LEFT || event.offsetY < TOP) return undefined;
  const round = 1 + Math.floor((event.offsetX - LEFT + frame.scrollLeft) / width);
  const client = rows[Math.floor((event.offsetY - TOP + frame.scrollTop) / height)];
  return cellsOf.get(client)?.find((cell) => cell[0] === round);
}

canvas.onmousemove = (event) => {
  const [round, client, state, reason, doubt] = cellUnder(event) ?? [];
  if (!round) return;
  const fate = reason ? `excluded, ${reason}` : data.states[state][0];
  const name = data.clients[client], group = Object.hasOwn(data.groups, name) ? ` of ${data.groups[name]}` : "";
  document.getElementById("cell").textContent = `${name}${group}, round ${round}: ${fate}.${doubt ? ` Suspected: ${doubt}.` : ""}`;
};

canvas.onclick = (event) => {
  const [round, client] = cellUnder(event) ?? [];
  if (round) lookUp(`node:${data.clients[client]} round:${round} task:${data.taskOfRound[round - 1]}`);
};

const present = new Set(cells.map((cell) => cell[2]));
const marked = cells.some((cell) => cell[4]) ? [["suspected", MARK]] : [];
for (const [label, colour] of [...data.states.filter((_, n) => present.has(n)), ...marked, ["not drawn", "#fff"]]) {
  const swatch = element("i");
  swatch.style.cssText = `background: ${colour}; outline: 1px solid #d5dade`;
  document.getElementById("legend").append(element("span", swatch, label));
}
zoom.oninput = notable.onchange = window.onresize = layOut;
frame.onscroll = draw;
layOut();
