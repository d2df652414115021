// The Sizes tab.

const HUES = 6;
const MARKS = {
  tied: "the same bytes as another tensor, counted once",
  constant: "lies in a graph, and has no name of its own",
  borrowed: "lies in the base file",
  prepared: "the engine reads it where it lies",
  packed: "the engine makes its own copy at each start",
};

function marksOf(branch) {
  if (branch.tensor) return tensorMarks(branch.tensor);
  return [...branch.marks].map(([kind, n]) =>
    mark(kind, n === branch.tensors ? kind : `${count(n)} ${kind}`, MARKS[kind]),
  );
}

function sizesView(model) {
  const root = treeOf(model);
  const dtypes = [...root.dtypes].sort((a, b) => b[1] - a[1]);
  const hues = new Map(dtypes.map(([dtype], place) => [dtype, `hue${Math.min(place, HUES - 1)}`]));
  const sum = (items, bytes) => items.reduce((total, item) => total + bytes(item), 0);
  const assets = sum(model.assets, ([, bytes]) => bytes);
  const borrowed =
    sum(model.assets, ([, bytes, lent]) => bytes * lent) +
    sum(model.tensors, (tensor) =>
      tensor.tiedTo === null && tensor.marks.includes("borrowed") ? tensor.bytes : 0,
    );
  const parts = [
    ...dtypes.map(([dtype, bytes]) => [dtype, bytes, hues.get(dtype)]),
    ["assets", assets, "assets"],
    ["all else", model.file_bytes + borrowed - root.bytes - assets, "rest"],
  ].filter(([, bytes]) => bytes > 0);
  const whole = sum(parts, ([, bytes]) => bytes);
  const cells = (branch) => [
    el("td.number.optional", branch.elements ? amount(branch.elements) : ""),
    el(
      "td.number",
      branch.bytes
        ? size(branch.bytes)
        : branch.tiedBytes
          ? el("span.dim", `(${size(branch.tiedBytes)})`)
          : "",
    ),
    el("td.number.dim.optional", branch.bytes ? percent(branch.bytes, root.bytes) : ""),
    el(
      "td.share",
      bar([
        ...dtypes.map(([dtype]) => [branch.dtypes.get(dtype) / root.bytes, hues.get(dtype), dtype]),
        [branch.bytes ? 0 : branch.tiedBytes / root.bytes, "hatched", "tied"],
      ]),
    ),
    el("td.marks", marksOf(branch)),
  ];
  const headings = [
    el("th", "Module"),
    el("th.number.optional", "Parameters"),
    el("th.number", "Size"),
    el("th.number.optional", "Share"),
    el("th.share", "By dtype"),
    el("th.marks", "Notes"),
  ];
  const explained = Object.entries(MARKS).filter(([kind]) => root.marks.has(kind));
  return el(
    "div.scroll",
    el(
      "section.card.whole",
      bar(parts.map(([label, bytes, hue]) => [bytes / whole, hue, label])),
      el(
        "p.legend",
        parts.map(([label, bytes, hue]) =>
          el("span", el(`i.${hue}`), `${label} `, el("span.dim", size(bytes))),
        ),
      ),
      borrowed ? el("p.dim", `${size(borrowed)} of this is borrowed, and lies in the base.`) : null,
      explained.length
        ? el(
            "p.legend",
            explained.map(([kind, meaning]) => el("span", mark(kind), el("span.dim", meaning))),
          )
        : null,
    ),
    el("section.card", treeTable(root, model, headings, orderedChildren, cells)),
  );
}
