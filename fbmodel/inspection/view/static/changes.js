// The Changes tab, for two models.

const treeState = {showsEqual: false};

function changeText(tensor) {
  const change = tensor.change;
  if (!change) return el("span.dim", "equal");
  if (change.verb !== "changed") return mark(change.verb);
  const retyped =
    change.first === change.second ? null : el("div.type", `${change.first} → ${change.second}`);
  if (change.differing === null) return retyped ?? "contents differ";
  const gap = change.largest
    ? change.largest === Infinity
      ? ", some NaN or infinite"
      : `, by up to ${decimal(change.largest)}`
    : "";
  return [
    retyped,
    change.differing ? `${percent(change.differing, tensor.elements)} of values${gap}` : "equal values",
  ];
}

function tally(branch) {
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
    new Map(content.models.flatMap((model) => [...homesOfLooseTensors(model)])),
  ));
  const others = content.changes.others.map(([part, changes]) =>
    listing(part[0].toUpperCase() + part.slice(1), changes, ([name, before, after]) => [
      el("td.name", dotted(name)),
      el(
        "td.wrap",
        before === null ? mark("added") : el("del", before),
        " ",
        after === null ? mark("removed") : el("ins", after),
        before === after ? el("span.dim", " (contents differ)") : null,
      ),
    ]),
  );
  const widest = content.changes.tensors.reduce(
    (most, change) => (Number.isFinite(change[4]) ? Math.max(most, change[4]) : most),
    0,
  );
  const cells = (branch) => [
    el(
      "td.plain",
      branch.tensor
        ? changeText(branch.tensor)
        : branch.changed
          ? tally(branch)
          : el("span.dim", branch.tensors ? "equal" : ""),
    ),
    el("td.number", branch.largest ? decimal(branch.largest) : ""),
    el("td.share", bar([[branch.largest === Infinity ? 1 : branch.largest / widest, "changed"]])),
  ];
  const table = el("div");
  const draw = () => {
    const headings = [
      el("th", "Module"),
      el("th", "Changed"),
      el("th.number", "Largest difference"),
      el("th.share"),
    ];
    const shown = (branch) => orderedChildren(branch).filter((child) => child.changed || treeState.showsEqual);
    fill(table, treeTable(root, second, headings, shown, cells));
  };
  draw();
  const choice = el("input", {
    type: "checkbox",
    onchange: () => {
      treeState.showsEqual = choice.checked;
      draw();
    },
  });
  choice.checked = treeState.showsEqual;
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
    root.changed ? el("section.card", el("label.dim", choice, " Show what is equal too"), table) : null,
    el("div.cards", others),
  );
}
