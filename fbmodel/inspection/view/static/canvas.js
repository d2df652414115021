// Boxes and edges as a picture that can be scrolled, dragged and zoomed. `layout` is dagre's.

const LINE_HEIGHT = 16;
const MARGIN = 24;
const MOST_CHARACTERS = 52;
const ruler = document.createElement("canvas").getContext("2d");

function textWidth(text, font) {
  ruler.font = `${font} ${getComputedStyle(document.body).fontFamily}`;
  return ruler.measureText(visible(text)).width;
}

// A size that is a long formula is left to the details.
function shapeOf(type) {
  const lengths = /\[(.*)\]$/.exec(type)?.[1].split(", ") ?? [];
  return lengths.map((length) => (length.length > 16 ? "…" : length)).join(" × ");
}

function placeBoxes(boxes, edges) {
  boxes.forEach((box, place) => {
    const also = (verb, names) => names && `also ${verb} ${firstOf(names)}`;
    box.shown = [box.title, ...box.lines, also("takes", box.takes), also("gives", box.gives)]
      .filter((line, row) => line || !row)
      .map((line) => shortened(line, MOST_CHARACTERS));
    const widths = box.shown.map((line, row) => textWidth(line, row ? "11.5px" : "600 13px"));
    Object.assign(box, {
      v: String(place),
      width: Math.max(40, ...widths) + (box.opens ? 52 : 24),
      height: box.shown.length * LINE_HEIGHT + 14,
    });
  });
  for (const edge of edges) {
    const [{type}] = edge.values;
    const isPlain = edge.values.length === 1 && !edge.from.values && !edge.to.values;
    edge.label = isPlain ? shortened(shapeOf(type), 40) : "";
    const room = edge.label ? {width: textWidth(edge.label, "11px"), height: 12, labeloffset: 6} : {};
    Object.assign(edge, {v: edge.from.v, w: edge.to.v, ...room});
  }
  // Without edges, all boxes would stand in one wide row.
  if (boxes.length)
    layout(boxes, edges, {nodesep: 20, ranksep: 30, edgesep: 14, rankdir: edges.length ? "tb" : "lr"}, {});
}

function curveThrough([first, ...rest]) {
  const at = ({x, y}) => `${x.toFixed(1)} ${y.toFixed(1)}`;
  const bends = rest.slice(0, -1).map((point, place) => {
    const next = rest[place + 1];
    return `Q${at(point)} ${at(place === rest.length - 2 ? next : {x: (point.x + next.x) / 2, y: (point.y + next.y) / 2})}`;
  });
  return `M${at(first)}${bends.join("") || `L${at(rest[0])}`}`;
}

function boxElement(box) {
  const {width, height} = box;
  const label = [box.title, ...box.lines, box.changed && "changed", box.opens && "opens"].filter(Boolean);
  const transform = `translate(${box.x - width / 2} ${box.y - height / 2})`;
  const middle = width / 2 - (box.opens ? 7 : 0);
  return el(
    `g.box.${box.kind}`,
    {transform, tabindex: -1, role: "button", "aria-label": label.join(", ")},
    el("rect", {width, height, rx: box.values ? 15 : 6}),
    box.shown.map((line, row) =>
      el(row ? "text.line" : "text.title", {x: middle, y: 19.5 + row * LINE_HEIGHT}, line),
    ),
    box.opens ? el("path.chevron", {d: `M${width - 17} ${height / 2 - 5}l5 5l-5 5`}) : null,
    box.changed &&
      el("rect.changed", {x: -5, y: -5, width: 11, height: 11, rx: 6}, el("title", "Its weights changed")),
  );
}

function edgeElement(edge) {
  const values = edge.values.slice(0, 12).map((value) => `${value.name} ${value.type}`);
  return el(
    "g.edge",
    el("title", multiline(values.join("\n"))),
    el("path", {d: curveThrough(edge.points), "marker-end": "url(#arrow)"}),
    edge.label && el("text", {x: edge.x, y: edge.y + 4}, edge.label),
  );
}

// Where to look first: among the modules and weighted operators above `bottom`, or else at the highest box.
function middleOf(boxes, bottom) {
  const xs = boxes
    .filter((box) => box.y < bottom && (box.kind === "module" || box.kind === "weighted"))
    .map((box) => box.x)
    .sort((a, b) => a - b);
  return xs[xs.length >> 1] ?? boxes.reduce((a, b) => (b.y < a.y ? b : a), boxes[0])?.x ?? 0;
}

// Gives each box and edge its `element`, and returns the scrolling pane with a way to zoom it.
function drawCanvas(boxes, edges) {
  placeBoxes(boxes, edges);
  const arrow = {id: "arrow", viewBox: "0 0 8 8", refX: 7.5, refY: 4, markerWidth: 8, markerHeight: 8};
  const picture = el(
    "svg",
    el(
      "marker",
      {...arrow, markerUnits: "userSpaceOnUse", orient: "auto"},
      el("path", {d: "M0 .8L8 4L0 7.2z"}),
    ),
    edges.map((edge) => (edge.element = edgeElement(edge))),
    boxes.map((box) => (box.element = boxElement(box))),
  );
  const pane = el("div.canvas", {role: "group", "aria-label": "Graph"}, picture);
  let width, height;
  let scale = 1;
  const setScale = (wanted) => {
    const middle = (scrolled, shown) => (scrolled + shown / 2) / scale;
    const [x, y] = [middle(pane.scrollLeft, pane.clientWidth), middle(pane.scrollTop, pane.clientHeight)];
    scale = Math.min(Math.max(wanted, 0.05), 3);
    Object.assign(picture.style, {width: `${width * scale}px`, height: `${height * scale}px`});
    pane.scrollTo(x * scale - pane.clientWidth / 2, y * scale - pane.clientHeight / 2);
  };
  pane.addEventListener("wheel", (event) => {
    if (!event.ctrlKey) return;
    event.preventDefault();
    setScale(scale * Math.exp(-Math.max(-25, Math.min(event.deltaY, 25)) / 100));
  });
  pane.addEventListener("pointermove", (event) => {
    if (event.pointerType === "mouse" && event.buttons === 1 && !event.target.closest(".box"))
      pane.scrollBy(-event.movementX, -event.movementY);
  });
  return {
    pane,
    zoom: (factor) => setScale(scale * factor),
    fit: () => setScale(Math.min(1, (pane.offsetWidth - 2) / width, (pane.offsetHeight - 2) / height)),
    view: () => [scale, pane.scrollLeft, pane.scrollTop],
    // Once it is in the page: from an earlier `view`, or else as wide as the pane, unless that could not be read.
    start: ([earlier, x, y = 0] = []) => {
      const drawn = picture.getBBox();
      [width, height] = [drawn.width + 2 * MARGIN, drawn.height + 2 * MARGIN];
      picture.setAttribute("viewBox", `${drawn.x - MARGIN} ${drawn.y - MARGIN} ${width} ${height}`);
      setScale(earlier ?? Math.max(0.7, Math.min(1, (pane.clientWidth - 16) / width)));
      const middle = middleOf(boxes, drawn.y + pane.clientHeight / scale) - drawn.x + MARGIN;
      pane.scrollTo(x ?? middle * scale - pane.clientWidth / 2, y);
    },
  };
}
