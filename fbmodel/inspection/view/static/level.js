// One level of a graph, and how an address leads there.

function graphAt(number) {
  const stringAt = (place) => content.strings[place ?? 0];
  if (Array.isArray(content.graphs[number])) {
    const [values, inputs, outputs, nodes, groups] = content.graphs[number];
    const graph = (content.graphs[number] = {
      inputs,
      outputs,
      places: [inputs, outputs].map((ends) => new Map(ends.map((number, place) => [number, place]))),
      values: values.map(([name, type, slot = null, text], number) => ({
        name,
        number,
        type: stringAt(type),
        slot,
        text: stringAt(text),
        isFixed: slot !== null || text > 0,
        readers: [],
      })),
      nodes: nodes.map(([op, name, inputs, outputs, attributes, source, targets, ownInputs], number) => ({
        op: stringAt(op),
        name,
        inputs,
        outputs,
        attributes: attributes.map((pair) => pair.map(stringAt)),
        source: stringAt(source),
        targets,
        ownInputs,
        number,
      })),
      groups: groups.map(([name, kind, members], number) => ({name, kind: stringAt(kind), members, number})),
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

// The member of a group in which a node lies, if it does.
function memberHolding(group, node) {
  let member = node;
  while (member && member.parent !== group) member = member.parent;
  return member;
}

function groupPath(group) {
  return group ? (group.path ??= joined(groupPath(group.parent), group.name)) : "";
}

// A level is a group of a graph, with the `path` of the module whose slots that graph reads.
// It was opened from the level `above`, and its `caller` is the node that opens into its graph.
function methodLevel(model, method) {
  const graph = graphAt(method.graph);
  return {...method, model, method, graph, group: graph.groups.at(-1), steps: [method.number]};
}

// The level that one of a node's targets opens, without the way there.
function callee(level, [kind, first, second]) {
  const {model} = level;
  if (kind === "graph") return methodLevel(model, {...level.method, label: first, graph: second, kind: ""});
  if (kind === "function") return methodLevel(model, model.functions[first]);
  const method = model.modules.get(joined(level.path, first))?.methods.get(second);
  const label = second === "forward" ? first || second : joined(first, `${second}()`);
  return method && {...methodLevel(model, method), label};
}

// A step is "g3" for a group, or "n5.0" for what a node opens into.
function stepInto(level, step) {
  const [, groupNumber, nodeNumber, choice] = /^(?:g(\d+)|n(\d+)\.(\d+))$/.exec(step) ?? [];
  const [group, node] = [level.graph.groups[groupNumber], level.graph.nodes[nodeNumber]];
  const way = {above: level, steps: [...level.steps, step]};
  if (group?.parent === level.group)
    return {...level, ...way, group, label: groupName(level.graph, group), kind: group.kind};
  const inner =
    memberHolding(level.group, node) && node.targets[choice] && callee(level, node.targets[choice]);
  return inner && {...inner, ...way, caller: {level, node}};
}

// The level at which a node of this level is drawn.
function levelShowing(level, node) {
  const member = memberHolding(level.group, node);
  return nodesIn(level.graph, member).length > 1
    ? levelShowing(stepInto(level, `g${member.number}`), node)
    : level;
}

// A submodule's method where the model first calls it, so that there are levels above it to go back to.
function firstCall(model, wanted) {
  const tops = [...(model.modules.get("")?.methods.values() ?? [])];
  const reached = new Map(tops.map((method) => [method, methodLevel(model, method)]));
  for (const level of reached.values()) {
    if (level.method === wanted) return level;
    for (const node of level.graph.nodes) {
      node.targets.forEach((target, choice) => {
        const inner = callee(level, target);
        if (
          inner &&
          !reached.has(inner.method) &&
          `${wanted.path}.`.startsWith(inner.path && `${inner.path}.`)
        )
          reached.set(inner.method, stepInto(levelShowing(level, node), `n${node.number}.${choice}`));
      });
    }
  }
  return methodLevel(model, wanted);
}

// Where the steps lead from a method, as far as they do.
function levelAt(model, [number, ...steps]) {
  let level = firstCall(model, model.methods[Number(number)] ?? model.methods[0]);
  for (const step of steps) {
    const inner = stepInto(level, step);
    if (!inner) break;
    level = inner;
  }
  return level;
}

function levelsDownTo(level) {
  const levels = [];
  for (; level; level = level.above) levels.unshift(level);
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

function weightsOf(level, node) {
  return node.inputs.map((value) => tensorOf(level, level.graph.values[value])).filter(Boolean);
}

// What the nodes read, and all that they open into.
function weightsReached(top, ownNodes) {
  const weights = new Set();
  const reached = new Map([["", [top, ownNodes]]]);
  for (const [level, nodes] of reached.values()) {
    for (const node of nodes) {
      for (const value of node.inputs) weights.add(tensorOf(level, level.graph.values[value]));
      for (const target of node.targets) {
        const inner = callee(level, target);
        if (inner) reached.set(`${inner.method.graph} ${inner.path}`, [inner, inner.graph.nodes]);
      }
    }
  }
  return [...weights].filter(Boolean);
}

function sizeOfWeights(weights) {
  const distinct = new Map(weights.map((tensor) => [tensor.tiedTo ?? tensor.name, tensor.bytes]));
  return distinct.size ? size(sum(distinct.values())) : "";
}

// Exporters leave most matrices of a flat graph without a path, so each gets that of the node that reads it.
function inferredPaths(model) {
  const paths = new Map();
  const isLoose = (name) => !name.includes(".");
  if (model.modules.size > 1 || !model.methods.length || !model.tensors.some(({name}) => isLoose(name)))
    return paths;
  for (const {slot, readers} of graphAt(model.methods[0].graph).values)
    if (slot !== null && isLoose(slot)) paths.set(slot, groupPath(readers[0]?.parent));
  return paths;
}

// Where the levels of another model lead in this one, as far as their names agree.
function stepsLike(levels, model) {
  const method = model.methods.find(({label}) => label === levels[0].label);
  if (!method) return [];
  let level = levelAt(model, [method.number]);
  for (const {label, steps} of levels.slice(1)) {
    const boxes = level.group.members.map((member) => boxFor(level, memberOf(level.graph, member)));
    const ways = [steps.at(-1), ...boxes.flatMap((box) => box.steps)];
    const next = ways.map((step) => stepInto(level, step)).find((inner) => inner?.label === label);
    if (!next) break;
    level = next;
  }
  return level.steps;
}
