// The boxes to draw for one level, and the values that flow between them.

const MERGED_ENDS = 4;
const MOST_ENDS = 100;
const SHAPE_OPERATORS = new Set(
  "Cast Concat Expand Flatten Identity Reshape Shape Slice Split Squeeze Transpose Unsqueeze".split(" "),
);

// `steps` lead into it, and `opens` is the one that a click takes.
function boxFor(level, member) {
  const nodes = nodesIn(level.graph, member);
  if (nodes.length === 1) return nodeBox(level, nodes[0], member.members ? member.name : "");
  const used = [...new Set(nodes.slice(0, 100).map((node) => shortClass(node.op)))].sort(
    (a, b) => SHAPE_OPERATORS.has(a) - SHAPE_OPERATORS.has(b),
  );
  const sample = member.name ? member.kind : used.slice(0, 3).join(", ") + (used.length > 3 ? ", …" : "");
  const [key, title] = [`g${member.number}`, groupName(level.graph, member)];
  const lines = [sample, counted(nodes.length, "node")];
  return {level, key, nodes, kind: member.name ? "module" : "run", title, lines, steps: [key], opens: key};
}

// `scope` names the module of a flat graph in which the node is alone.
function nodeBox(level, node, scope) {
  const key = `n${node.number}`;
  const steps = node.targets.map((_, choice) => `${key}.${choice}`);
  const box = {level, key, node, steps, nodes: [node], title: shortClass(node.op)};
  const inner = steps.length === 1 && callee(level, node.targets[0]);
  if (inner) {
    const [[called]] = node.targets;
    const lines = [scope, called === "method" ? shortClass(inner.kind) : ""];
    return {
      ...box,
      kind: "module",
      title: called === "graph" ? box.title : inner.label,
      lines,
      opens: steps[0],
    };
  }
  const weights = weightsOf(level, node).map(({name, type}) => `${shortened(shortClass(name), 20)} ${type}`);
  const graphs = steps.length > 1 ? node.targets.map(([, name]) => name).join(", ") : "";
  const kind = weights.length ? "weighted" : SHAPE_OPERATORS.has(node.op) ? "shaping" : "operator";
  return {...box, kind, lines: [scope, graphs, ...weights.slice(0, 3)]};
}

// A value as the ends of a level show it. Where a trace had no name for one, the caller's is better.
function renamed(level, value) {
  const [taken, given] = level.graph.places.map((places) => places.has(value.number));
  const isUndefined = !value.maker && !value.isFixed && !taken;
  const type = isUndefined ? "(undefined)" : (tensorOf(level, value)?.type ?? (value.text || value.type));
  const isUnnamed = level.caller && (taken || given) && /^(input|extra_output)(_\d+)?$/.test(value.name);
  const outer = isUnnamed && passedAs(level, value, taken ? 0 : 1);
  return {...value, type, name: outer ? renamed(level.caller.level, outer).name : value.name};
}

function boxesAndEdges(level) {
  const {graph, group} = level;
  const inner = group.members.map((member) => boxFor(level, memberOf(graph, member)));
  for (const box of inner) {
    box.weights = weightsReached(level, box.nodes);
    box.changed = box.weights.some((tensor) => tensor.change);
    if (box.opens) box.lines.push(facts(box.lines.pop(), sizeOfWeights(box.weights)));
  }
  const boxOfNode = new Map(inner.flatMap((box) => box.nodes.map((node) => [node, box])));
  const flows = new Map();
  const flow = (number) =>
    flows.get(number) ??
    flows.set(number, {value: renamed(level, graph.values[number]), readers: new Set()}).get(number);
  const results = new Set(graph.outputs);
  if (!group.parent)
    for (const number of [...graph.inputs, ...graph.outputs]) flow(number).leaves = results.has(number);
  for (const [node, box] of boxOfNode) {
    for (const value of node.inputs.map((number) => graph.values[number]))
      if (value && !value.isFixed && boxOfNode.get(value.maker) !== box) flow(value.number).readers.add(box);
    for (const value of node.outputs.map((number) => graph.values[number]))
      if (value && (results.has(value.number) || value.readers.some((reader) => !boxOfNode.has(reader))))
        flow(value.number).leaves = true;
  }
  const all = [...flows.values()];
  for (const one of all) one.source = boxOfNode.get(one.value.maker);
  const places = new Map(inner.map((box, place) => [box, place]));
  const inputs = endBoxes(
    all.filter((one) => !one.source && !one.value.isFixed),
    "input",
    (one) => [...one.readers].map((box) => places.get(box)).join(),
  );
  for (const box of inputs) for (const one of box.flows) one.source = box;
  const outputs = endBoxes(
    all.filter((one) => one.leaves),
    "output",
    (one) => places.get(one.source),
  );
  for (const box of outputs) for (const one of box.flows) one.readers.add(box);
  labelEnds(level, [...inputs, ...outputs]);
  return {boxes: [...inputs, ...inner, ...outputs], edges: edgesOf(all, places)};
}

// Each says where it leads. Those that would look alike show more of their names, or else their kinds.
function labelEnds(level, ends) {
  const boxes = ends.filter((box) => box.values.length === 1);
  for (const box of level.above ? boxes : []) {
    const side = ENDS.indexOf(box.kind);
    const titles = outerNeighbours(level, box.values[0], side).map(({title}) => title);
    if (titles.length) box.lines.push(`${DIRECTIONS[side]} ${firstOf(titles)}`);
  }
  for (const alike of Map.groupBy(boxes, (box) => box.title).values()) {
    const names = alike.map((box) => box.values[0].name.split("/"));
    const start = names[0].findIndex((part, place) => names.some((other) => other[place] !== part));
    for (const [place, box] of alike.length > 1 ? alike.entries() : [])
      box.title = start < 0 ? `${box.title} (${box.kind})` : names[place].slice(start).join("/");
  }
}

// Many values of one family, such as a decoder's cache, share a box. So do many that go the same way.
function endBoxes(flows, kind, way) {
  const families = [...Map.groupBy(flows, (one) => one.value.name.replace(/[_.]?\d+/g, "")).values()];
  const ways = Map.groupBy(families.filter((family) => family.length <= MERGED_ENDS).flat(), way);
  const alike = [
    ...[...ways.values()].flatMap((same) => (same.length > MERGED_ENDS ? [same] : same.map((one) => [one]))),
    ...families.filter((family) => family.length > MERGED_ENDS),
  ];
  return (alike.length > MOST_ENDS ? [flows] : alike).map((same) => {
    const values = same.map((one) => one.value);
    const [title, line] =
      values.length > 1
        ? [counted(values.length, kind), `${withoutScope(values[0].name)}, …`]
        : [withoutScope(values[0].name), values[0].type];
    return {kind, key: kind + values[0].number, flows: same, values, title, lines: [line]};
  });
}
