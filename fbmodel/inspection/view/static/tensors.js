// The Tensors tab.

const tableState = {query: "", filter: "", column: null, descending: false};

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

function tensorColumns(model) {
  const figure = (title, field, kind = "") => ({
    title,
    kind: `number${kind}`,
    key: (t) => t.stats?.[field] ?? null,
    cell: (t) => decimal(t.stats?.[field], field === "deviation" ? 3 : digitsFor(t.stats)),
  });
  const statistics = [
    figure("Min", "least"),
    figure("Max", "greatest"),
    figure("Mean", "mean", ".optional"),
    figure("Std", "deviation", ".optional"),
    {
      title: "Histogram",
      kind: "plain",
      cell: (t) => (t.stats?.bars ? histogram(t.stats) : el("span.dim", t.noStats)),
    },
  ];
  return [
    {title: "Name", kind: "name", key: (t) => t.name, cell: (t) => [t.name, el("div.narrow", flags(t))]},
    {title: "Dtype", kind: "type", key: (t) => t.dtype, cell: (t) => t.dtype},
    {title: "Shape", kind: "type", key: (t) => t.elements, cell: (t) => `[${t.shape.join(", ")}]`},
    {title: "Size", kind: "number", key: (t) => t.bytes, cell: (t) => size(t.bytes)},
    ...(model.statistics ? statistics : []),
    content.changes && {
      title: "Change",
      kind: "plain",
      key: (t) => (t.change ? (t.change.relative ?? 0) : null),
      cell: changeText,
    },
    {
      title: "Notes",
      kind: "marks",
      key: (t) => t.marks.length + 9 * t.marks.includes("flagged") || null,
      cell: tensorMarks,
    },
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
  const onchange = () => {
    tableState.filter = choice.value;
    filter();
  };
  const option = (name) =>
    el("option", {value: name, selected: name === tableState.filter ? "" : null}, name || "All tensors");
  const choice = el(
    "select",
    {"aria-label": "Filter", onchange},
    ["", ...[...filters].sort(collator.compare)].map(option),
  );
  let sorted;
  const filter = () => {
    const matches = matcher(tableState.query);
    const passes = (tensor) => !choice.value || filtersOf(tensor).includes(choice.value);
    const found = sorted.filter((tensor) => passes(tensor) && matches(`${tensor.name} ${tensor.type}`));
    const total = counted(sorted.length, "tensor");
    fill(
      status,
      `${found.length === sorted.length ? total : `${count(found.length)} of ${total}`}, ${sizeOfWeights(found) || size(0)}`,
    );
    const cells = (tensor) => columns.map((column) => el(`td.${column.kind}`, column.cell(tensor)));
    appendRows(fill(body), found, (tensor) => el("tr", cells(tensor)));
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
  const search = searchBox("Search names, dtypes and shapes", tableState.query, (query) => {
    tableState.query = query;
    filter();
  });
  const hint = model.statistics
    ? null
    : el("span.dim.optional.hint", "For ranges, histograms and NaN, make the page with --stats.");
  return [
    el("div.toolbar", search, filters.size > 0 && choice, status, hint),
    el("div.scroll.flush", {tabindex: 0}, el("table.rows", el("thead", el("tr", headings)), body)),
  ];
}
