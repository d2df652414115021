// Searching a method for nodes, through its groups and all that it calls.

const MOST_SEARCHED = 300000;
// It outlasts a level, so that one result after another can be visited.
let nodeQuery = "";

// The level at which a node of this level's graph is drawn.
function levelShowing(level, node) {
  const groups = [];
  for (let group = node.parent; group.parent; group = group.parent) {
    if (nodesIn(level.graph, group).length > 1) groups.unshift(group);
  }
  return groups.reduce((outer, group) => stepInto(outer, `g${group.number}`), level);
}

function nodeName(level, node) {
  const called = node.targets[0]?.[0] === "method" && node.targets[0][1];
  return joined(level.path, called || node.name || level.graph.values[node.outputs[0]]?.name || "");
}

// The nearest first, each with the top level of its graph. A graph that calls itself is followed once.
function nodesMatching(top, matches) {
  const found = [];
  let searched = 0;
  const waiting = [top];
  for (const level of waiting) {
    if (searched > MOST_SEARCHED) return {found, isWhole: false};
    for (const node of level.graph.nodes) {
      searched += 1;
      const weights = node.inputs.map((value) => tensorOf(level, level.graph.values[value])?.name);
      if (matches([node.op, nodeName(level, node), ...weights].join(" "))) found.push({level, node});
      node.targets.forEach((_, choice) => {
        const inner = stepInto(levelShowing(level, node), `n${node.number}.${choice}`);
        let caller = level;
        while (caller && (caller.graph !== inner?.graph || caller.path !== inner.path))
          caller = caller.call?.level;
        if (inner && !caller) waiting.push(inner);
      });
    }
  }
  return {found, isWhole: true};
}

function foundNodes(top, query, linkTo, choose) {
  const {found, isWhole} = nodesMatching(top, matcher(query));
  const list = listing(
    "Found",
    found,
    ({level, node}) => {
      const href = linkTo(...levelShowing(level, node).steps);
      return el(
        "td.wrap",
        el("a", {href, onclick: () => choose(node, href)}, shortClass(node.op)),
        " ",
        el("span.dim", dotted(nodeName(level, node))),
      );
    },
    50,
  );
  list?.addEventListener("keydown", (event) => {
    const row = event.target.closest("tr");
    const focus = (other) => other?.querySelector("a, button").focus();
    handleKey(event, {
      ArrowDown: () => focus(row.nextSibling),
      ArrowUp: () =>
        row.previousSibling ? focus(row.previousSibling) : document.querySelector("[type=search]").focus(),
    });
  });
  return [
    list ?? el("p.dim", "No node matches."),
    isWhole ? null : el("p.dim", `Only the nearest ${count(MOST_SEARCHED)} nodes were searched.`),
  ];
}

// The search box, whose results take the panel while it is in use. `restore` fills the panel otherwise.
function nodeSearch(panel, results, restore) {
  const search = searchBox("Find a node", nodeQuery, (query) => {
    nodeQuery = query;
    if (query.trim()) fill(panel, results(query));
    else restore();
  });
  const first = () => (nodeQuery.trim() ? panel.querySelector("a") : null);
  search.addEventListener("focus", () => nodeQuery.trim() && fill(panel, results(nodeQuery)));
  search.addEventListener("keydown", (event) =>
    handleKey(event, {Enter: () => first()?.click(), ArrowDown: () => first()?.focus()}),
  );
  return search;
}
