// Which edges of a level are drawn. A box names the values of those that are not.

// A value that more boxes read gets one edge, and the others name it.
const MOST_READERS = 5;
// Layout takes time for each row that an edge passes, so the longest give way to names too.
const MOST_ROWS_PASSED = 2500;

// `places` has each inner box's position.
function edgesOf(flows, places) {
  const edges = possibleEdges(flows, places);
  thinOutputs(edges, places);
  edges.sort((a, b) => a.rows - b.rows);
  dropLongest(edges);
  keepConnected(edges);
  for (const edge of edges.filter((edge) => !edge.isNeeded)) {
    const [box, side] = edge.to.kind === "output" ? [edge.from, "gives"] : [edge.to, "takes"];
    for (const value of edge.values) (box[side] ??= []).push(withoutScope(value.name));
  }
  return edges.filter((edge) => edge.isNeeded);
}

// One for each pair of boxes that a value joins. Of many that leave a box, the first is always needed.
function possibleEdges(flows, places) {
  const leaving = new Map();
  for (const {value, source, readers} of flows.filter((flow) => flow.source)) {
    const edges = leaving.get(source) ?? leaving.set(source, new Map()).get(source);
    const isNarrow = readers.size <= MOST_READERS && !(source.flows?.length > MOST_READERS);
    for (const to of readers) {
      const rows = Math.abs(places.get(to) - places.get(source)) || 1;
      const edge = edges.get(to) ?? edges.set(to, {from: source, to, values: [], rows}).get(to);
      edge.values.push(value);
      edge.isNeeded ||= isNarrow || to.kind === "output";
    }
  }
  return [...leaving.values()].flatMap((edges) => {
    const ordered = [...edges.values()].sort((a, b) => places.get(a.to) - places.get(b.to));
    for (const edge of ordered.length > MOST_READERS ? ordered.slice(0, 1) : ordered) edge.isNeeded = true;
    return ordered;
  });
}

// Outputs that many boxes give get one edge, from the last.
function thinOutputs(edges, places) {
  const toOutputs = edges.filter((edge) => edge.to.kind === "output");
  for (const entering of Map.groupBy(toOutputs, (edge) => edge.to).values()) {
    if (entering.length <= MOST_READERS) continue;
    entering.sort((a, b) => places.get(a.from) - places.get(b.from));
    for (const edge of entering.slice(0, -1)) edge.isNeeded = false;
  }
}

function dropLongest(shortestFirst) {
  let passed = 0;
  for (const edge of shortestFirst) edge.isNeeded &&= (passed += edge.rows) <= MOST_ROWS_PASSED;
}

// No box loses its last way in or out.
function keepConnected(shortestFirst) {
  for (const end of ["to", "from"]) {
    for (const edges of Map.groupBy(shortestFirst, (edge) => edge[end]).values())
      edges[0].isNeeded ||= !edges.some((edge) => edge.isNeeded);
  }
}
