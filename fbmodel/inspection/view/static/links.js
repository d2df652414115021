// Where a value comes from and where it goes, across levels. Side 0 is its maker, and side 1 its readers.

const ENDS = ["input", "output"];
const DIRECTIONS = ["from", "to"];

// The boxes on one side of a value, each at the nearest level that draws it.
function neighbours(level, value, side, except) {
  const nodes = side ? value.readers : [value.maker].filter(Boolean);
  const members = new Set(nodes.map((node) => memberHolding(level.group, node)));
  const here = [...members].filter((member) => member && member !== except);
  const goesOn = members.has(undefined) || level.graph.places[side].has(value.number);
  return [
    ...here.map((member) => boxFor(level, member)),
    ...(goesOn ? outerNeighbours(level, value, side) : []),
  ];
}

function outerNeighbours(level, value, side) {
  const {above, caller} = level;
  if (level.group.parent) return neighbours(above, value, side, level.group);
  if (!caller) return [{level, key: ENDS[side] + value.number, title: `${ENDS[side]} ${value.name}`}];
  const passed = passedAs(level, value, side);
  const found = passed ? neighbours(above, passed, side) : [];
  return found.length ? found : [boxFor(above, caller.node)];
}

// The caller's value for one of a graph's ends. A nested graph reads outer values by their names.
function passedAs({graph, caller}, value, side) {
  const values = (side ? caller.node.outputs : caller.node.inputs).map((n) => caller.level.graph.values[n]);
  if (caller.node.targets[0][0] !== "graph") return values[graph.places[side].get(value.number)];
  return values.find((outer) => !side && outer?.name === value.name);
}

function graphAddress(level, ...more) {
  return address("graph", level.model.side, ...level.steps, ...more);
}

function boxLink({level, key}, ...children) {
  return el("a", {href: graphAddress(level, `@${key}`)}, children);
}
