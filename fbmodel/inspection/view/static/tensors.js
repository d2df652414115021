// The Tensors tab.

const ALL = "All tensors";
const tableState = {query: "", filter: ALL, column: null, descending: false};

// The names of the filters that a tensor passes.
function filtersOf({marks, stats, change}) {
  const named = marks.map((kind) => (kind === "flagged" ? "NaN or infinity" : kind));
  return [...named, stats?.nans && "NaN", stats?.infinities && "infinity", change?.verb].filter(Boolean);
}

function flags({stats}) {
  return [
    stats?.nans ? mark("flagged", `${count(stats.nans)} NaN`) : null,
    stats?.infinities ? mark("flagged", `${count(stats.infinities)} infinite`) : null,
  ];
}

function tensorMarks(tensor) {
  return [
    flags(tensor),
    tensor.marks
      .filter((kind) => kind !== "flagged")
      .map((kind) =>
        mark(kind, kind === "tied" ? `tied to ${shortened(tensor.tiedTo, 40)}` : kind, MARKS[kind]),
      ),
  ];
}

function histogram(stats) {
  const heights = [...stats.bars].map((digit) => parseInt(digit, 36));
  const outline = heights.map((height, bin) =>
    height ? `M${bin * 4} 20v-${Math.max(1, (height * 20) / 35)}h3V20z` : "",
  );
  const label = `Histogram from ${decimal(stats.least)} to ${decimal(stats.greatest)}`;
  return el(
    "svg.histogram",
    {width: 96, height: 20, role: "img", "aria-label": label},
    el("title", label),
    el("path", {d: outline.join("")}),
  );
}

// More where the values lie close together, far from zero.
function digitsFor(stats) {
  const closeness = Math.abs(stats?.least / (stats?.greatest - stats?.least));
  return closeness > 10 ? 6 : 3;
}

// A column with a `key` can be sorted by it.
function tensorColumns(model) {
  const column = (title, kind, key, cell = key) => ({title, kind, key, cell});
  const figure = (title, field, kind) => {
    const key = (t) => t.stats?.[field] ?? null;
    return column(title, kind, key, (t) => decimal(key(t), field === "deviation" ? 3 : digitsFor(t.stats)));
  };
  const statistics = [
    figure("Min", "least", "number"),
    figure("Max", "greatest", "number"),
    figure("Mean", "mean", "number.optional"),
    figure("Std", "deviation", "number.optional"),
    column("Histogram", "plain", null, (t) =>
      t.stats?.bars ? histogram(t.stats) : el("span.dim", t.noStats),
    ),
  ];
  return [
    {title: "Name", kind: "name", key: (t) => t.name, cell: (t) => [t.name, el("div.narrow", flags(t))]},
    column("Dtype", "type", (t) => t.dtype),
    {title: "Shape", kind: "type", key: (t) => t.elements, cell: (t) => `[${t.shape.join(", ")}]`},
    {title: "Size", kind: "number", key: (t) => t.bytes, cell: (t) => size(t.bytes)},
    ...(model.statistics ? statistics : []),
    content.changes &&
      column("Change", "plain", (t) => (t.change ? (t.change.relative ?? 0) : null), changeText),
    column("Notes", "marks", (t) => t.marks.length + 9 * t.marks.includes("flagged") || null, tensorMarks),
  ].filter(Boolean);
}

function sortedTensors(tensors, column, descending) {
  const keyed = tensors.map((tensor) => [column.key(tensor), tensor]);
  const compare = typeof keyed[0]?.[0] === "string" ? collator.compare : (a, b) => (a > b) - (a < b);
  keyed.sort(([a], [b]) =>
    a === null || b === null ? (a === null) - (b === null) : descending ? compare(b, a) : compare(a, b),
  );
  return keyed.map(([, tensor]) => tensor);
}

function tensorsView(model) {
  const columns = tensorColumns(model);
  const [body, status] = [el("tbody"), el("span.dim", {role: "status"})];
  const filters = new Set(model.tensors.flatMap(filtersOf));
  if (model.statistics) filters.add("NaN").add("NaN or infinity");
  const options = [ALL, ...[...filters].sort(collator.compare)].map((name) => [name, name]);
  const onchange = () => filter({filter: choice.value});
  const choice = dropdown({"aria-label": "Filter", onchange}, options, tableState.filter);
  let sorted;
  const filter = (changed) => {
    Object.assign(tableState, changed);
    const matches = matcher(tableState.query);
    const passes = (tensor) => choice.value === ALL || filtersOf(tensor).includes(choice.value);
    const found = sorted.filter((tensor) => passes(tensor) && matches(`${tensor.name} ${tensor.type}`));
    const share = found.length === sorted.length ? "" : `${count(found.length)} of `;
    fill(status, `${share}${counted(sorted.length, "tensor")}, ${sizeOfWeights(found) || size(0)}`);
    const cells = (tensor) => columns.map((column) => el(`td.${column.kind}`, column.cell(tensor)));
    fill(
      body,
      pagedRows(found, (tensor) => el("tr", cells(tensor))),
    );
  };
  const sort = () => {
    const column = columns.find(({title}) => title === tableState.column);
    sorted = column ? sortedTensors(model.tensors, column, tableState.descending) : model.tensors;
    columns.forEach((other, place) => {
      headings[place].ariaSort = other !== column ? null : tableState.descending ? "descending" : "ascending";
    });
    filter();
  };
  const headings = columns.map(({title, kind, key}) => {
    const onclick = () => {
      tableState.descending =
        tableState.column === title ? !tableState.descending : !["Name", "Dtype", "Min"].includes(title);
      tableState.column = title;
      sort();
    };
    return el(kind.startsWith("number") ? `th.${kind}` : "th", key ? el("button", {onclick}, title) : title);
  });
  sort();
  const search = searchBox("Search names, dtypes and shapes", tableState.query, (query) => filter({query}));
  const hint = el("span.dim.optional.hint", "For ranges, histograms and NaN, make the page with --stats.");
  return [
    el("div.toolbar", search, filters.size > 0 && choice, status, !model.statistics && hint),
    el("div.scroll.flush", {tabindex: 0}, el("table.rows", el("thead", el("tr", headings)), body)),
  ];
}
