// The Graph tab: a way back, the picture of one level, and the details of what is selected.

const LISTED_METHODS = 2000;
// Set before going to another level: which of its boxes to start on.
let arrival = null;
let lastSteps = [];

function graphView(model, steps) {
  const levels = levelsAt(model, steps);
  const level = levels.at(-1);
  const linkTo = (...path) => address("graph", model.side, ...path);
  const {boxes, edges} = boxesAndEdges(level);
  const canvas = drawCanvas(boxes, edges);
  const panel = el("aside.details", {"aria-label": "Details", tabindex: 0});
  let selected = null;
  const select = (box) => {
    selected = box;
    for (const other of boxes) {
      other.element.classList.toggle("selected", other === box);
      other.element.tabIndex = other === (box ?? boxes[0]) ? 0 : -1;
    }
    for (const edge of edges) edge.element.classList.toggle("selected", edge.from === box || edge.to === box);
    fill(panel, box ? boxDetails(level, box, linkTo) : levelDetails(level, linkTo));
  };
  const open = (box) => box?.opens && location.assign(linkTo(...level.steps, box.opens));
  const goUp = () => levels.length > 1 && location.assign(linkTo(...levels.at(-2).steps));
  for (const box of boxes) {
    box.element.addEventListener("focus", () => select(box));
    box.element.addEventListener("click", () => open(box));
  }
  const reading = boxes.toSorted((a, b) => a.y - b.y || a.x - b.x);
  const move = (by) =>
    reading[
      Math.max(0, Math.min(selected ? reading.indexOf(selected) + by : 0, reading.length - 1))
    ]?.element.focus();
  const follow = (near, far, by) => {
    const next = edges.filter((edge) => edge[near] === selected).map((edge) => edge[far]);
    if (next.length)
      next
        .reduce((a, b) => (Math.abs(b.y - selected.y) < Math.abs(a.y - selected.y) ? b : a))
        .element.focus();
    else move(by);
  };
  // A node with several graphs lists them in the panel.
  const enter = () => (selected?.opens ? open(selected) : panel.querySelector("a")?.focus());
  canvas.pane.addEventListener("keydown", (event) => handleKey(event, {Enter: enter, " ": enter}));
  canvas.pane.addEventListener("click", (event) => event.target.closest(".box") || select(null));
  const [zoomIn, zoomOut] = [() => canvas.zoom(1.25), () => canvas.zoom(0.8)];
  pageKeys = {
    Escape: goUp,
    Backspace: goUp,
    "+": zoomIn,
    "=": zoomIn,
    "-": zoomOut,
    0: canvas.fit,
    ArrowDown: () => follow("from", "to", 1),
    ArrowUp: () => follow("to", "from", -1),
    ArrowRight: () => move(1),
    ArrowLeft: () => move(-1),
  };
  const reveal = (box) => {
    box.element.focus({preventScroll: true});
    box.element.scrollIntoView({block: "center", inline: "center"});
    select(box);
  };
  const choose = (node, href) =>
    href === location.hash ? reveal(boxes.find((box) => box.node === node)) : (arrival = node);
  const search = nodeSearch(
    panel,
    (query) => foundNodes(levels[0], query, linkTo, choose),
    () => select(null),
  );
  stepsIn = (other) => (other === model ? level.steps : stepsLike(levels, other));
  const wanted = arrival;
  const leftStep = level.steps.every((step, place) => step === lastSteps[place])
    ? lastSteps[level.steps.length]
    : undefined;
  [arrival, lastSteps, model.shownSteps] = [null, level.steps, level.steps];
  select(null);
  afterShowing = (hadFocus) => {
    canvas.start();
    const box = boxes.find((box) =>
      wanted
        ? box.node === wanted
        : leftStep && (box.opens === leftStep || leftStep.startsWith(`n${box.node?.number}.`)),
    );
    if (box) reveal(box);
    else if (hadFocus) canvas.pane.focus();
  };
  return [
    el(
      "div.toolbar",
      el("button.back", {onclick: goUp, disabled: levels.length > 1 ? null : "", title: "Escape"}, "← Back"),
      el(
        "nav.trail",
        {"aria-label": "Levels"},
        levels.map((above) =>
          above === level
            ? el("strong", shortened(above.label, 40))
            : el("a", {href: linkTo(...above.steps)}, shortened(above.label, 40)),
        ),
      ),
      methodChoice(model, levels[0].steps[0], linkTo),
      search,
      el(
        "span.zoom",
        el("button", {onclick: zoomOut, "aria-label": "Zoom out"}, "−"),
        el("button", {onclick: zoomIn, "aria-label": "Zoom in"}, "+"),
        el("button", {onclick: canvas.fit}, "Fit"),
      ),
    ),
    el("div.split", canvas.pane, panel),
  ];
}

