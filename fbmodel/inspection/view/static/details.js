// The panel beside a graph: the details of a box, or of the whole level.

function fillPanel(panel, ...children) {
  fill(panel, children).scrollTop = 0;
}

function tensorDetails(tensor) {
  return [
    el("div.name", dotted(tensor.name)),
    el("div.type", `${tensor.type}, ${size(tensor.bytes)}`),
    tensorMarks(tensor),
    tensor.change && el("div", changeText(tensor)),
  ];
}

// With links to the boxes on each of `sides`, other than `own`.
function valueCell(level, value, sides, own) {
  if (!value) return el("td.dim", "(absent)");
  const tensor = tensorOf(level, value);
  if (tensor) return el("td.wrap", tensorDetails(tensor));
  const links = sides.map((side) => {
    const boxes = neighbours(level, value, side).filter((box) => box.level !== level || box.key !== own?.key);
    const link = (box, place) => [place ? ", " : `${DIRECTIONS[side]} `, boxLink(box, box.title)];
    return el("div.dim.links", boxes.map(link));
  });
  const {name, type} = renamed(level, value);
  return el("td.wrap", el("div.name", dotted(name)), el("div.type", type), links);
}

function nodeDetails(level, node) {
  const values = (title, numbers, side) =>
    listing(title, numbers, (number) => valueCell(level, level.graph.values[number], [side]));
  const graphs = node.targets.length > 1 ? [...node.targets.entries()] : [];
  return [
    node.name && el("p.name", node.name),
    node.source && el("p.source", el("span.dim", "Source "), dotted(node.source)),
    listing("Graphs", graphs, ([choice, [, name]]) =>
      el("td", el("a", {href: graphAddress(level, `n${node.number}.${choice}`)}, name)),
    ),
    listing("Attributes", node.attributes, ([name, value]) => [
      el("td.name", name),
      el("td.wrap.type", value),
    ]),
    values("Inputs", node.inputs.slice(0, node.ownInputs), 0),
    values("Read by its graphs", node.inputs.slice(node.ownInputs), 0),
    values("Outputs", node.outputs, 1),
  ];
}

function groupDetails(nodes, weights) {
  const uses = [...Map.groupBy(nodes, (node) => shortClass(node.op))].sort(
    (a, b) => b[1].length - a[1].length,
  );
  const cells = ([name, same]) => [el("td.name", name), el("td.number", count(same.length))];
  return [
    listing("Operators", uses, cells, 8),
    listing("Weights", weights, (tensor) => el("td.wrap", tensorDetails(tensor)), 6),
  ];
}

function boxDetails(level, box) {
  const sides = box.kind === "input" ? [0, 1] : [1, 0];
  const cell = (value) => valueCell(level, value, sides, box);
  if (box.values) return listing(capitalized(`${box.kind}s`), box.values, cell, 50);
  return [
    el("h2.wrap", box.node && box.kind !== "module" ? box.node.op : box.title),
    (box.kind === "module" || !box.node) && el("p.dim", facts(...box.lines)),
    box.node ? nodeDetails(level, box.node) : groupDetails(box.nodes, box.weights),
  ];
}

function levelDetails(level) {
  const {caller, group} = level;
  const nodes = nodesIn(level.graph, group);
  const weights = weightsReached(level, nodes);
  const isCall = !group.parent && caller?.node.targets.length === 1;
  return [
    el("h2.wrap", group.parent || !level.kind ? level.label : level.path || level.label),
    el("p.dim", facts(shortClass(level.kind), counted(nodes.length, "node"), sizeOfWeights(weights))),
    isCall ? nodeDetails(caller.level, caller.node) : groupDetails(nodes, weights),
    el(
      "p.dim.help",
      "Click a box with › to open it, and any other for its details. Arrow keys move, Enter opens and Escape goes back.",
    ),
  ];
}
