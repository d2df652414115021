// The Sizes tab.

const HUES = 6;
const MARKS = {
  tied: "the same bytes as another tensor, counted once",
  shared: "some or all of its bytes are counted with another tensor, or repeat",
  compressed: "takes less in the file than in memory",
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

// The parts of the model's own files, each as [label, bytes, hue].
function partsOfFile(model, hues) {
  const byDtype = Map.groupBy(model.tensors, (tensor) => tensor.dtype);
  const parts = [
    ...[...hues].map(([dtype, hue]) => [dtype, sum(byDtype.get(dtype).map((tensor) => tensor.stored)), hue]),
    ["assets", sum(model.assets.map(([, bytes, isBorrowed]) => (isBorrowed ? 0 : bytes))), "assets"],
  ];
  // ONNX can store integers in fewer bytes than their type has, and NPZ can compress text.
  const rest = model.file_bytes - sum(parts.map(([, bytes]) => bytes));
  return [...parts, [rest < 0 ? "saved by encoding" : "all else", rest, "rest"]].filter(([, bytes]) => bytes);
}

function sizesView(model) {
  const root = treeOf(model);
  const dtypes = [...root.dtypes].sort((a, b) => b[1] - a[1]);
  const hues = new Map(dtypes.map(([dtype], place) => [dtype, `hue${Math.min(place, HUES - 1)}`]));
  const parts = partsOfFile(model, hues);
  const exact = (bytes) =>
    el("span.dim", {title: `${count(bytes)} bytes`}, bytes < 0 ? `−${size(-bytes)}` : size(bytes));
  const hasFileColumn = root.stored !== root.bytes;
  const cells = (branch) => [
    el("td.number.optional", branch.elements ? amount(branch.elements) : ""),
    el(
      "td.number",
      branch.bytes
        ? size(branch.bytes)
        : branch.tiedBytes > 0 && el("span.dim", `(${size(branch.tiedBytes)})`),
    ),
    hasFileColumn && el("td.number", branch.tensors ? size(branch.stored) : ""),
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
    hasFileColumn && el("th.number", "On disk"),
    el("th.number.optional", "Share"),
    el("th.share", "By dtype"),
    el("th.marks", "Notes"),
  ];
  const explained = Object.entries(MARKS).filter(([kind]) => root.marks.has(kind));
  return el(
    "div.scroll",
    el(
      "section.card.whole",
      el("h2", "On disk ", exact(model.file_bytes)),
      bar(parts.map(([label, bytes, hue]) => [bytes / model.file_bytes, hue, label])),
      el(
        "p.legend",
        parts.map(([label, bytes, hue]) => el("span", el(`i.${hue}`), `${label} `, exact(bytes))),
      ),
      model.borrowed_bytes > 0 &&
        el("p.dim", `Another ${size(model.borrowed_bytes)} is borrowed, and lies in the base.`),
      el(
        "p.legend",
        explained.map(([kind, meaning]) => el("span", mark(kind), el("span.dim", meaning))),
      ),
    ),
    el("section.card", treeTable(root, model, headings, orderedChildren, cells)),
  );
}
