// The tree of modules and tensors, and a table that shows it.

const MOST_LEVELS = 64;
const collator = new Intl.Collator("en", {numeric: true});

// Where a file has no modules, the dots in its tensors' names imply them. Tied bytes count once.
function buildTree(tensors, modules, inferred) {
  const branch = (name, path, parent) => ({
    name,
    path,
    parent,
    branches: new Map(),
    children: [],
    dtypes: new Map(),
    marks: new Map(),
    tensors: 0,
    elements: 0,
    bytes: 0,
    tiedBytes: 0,
    stored: 0,
    changed: 0,
    verbs: new Map(),
    largest: 0,
    relative: 0,
  });
  const root = branch("", "", null);
  const descend = (names) =>
    names.reduce((parent, name) => {
      if (!parent.branches.has(name)) {
        const child = branch(name, parent === root ? name : `${parent.path}.${name}`, parent);
        parent.branches.set(name, child);
        parent.children.push(child);
      }
      return parent.branches.get(name);
    }, root);
  for (const module of modules.values()) descend(module.path ? levelsOf(module.path) : []).module = module;
  for (const tensor of tensors) {
    const names = levelsOf(joined(inferred.get(tensor.name), tensor.name));
    const leaf = {...branch(names.pop(), tensor.name, descend(names)), tensor};
    leaf.parent.children.push(leaf);
    for (let above = leaf; above; above = above.parent) addTensor(above, tensor);
  }
  return root;
}

function levelsOf(path) {
  const names = path.split(".");
  return names.length > MOST_LEVELS
    ? [...names.slice(0, MOST_LEVELS), names.slice(MOST_LEVELS).join(".")]
    : names;
}

function addTensor(branch, tensor) {
  const add = (totals, key, number) => totals.set(key, (totals.get(key) ?? 0) + number);
  branch.tensors += 1;
  branch.stored += tensor.stored;
  if (tensor.tiedTo === null) {
    if (!tensor.marks.includes("constant")) branch.elements += tensor.elements;
    branch.bytes += tensor.bytes;
    add(branch.dtypes, tensor.dtype, tensor.bytes);
  } else {
    branch.tiedBytes += tensor.bytes;
  }
  for (const kind of tensor.marks) add(branch.marks, kind, 1);
  if (tensor.change) {
    branch.changed += 1;
    add(branch.verbs, tensor.change.verb, 1);
    for (const figure of ["largest", "relative"])
      branch[figure] = Math.max(branch[figure], tensor.change[figure]);
  }
}

// As in the file, but numbered layers by their numbers.
function orderedChildren(branch) {
  const isNumber = ({name}) => /^\d+$/.test(name);
  const numbered = branch.children.filter(isNumber).sort((a, b) => collator.compare(b.name, a.name));
  return branch.children.map((child) => (isNumber(child) ? numbered.pop() : child));
}

function treeOf(model) {
  return (model.tree ??= buildTree(model.tensors, model.modules, inferredPaths(model)));
}

// A table whose rows open. `childrenOf` chooses and orders the rows, and `cells` fills all but the first column.
function treeTable(root, model, headings, childrenOf, cells) {
  const body = el("tbody");
  const entries = new WeakMap();
  const depthOf = (row) => Number(row?.ariaLevel);
  const rowFor = (branch, depth) => {
    let name = branch.name;
    // A name that only leads to one other is no level of its own.
    while (depth && !branch.module?.kind && !branch.tensor && branch.children.length === 1) {
      branch = branch.children[0];
      name += `.${branch.name}`;
    }
    const children = childrenOf(branch);
    const [method] = (branch.module && model.modules.get(branch.path)?.methods.values()) ?? [];
    const kind = branch.tensor ? branch.tensor.type : shortClass(branch.module?.kind ?? "");
    const row = el(
      "tr",
      {tabindex: depth ? -1 : 0, "aria-level": depth + 1, "aria-expanded": children.length ? "false" : null},
      el(
        "td.branch",
        {style: {paddingLeft: `calc(0.4em + ${Math.min(depth, 12)} * var(--indent))`}, title: branch.path},
        el("span.name", depth ? name : shortened(model.name, 48)),
        " ",
        el("span.type.optional", kind),
        " ",
        method &&
          el("a.draw.optional", {href: address("graph", model.side, method.number), tabindex: -1}, "graph"),
      ),
      cells(branch),
    );
    entries.set(row, {children, branch});
    return row;
  };
  const setOpen = (row, open) => {
    const {children, branch} = entries.get(row) ?? {};
    if (!children?.length || String(open) === row.ariaExpanded) return [];
    row.ariaExpanded = String(open);
    branch.open = open;
    if (!open) {
      while (depthOf(row.nextSibling) > depthOf(row)) row.nextSibling.remove();
      return [];
    }
    const rows = pagedRows(children, (child) => rowFor(child, depthOf(row)));
    row.after(...rows);
    for (const child of rows) if (entries.get(child)?.branch.open) setOpen(child, true);
    return rows;
  };
  body.addEventListener("click", (event) => {
    const row = event.target.closest("tr[aria-expanded]");
    if (row && !event.target.closest("a") && getSelection().isCollapsed)
      setOpen(row, row.ariaExpanded === "false");
  });
  body.addEventListener("focusin", (event) => {
    const row = event.target.closest("tr:not(.more)");
    if (!row) return;
    for (const stop of body.querySelectorAll("[tabindex='0']")) stop.tabIndex = -1;
    for (const stop of [row, ...row.querySelectorAll("a")]) stop.tabIndex = 0;
  });
  body.addEventListener("keydown", (event) => {
    const row = event.target.closest("tr");
    const focus = (other) => (other?.querySelector("button") ?? other)?.focus();
    const toParent = () => {
      let above = row;
      while (depthOf(above) >= depthOf(row)) above = above.previousSibling;
      focus(above);
    };
    const toggle = () => setOpen(row, row.ariaExpanded === "false");
    handleKey(event, {
      ArrowDown: () => focus(row.nextSibling),
      ArrowUp: () => focus(row.previousSibling),
      ArrowRight: () => setOpen(row, true),
      ArrowLeft: () => (row.ariaExpanded === "true" ? setOpen(row, false) : toParent()),
      Home: () => focus(body.firstChild),
      End: () => focus(body.lastChild),
      ...(event.target === row ? {Enter: toggle, " ": toggle} : {}),
    });
  });
  body.append(rowFor(root, 0));
  // At first, as many levels as fill about a screen.
  const isFirst = root.open === undefined;
  let rows = setOpen(body.firstChild, true);
  while (isFirst && rows.length) {
    const isLayer = (row) =>
      body.children.length >= 10 && entries.get(row).children.every((child) => child.tensor);
    const openable = rows.filter((row) => row.ariaExpanded === "false" && !isLayer(row));
    const added = openable.reduce((sum, row) => sum + entries.get(row).children.length, 0);
    if (body.children.length + added > (body.children.length < 10 ? 48 : 24)) break;
    rows = openable.flatMap((row) => setOpen(row, true));
  }
  return el(
    "table.rows",
    {role: "treegrid", "aria-label": "Modules and tensors"},
    el("thead", el("tr", headings)),
    body,
  );
}
