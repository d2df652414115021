// The boxes to draw for one level, and the values that flow between them.

const MERGED_ENDS = 4;
const MOST_ENDS = 100;
const SHAPE_OPERATORS = new Set([
  "Cast",
  "Concat",
  "Expand",
  "Flatten",
  "Identity",
  "Reshape",
  "Shape",
  "Slice",
  "Split",
  "Squeeze",
  "Transpose",
  "Unsqueeze",
]);

function boxFor(level, item) {
  const nodes = nodesIn(level.graph, item);
  const weights = weightsOf(level, nodes);
  const changed = weights.some((tensor) => tensor.change) || reachesChangedConstant(level, nodes);
  if (item.members && nodes.length > 1) {
    const bytes = weights.reduce((sum, tensor) => sum + tensor.bytes, 0);
    const used = [...new Set(nodes.slice(0, 100).map((node) => shortClass(node.op)))].sort(
      (a, b) => SHAPE_OPERATORS.has(a) - SHAPE_OPERATORS.has(b),
    );
    const sample = item.name ? item.kind : used.slice(0, 3).join(", ") + (used.length > 3 ? ", …" : "");
    const lines = [sample, [counted(nodes.length, "node"), bytes && size(bytes)].filter(Boolean).join(" · ")];
    return {
      nodes,
      kind: item.name ? "module" : "run",
      title: groupName(level.graph, item),
      lines,
      changed,
      opens: `g${item.number}`,
    };
  }
  const [node] = nodes;
  const inner = node.targets.length === 1 && callee(level, node.targets[0]);
  const opens = inner ? `n${node.number}.0` : null;
  if (inner && node.targets[0][0] === "method") {
    const branch = node.targets[0][1] ? branchAt(level.model, inner.path) : null;
    const lines = [
      [shortClass(inner.kind), branch?.bytes ? size(branch.bytes) : branch?.tiedBytes && "tied"]
        .filter(Boolean)
        .join(" · "),
    ];
    return {
      nodes,
      node,
      kind: "module",
      title: inner.label,
      lines,
      changed: changed || branch?.changed > 0,
      opens,
    };
  }
  const branches = node.targets.length > 1 ? node.targets.map(([, name]) => name).join(", ") : "";
  const lines = [
    item.members ? item.name : "",
    branches,
    ...weights.slice(0, 3).map((tensor) => `${shortened(shortClass(tensor.name), 20)} ${tensor.type}`),
  ];
  const kind = inner
    ? "module"
    : weights.length
      ? "weighted"
      : SHAPE_OPERATORS.has(node.op)
        ? "shaping"
        : "operator";
  const title = inner && node.targets[0][0] === "function" ? inner.label : shortClass(node.op);
  return {nodes, node, kind, title, lines, changed, opens};
}

// A value as the ends of a level show it. Where a trace had no name for one, the caller's is better.
function renamed(level, value) {
  const {graph, call} = level;
  const [taken, given] = graph.places;
  const isUndefined = !value.maker && value.slot === null && !value.text && !taken.has(value.number);
  const type = isUndefined ? "(undefined)" : (tensorOf(level, value)?.type ?? (value.text || value.type));
  const number = call?.node.inputs[taken.get(value.number)] ?? call?.node.outputs[given.get(value.number)];
  const outer =
    /^(input|extra_output)(_\d+)?$/.test(value.name) &&
    call?.node.targets[0][0] === "method" &&
    call.level.graph.values[number];
  return {...value, type, name: outer ? renamed(call.level, outer).name : value.name};
}

function boxesAndEdges(level) {
  const {graph, group} = level;
  const inner = group.members.map((member) => boxFor(level, memberOf(graph, member)));
  const homes = new Map(inner.flatMap((box) => box.nodes.map((node) => [node, box])));
  const flows = new Map();
  const flow = (number) =>
    flows.get(number) ??
    flows.set(number, {value: renamed(level, graph.values[number]), readers: new Set()}).get(number);
  const results = new Set(graph.outputs);
  if (!group.parent)
    for (const number of [...graph.inputs, ...graph.outputs]) flow(number).leaves = results.has(number);
  for (const [node, box] of homes) {
    for (const number of node.inputs) {
      const value = graph.values[number];
      if (value && value.slot === null && !value.text && homes.get(value.maker) !== box)
        flow(number).readers.add(box);
    }
    for (const number of node.outputs) {
      if (
        number >= 0 &&
        (results.has(number) || graph.values[number].readers.some((reader) => !homes.has(reader)))
      )
        flow(number).leaves = true;
    }
  }
  const all = [...flows.values()];
  for (const one of all) one.source = homes.get(one.value.maker);
  const places = new Map(inner.map((box, place) => [box, place]));
  const inputs = endBoxes(
    all.filter((one) => !one.source && one.value.slot === null && !one.value.text),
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
  return {
    boxes: [...inputs, ...inner, ...outputs],
    edges: edgesOf(
      all.filter((one) => one.source),
      places,
    ),
  };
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
    return {kind, flows: same, values, title, lines: [line]};
  });
}
