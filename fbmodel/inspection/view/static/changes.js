// The Changes tab, for two models.

let showsEqual = false;

function changeText(tensor) {
  const change = tensor.change;
  if (!change) return el("span.dim", "equal");
  if (change.verb !== "changed") return mark(change.verb);
  const retyped =
    change.first === change.second ? null : el("div.type", `${change.first} → ${change.second}`);
  if (change.differing === null) return retyped ?? "contents differ";
  const gap = change.largest > 0 && change.largest < Infinity ? `, by up to ${decimal(change.largest)}` : "";
  const flag = (kind) => (n, side) =>
    n > 0 && [" ", mark("flagged", `${count(n)} ${kind} in ${shortened(content.models[side].name, 32)}`)];
  const share = change.differing
    ? `${percent(change.differing, tensor.elements)} of values${gap}`
    : "equal values";
  return [retyped, share, change.nans.map(flag("NaN")), change.infinities.map(flag("infinite"))];
}

// A text with the part that differs from `other` marked.
function marked(tag, text, other) {
  const [own, others] = [[...text], [...other]];
  const most = Math.min(own.length, others.length);
  let [start, end] = [0, 0];
  while (start < most && own[start] === others[start]) start++;
  while (start + end < most && own.at(-1 - end) === others.at(-1 - end)) end++;
  const part = (...range) => multiline(own.slice(...range).join(""));
  return [part(0, start), el(tag, part(start, own.length - end)), part(own.length - end)];
}

// Long values and text assets are folded, each under its model's name.
function changeCell(part, [name, ...shown]) {
  const [before, after] = shown;
  const texts = content.models.map((model, side) =>
    part === "assets" ? model.assets.find(([asset]) => asset === name)?.[3] : unquoted(shown[side]),
  );
  const isLong = part !== "assets" && texts.some((text) => text?.length > 120);
  const whole = (tag, side) =>
    texts[side] && folded(content.models[side].name, marked(tag, texts[side], texts[1 - side] ?? ""));
  return el(
    "td.wrap",
    before === null ? mark("added") : !isLong && el("del", before),
    " ",
    after === null ? mark("removed") : !isLong && el("ins", after),
    before === after && el("span.dim", " (contents differ)"),
    (isLong || part === "assets") && ["del", "ins"].map(whole),
  );
}

// A string of metadata comes as JSON, in which its lines cannot be read.
function unquoted(text) {
  try {
    return text.startsWith('"') ? JSON.parse(text) : text;
  } catch {
    return text;
  }
}

function tally(branch) {
  if (!branch.changed) return el("span.dim", branch.tensors ? "equal" : "");
  const parts = ["changed", "added", "removed"]
    .filter((verb) => branch.verbs.has(verb))
    .map((verb) => `${count(branch.verbs.get(verb))} ${verb}`);
  return `${parts.join(", ")}${branch.changed < branch.tensors ? `, ${count(branch.tensors - branch.changed)} equal` : ""}`;
}

function changesView() {
  const [first, second] = content.models;
  const removed = first.tensors.filter((tensor) => tensor.change?.verb === "removed");
  const root = (content.changeTree ??= buildTree(
    [...second.tensors, ...removed],
    new Map([...first.modules, ...second.modules]),
    new Map(content.models.flatMap((model) => [...inferredPaths(model)])),
  ));
  const others = content.changes.others.map(([part, changes]) =>
    listing(capitalized(part), changes, (change) => [
      el("td.name", dotted(change[0])),
      changeCell(part, change),
    ]),
  );
  const cells = (branch) => [
    el("td.plain", branch.tensor ? changeText(branch.tensor) : tally(branch)),
    el("td.number", branch.largest ? decimal(branch.largest) : ""),
    el("td.number", branch.relative ? `${decimal(100 * branch.relative)}%` : ""),
    el("td.share", bar([[branch.relative / root.relative, "changed"]])),
  ];
  const relative = {title: "The norm of the difference over that of the first. A module has its largest."};
  const headings = [
    el("th", "Module"),
    el("th", "Changed"),
    el("th.number", "Largest difference"),
    el("th.number", relative, "Relative"),
    el("th.share"),
  ];
  const shown = (branch) => orderedChildren(branch).filter((child) => child.changed || showsEqual);
  const onchange = ({target}) => {
    showsEqual = target.checked;
    show();
  };
  const choice = el(
    "label.dim",
    el("input", {id: "equal", type: "checkbox", checked: showsEqual, onchange}),
    " Show what is equal too",
  );
  const sharesNames =
    !first.tensors.length || !second.tensors.length || removed.length < first.tensors.length;
  const verdict = root.changed
    ? `Tensors: ${tally(root)}`
    : others.some(Boolean)
      ? "The tensors are equal"
      : "No differences";
  return el(
    "div.scroll",
    el(
      "section.card.whole",
      el("h2", verdict),
      el("p.wrap", "From ", el("del", first.name), " to ", el("ins", second.name), "."),
      sharesNames ? null : el("p", "Tensors are matched by name, and these two have no name in common."),
    ),
    root.changed > 0 && el("section.card", choice, treeTable(root, second, headings, shown, cells)),
    el("div.cards", others),
  );
}
