// Searching a method for boxes, through its groups and all that it calls.

const MOST_SEARCHED = 300000;
// It outlasts a level, so that one result after another can be visited.
let graphQuery = "";

// What a level draws, each with its dotted `path` and the `text` that finds it.
function entriesOf(level) {
  const {graph, group} = level;
  const prefix = joined(level.path, groupPath(group));
  const inner = group.members.map((number) => {
    const member = memberOf(graph, number);
    const {key, node, title, lines, steps} = boxFor(level, member);
    const made = node?.outputs.map((value) => graph.values[value]?.name) ?? [];
    const path = joined(
      prefix,
      member.name && member.members ? member.name : steps.length ? title : node.name || made[0] || "",
    );
    const read = node?.inputs.map((value) => tensorOf(level, graph.values[value])?.name);
    return {
      level,
      key,
      title,
      steps,
      path,
      text: `${path} ${title} ${lines} ${node ? [node.op, node.name, made, read] : ""}`,
    };
  });
  const ends = (group.parent ? [] : [graph.inputs, graph.outputs]).flatMap((numbers, side) =>
    numbers.map((number) => {
      const {name, type} = renamed(level, graph.values[number]);
      const path = `${ENDS[side]} of ${prefix || level.label}`;
      return {level, key: ENDS[side] + number, title: name, steps: [], path, text: `${name} ${type}`};
    }),
  );
  return [...ends, ...inner];
}

// The nearest first. A graph that calls itself is followed once.
function searchIndex(top) {
  const entries = [];
  const waiting = [top];
  const isWithin = (inner, level) =>
    level && ((level.group === inner.group && level.path === inner.path) || isWithin(inner, level.above));
  for (const level of waiting) {
    if (entries.length > MOST_SEARCHED) break;
    for (const entry of entriesOf(level)) {
      entries.push(entry);
      for (const inner of entry.steps.map((step) => stepInto(level, step)))
        if (inner && !isWithin(inner, level)) waiting.push(inner);
    }
  }
  return entries;
}

function searchResults(top) {
  const entries = (top.method.searchIndex ??= searchIndex(top));
  const matches = matcher(graphQuery);
  const found = entries.filter((entry) => matches(entry.text));
  const row = (entry) => el("td.wrap", boxLink(entry, entry.title, " ", el("span.dim", dotted(entry.path))));
  return [
    listing("Found", found, row, 50) ?? el("p.dim", "Nothing matches."),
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
