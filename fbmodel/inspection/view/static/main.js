// Reads the content, and shows the tab that the address names: #TAB/MODEL/STEPS...

const content = JSON.parse(document.getElementById("content").textContent);
const MOST_PRINTED_ROWS = 5000;
// How far each tab was scrolled when it was left.
const scrolled = new Map();
// A tab may set these as it is built.
let pageKeys = {};
let afterShowing = null;
let beforeLeaving = null;
let stepsIn = null;

function address(...parts) {
  return `#${parts.join("/")}`;
}

function handleKey(event, actions) {
  if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key)) return;
  event.preventDefault();
  actions[event.key]();
}

// JSON has no infinity, so it comes as a word.
function numeric(value) {
  return typeof value === "string" ? Infinity : value;
}

function readTensors(model, changes) {
  const reduced = new Map(model.reduced_sizes.map(([name, ...rest]) => [name, rest]));
  return model.tensors.map(([name, dtypeId, shape, bytes, tiedTo, marksId], place) => {
    const found = model.statistics?.[place];
    const [least, greatest, mean, deviation, nans, infinities, bars] = Array.isArray(found) ? found : [];
    const [stored = bytes, reason] = reduced.get(name) ?? [];
    const dtype = content.strings[dtypeId];
    const marks = [nans + infinities > 0 && "flagged", tiedTo !== null && "tied", reason];
    marks.push(...content.strings[marksId].split(" "));
    return {
      name,
      dtype,
      shape,
      bytes,
      tiedTo,
      stored: tiedTo !== null || marks.includes("borrowed") ? 0 : stored,
      change: changes.get(name),
      type: `${dtype}[${shape.join(", ")}]`,
      elements: shape.reduce((product, length) => product * length, 1),
      marks: marks.filter(Boolean),
      ...(Array.isArray(found)
        ? {stats: {least, greatest, mean, deviation: numeric(deviation), nans, infinities, bars}}
        : {noStats: found}),
    };
  });
}

function readModel(model, side, changes) {
  const tensors = readTensors(model, changes);
  const methods = [];
  const added = (method) => {
    methods.push({...method, number: methods.length});
    return methods.at(-1);
  };
  const modules = model.modules.map(([path, kindId, own]) => {
    const kind = content.strings[kindId];
    own.sort(([a], [b]) => (b === "forward") - (a === "forward"));
    const named = own.map(([name, graph]) => [name, added({label: joined(path, name), graph, path, kind})]);
    return [path, {path, kind, methods: new Map(named)}];
  });
  return {
    ...model,
    side,
    tensors,
    methods,
    tensorsByName: new Map(tensors.map((tensor) => [tensor.name, tensor])),
    modules: new Map(modules),
    functions: model.functions.map(([label, graph]) => added({label, graph, path: "", kind: "function"})),
  };
}

function tabsOf(model) {
  const views = {changes: content.changes && changesView, summary: summaryView, sizes: sizesView};
  Object.assign(views, {graph: model.methods.length && graphView, tensors: tensorsView});
  return new Map(Object.entries(views).filter(([, view]) => view));
}

function focusSearch() {
  const search = document.querySelector("input[type=search]");
  search?.focus();
  search?.select();
}

function show() {
  const [asked, side, ...steps] = location.hash.slice(1).split("/");
  const model = content.models[Number.parseInt(side)] ?? content.models.at(-1);
  const tabs = tabsOf(model);
  const tab = tabs.has(asked) ? asked : [...tabs.keys()][0];
  const [header, main] = ["header", "main"].map((name) => document.querySelector(name));
  const focused = document.activeElement;
  const hadFocus = main.contains(focused);
  const link = (id, href, isCurrent, text) =>
    el("a", {id, href, "aria-current": isCurrent && "page", title: text}, text);
  const modelLink = (other) => {
    const href = address(tab, other.side, ...stepsIn(other));
    return link(`model-${other.side}`, href, other === model, shortened(other.name, 40));
  };
  const tabLink = (name) => {
    const href =
      name === "graph" && model.shownLevel ? graphAddress(model.shownLevel) : address(name, model.side);
    return link(`tab-${name}`, href, name === tab, capitalized(name));
  };
  beforeLeaving?.();
  pageKeys = {};
  stepsIn = () => [];
  beforeLeaving = () => scrolled.set(address(tab, model.side), main.querySelector(".scroll").scrollTop);
  afterShowing = () => main.querySelector(".scroll").scrollTo(0, scrolled.get(address(tab, model.side)));
  fill(main, tabs.get(tab)(model, steps));
  fill(
    header,
    content.changes && tab !== "changes"
      ? el("nav.models", {"aria-label": "Models"}, content.models.map(modelLink))
      : el("h1", content.models.map((other) => shortened(other.name, 60)).join(" → ")),
    el("nav.tabs", {"aria-label": "Tabs"}, [...tabs.keys()].map(tabLink)),
  );
  afterShowing(hadFocus);
  if (focused.id) document.getElementById(focused.id)?.focus();
}

// Paper has no button to press.
function showMoreRows() {
  while (document.querySelector(".more") && document.querySelectorAll("tr").length < MOST_PRINTED_ROWS)
    document.querySelector(".more button").click();
}

function readChange([name, first, second, differing, gap, ratio, nans, infinities]) {
  const verb = first === null ? "added" : second === null ? "removed" : "changed";
  const [largest, relative] = [gap, ratio].map(numeric);
  return [name, {first, second, differing, largest, relative, nans, infinities, verb}];
}

const tensorChanges = new Map(content.changes?.tensors.map(readChange));
content.models = content.models.map((model, side) => readModel(model, side, tensorChanges));
addEventListener("hashchange", show);
addEventListener("beforeprint", showMoreRows);
addEventListener("keydown", (event) => {
  if (event.target.matches("input[type=search]"))
    return handleKey(event, {Escape: () => event.target.blur()});
  if (
    event.defaultPrevented ||
    (event.target.matches("select") && event.key !== "Escape") ||
    (event.target.closest("aside") && event.key.startsWith("Arrow"))
  )
    return;
  handleKey(event, {...pageKeys, "/": focusSearch});
});
show();
