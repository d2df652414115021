// Searching a method for boxes, through its groups and all that it calls.

const MOST_SEARCHED = 300000;
// It outlasts a level, so that one result after another can be visited.
let graphQuery = "";

// What finds a node, besides the path to it.
function nodeText(level, node) {
  let text = `${node.name} ${node.op}`;
  for (const number of node.outputs) text += ` ${level.graph.values[number]?.name ?? ""}`;
  for (const {name, type} of weightsOf(level, node)) text += ` ${name} ${type}`;
  return text;
}

function placeOf(level) {
  return joined(level.path, groupPath(level.group));
}

// Each member and each end of a graph, the nearest first. A graph that calls itself is followed once.
function searchIndex(top) {
  const entries = [];
  const waiting = [top];
  const isWithin = (inner, level) =>
    level && ((level.group === inner.group && level.path === inner.path) || isWithin(inner, level.above));
  for (const level of waiting) {
    if (entries.length > MOST_SEARCHED) break;
    const {graph, group} = level;
    for (const kind of group.parent ? [] : ENDS) {
      for (const {name, type, number} of graph[`${kind}s`].map((end) => renamed(level, graph.values[end])))
        entries.push({level, key: kind + number, title: name, text: `${name} ${type}`});
    }
    const place = placeOf(level);
    for (const member of group.members.map((number) => memberOf(graph, number))) {
      // A graph may have very many plain nodes, so those become boxes only if they are listed.
      const box = (member.members || member.targets.length > 0) && boxFor(level, member);
      const shown =
        box && `${member.name && joined(place, member.name)} ${joined(place, box.title)} ${box.lines}`;
      const text = box
        ? `${shown} ${box.node ? nodeText(level, box.node) : ""}`
        : joined(place, nodeText(level, member));
      entries.push({level, member, text});
      for (const step of box.steps ?? []) {
        const inner = stepInto(level, step);
        if (inner && !isWithin(inner, level)) waiting.push(inner);
      }
    }
  }
  return entries;
}

function resultCell(entry) {
  const box = entry.member ? boxFor(entry.level, entry.member) : entry;
  const path = joined(placeOf(entry.level), box.opens ? box.title : entry.member?.name);
  return el("td.wrap", boxLink(box, box.title, " ", el("span.dim", dotted(path ?? ""))));
}

function searchResults(top) {
  const entries = (top.method.searchIndex ??= searchIndex(top));
  const matches = matcher(graphQuery);
  const found = entries.filter((entry) => matches(entry.text));
  return [
    listing("Found", found, resultCell, 50) ?? el("p.dim", "Nothing matches."),
    entries.length > MOST_SEARCHED &&
      el("p.dim", `Only the nearest ${count(entries.length)} boxes were searched.`),
  ];
}

// The search box, whose results take the panel while it is in use. `restore` fills the panel otherwise.
function graphSearch(panel, top, restore) {
  const showResults = () => fillPanel(panel, el("div", {onkeydown: moveInResults}, searchResults(top)));
  const search = searchBox("Find a box", graphQuery, (query) => {
    graphQuery = query;
    if (query.trim()) showResults();
    else restore();
  });
  const moveInResults = (event) => {
    const row = event.target.closest("tr");
    const focus = (other) => other?.querySelector("a, button").focus();
    handleKey(event, {
      ArrowDown: () => focus(row.nextSibling),
      ArrowUp: () => (row.previousSibling ? focus(row.previousSibling) : search.focus()),
    });
  };
  const first = () => (graphQuery.trim() ? panel.querySelector("a") : null);
  search.addEventListener("focus", () => graphQuery.trim() && showResults());
  search.addEventListener("keydown", (event) =>
    handleKey(event, {Enter: () => first()?.click(), ArrowDown: () => first()?.focus()}),
  );
  return search;
}
