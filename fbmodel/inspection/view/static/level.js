// One level of a graph, and how an address leads there.

function graphAt(number) {
  const word = (place) => content.words[place ?? 0];
  if (Array.isArray(content.graphs[number])) {
    const [values, inputs, outputs, nodes, groups] = content.graphs[number];
    const graph = (content.graphs[number] = {
      inputs,
      outputs,
      places: [inputs, outputs].map((ends) => new Map(ends.map((number, place) => [number, place]))),
      values: values.map(([name, type, slot = null, text], number) => ({
        name,
        number,
        type: word(type),
        slot,
        text: word(text),
        readers: [],
      })),
      nodes: nodes.map(([op, name, inputs, outputs, attributes, source, targets, ownInputs], number) => ({
        op: word(op),
        name,
        inputs,
        outputs,
        attributes: attributes.map((pair) => pair.map(word)),
        source: word(source),
        targets,
        ownInputs,
        number,
      })),
      groups: groups.map(([name, kind, members], number) => ({name, kind: word(kind), members, number})),
    });
    for (const node of graph.nodes) {
      for (const value of node.inputs) graph.values[value]?.readers.push(node);
      for (const value of node.outputs) if (value >= 0) graph.values[value].maker = node;
    }
    for (const group of graph.groups)
      for (const member of group.members) memberOf(graph, member).parent = group;
  }
  return content.graphs[number];
}

function memberOf(graph, member) {
  return member < 0 ? graph.groups[~member] : graph.nodes[member];
}

function nodesIn(graph, item) {
  return item.members
    ? (item.nodes ??= item.members.flatMap((member) => nodesIn(graph, memberOf(graph, member))))
    : [item];
}

// A level is a group of a graph, with the module whose slots that graph reads.
function topLevel(model, label, number, path, kind, steps, call = null) {
  const graph = graphAt(number);
  return {model, label, graph, group: graph.groups.at(-1), path, kind, steps, call};
}

function callee(level, [kind, first, second]) {
  if (kind === "graph") return {label: first, graph: second, path: level.path, kind: ""};
  if (kind === "function") {
    const [name, graph] = level.model.functions[first];
    return {label: name, graph, path: "", kind: "function"};
  }
  const module = level.model.modules.get(joined(level.path, first));
  const label = second === "forward" ? first || second : joined(first, `${second}()`);
  return module?.methods.has(second)
    ? {label, graph: module.methods.get(second), path: module.path, kind: module.kind}
    : null;
}

// A step is "g3" for a group, or "n5.0" for what a node opens into.
function stepInto(level, step) {
  const [, group, node, choice] = /^(?:g(\d+)|n(\d+)\.(\d+))$/.exec(step) ?? [];
  const steps = [...level.steps, step];
  if (level.graph.groups[group]?.parent === level.group) {
    const inner = level.graph.groups[group];
    return {...level, label: groupName(level.graph, inner), group: inner, kind: inner.kind, steps};
  }
  const call = level.graph.nodes[node];
  const found = call?.targets[choice] && callee(level, call.targets[choice]);
  return found
    ? topLevel(level.model, found.label, found.graph, found.path, found.kind, steps, {level, node: call})
    : null;
}

// The levels from a method down to where the steps lead, as far as they do.
function levelsAt(model, [number, ...steps]) {
  const method = model.methods[number] ?? model.methods[0];
  const levels = [topLevel(model, method.label, method.graph, method.path, method.kind, [method.number])];
  for (const step of steps) {
    const next = stepInto(levels.at(-1), step);
    if (!next) break;
    levels.push(next);
  }
  return levels;
}

function groupName(graph, group) {
  if (group.name) return group.name;
  const ends = [group.members[0], group.members.at(-1)].map((member) => memberOf(graph, member));
  if (ends.every((end) => end.members && end.name)) return `${ends[0].name} … ${ends[1].name}`;
  const nodes = nodesIn(graph, group);
  return `nodes ${count(nodes[0].number + 1)}–${count(nodes.at(-1).number + 1)}`;
}

// A slot lies in the level's module, while a constant has its whole name.
function tensorOf(level, value) {
  return value && value.slot !== null
    ? level.model.tensorsByName.get(joined(value.text ? "" : level.path, value.slot))
    : undefined;
}

function weightsOf(level, nodes) {
  const tensors = nodes.flatMap((node) =>
    node.inputs.map((value) => tensorOf(level, level.graph.values[value])),
  );
  return [...new Set(tensors.filter(Boolean))];
}

// Constants belong to no module, so they are looked for in all that the nodes open into.
function reachesChangedConstant(top, ownNodes) {
  if (!treeOf(top.model).branches.get("(constants)")?.changed) return false;
  const reached = new Map([["", [top, ownNodes]]]);
  for (const [level, nodes] of reached.values()) {
    if (weightsOf(level, nodes).some((tensor) => tensor.change && isConstant(tensor))) return true;
    for (const target of nodes.flatMap((node) => node.targets)) {
      const found = callee(level, target);
      if (!found) continue;
      const inner = {model: top.model, graph: graphAt(found.graph), path: found.path};
      reached.set(`${found.graph} ${found.path}`, [inner, inner.graph.nodes]);
    }
  }
  return false;
}

// Exporters leave most matrices of a flat graph without a path, so each gets that of the node that reads it.
function homesOfLooseTensors(model) {
  const homes = new Map();
  const isLoose = (name) => !name.includes(".");
  if (model.modules.size > 1 || !model.methods.length || !model.tensors.some(({name}) => isLoose(name)))
    return homes;
  const pathOf = (group) => (group ? (group.path ??= joined(pathOf(group.parent), group.name)) : "");
  for (const {slot, readers} of graphAt(model.methods[0].graph).values)
    if (slot !== null && isLoose(slot)) homes.set(slot, pathOf(readers[0]?.parent));
  return homes;
}

// Where the levels of another model lead in this one, as far as their names agree.
function stepsLike(levels, model) {
  const method = model.methods.find(({label}) => label === levels[0].label);
  if (!method) return [];
  let [level] = levelsAt(model, [method.number]);
  for (const {label} of levels.slice(1)) {
    const boxes = level.group.members.map((member) => boxFor(level, memberOf(level.graph, member)));
    const next = boxes
      .filter((box) => box.opens)
      .map((box) => stepInto(level, box.opens))
      .find((inner) => inner.label === label);
    if (!next) break;
    level = next;
  }
  return level.steps;
}