// Choosing does not leave the list, since arrow keys choose each entry on their way.
function methodChoice(model, current, linkTo) {
  if (model.methods.length < 2) return null;
  const listed = model.methods.filter(
    (method) => method.number < LISTED_METHODS || method.number === current,
  );
  const choice = el(
    "select",
    {id: "method", "aria-label": "Method", onchange: () => location.assign(linkTo(choice.value))},
    listed.map((method) => el("option", {value: method.number}, shortened(method.label, 80))),
  );
  choice.value = current;
  return choice;
}

function valueCells(level, value) {
  if (!value) return el("td.dim", "(absent)");
  const tensor = tensorOf(level, value);
  const what = tensor ? `${tensor.type}, ${size(tensor.bytes)}` : value.text || value.type;
  return el(
    "td.wrap",
    el("div.name", dotted(tensor?.name ?? renamed(level, value).name)),
    what ? el("div.type", what) : null,
    tensor ? tensorMarks(tensor) : null,
    tensor?.change ? el("div", changeText(tensor)) : null,
  );
}

function nodeDetails(level, node, linkTo) {
  const values = (title, numbers) =>
    listing(title, numbers, (number) => valueCells(level, level.graph.values[number]));
  return [
    node.name ? el("p.name", node.name) : null,
    node.source ? el("p.source", el("span.dim", "Source "), dotted(node.source)) : null,
    node.targets.length > 1
      ? listing("Graphs", [...node.targets.entries()], ([choice, [, name]]) =>
          el("td", el("a", {href: linkTo(...level.steps, `n${node.number}.${choice}`)}, name)),
        )
      : null,
    listing("Attributes", node.attributes, ([name, value]) => [
      el("td.name", name),
      el("td.wrap.type", value),
    ]),
    values("Inputs", node.inputs.slice(0, node.ownInputs)),
    values("Read by its graphs", node.inputs.slice(node.ownInputs)),
    values("Outputs", node.outputs),
  ];
}

function groupDetails(level, nodes) {
  const uses = [...Map.groupBy(nodes, (node) => shortClass(node.op))].sort(
    (a, b) => b[1].length - a[1].length,
  );
  return [
    listing(
      "Operators",
      uses,
      ([name, same]) => [el("td.name", name), el("td.number", count(same.length))],
      8,
    ),
    listing(
      "Weights",
      weightsOf(level, nodes),
      (tensor) => valueCells({...level, path: ""}, {slot: tensor.name}),
      6,
    ),
  ];
}

function boxDetails(level, box, linkTo) {
  if (box.values)
    return listing(
      box.kind === "input" ? "Inputs" : "Outputs",
      box.values,
      (value) => valueCells(level, value),
      50,
    );
  return [
    el("h2.wrap", box.node && box.kind !== "module" ? box.node.op : box.title),
    box.kind === "module" || !box.node ? el("p.dim", box.lines.filter(Boolean).join(" · ")) : null,
    box.node ? nodeDetails(level, box.node, linkTo) : groupDetails(level, box.nodes),
  ];
}

function levelDetails(level, linkTo) {
  const nodes = nodesIn(level.graph, level.group);
  const branch = level.group.parent ? null : branchAt(level.model, level.path);
  const facts = [shortClass(level.kind), counted(nodes.length, "node"), branch?.bytes && size(branch.bytes)];
  const isCall = !level.group.parent && level.call?.node.targets.length === 1;
  return [
    el("h2.wrap", level.group.parent ? level.label : level.path || level.label),
    el("p.dim", facts.filter(Boolean).join(" · ")),
    isCall ? nodeDetails(level.call.level, level.call.node, linkTo) : groupDetails(level, nodes),
    el(
      "p.dim.help",
      "Click a box with › to open it, and any other for its details. Arrow keys move, Enter opens and Escape goes back.",
    ),
  ];
}
