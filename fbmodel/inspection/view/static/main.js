// Reads the content, and shows the tab that the address names: #TAB/MODEL/STEPS...

const content = JSON.parse(document.getElementById("content").textContent);
// A tab may set these as it is built.
let pageKeys = {};
let afterShowing = null;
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
  return model.tensors.map(([name, dtypeWord, shape, bytes, tiedTo, marksWord], place) => {
    const found = model.statistics?.[place];
    const [least, greatest, mean, deviation, nans, infinities, bars] = Array.isArray(found) ? found : [];
    const flagged = nans + infinities > 0;
    const dtype = content.words[dtypeWord];
    return {
      name,
      dtype,
      shape,
      bytes,
      tiedTo,
      flagged,
      change: changes.get(name),
      type: `${dtype}[${shape.join(", ")}]`,
      elements: shape.reduce((product, length) => product * length, 1),
      marks: [flagged && "flagged", tiedTo !== null && "tied", ...content.words[marksWord].split(" ")].filter(
        Boolean,
      ),
      ...(Array.isArray(found)
        ? {stats: {least, greatest, mean, deviation: numeric(deviation), nans, infinities, bars}}
        : {noStats: found}),
    };
  });
}

function readModel(model, side, changes) {
  const tensors = readTensors(model, changes);
  const modules = model.modules.map(([path, kind, methods]) => ({
    path,
    kind: content.words[kind],
    methods: new Map(methods),
  }));
  const methods = [
    ...modules.flatMap(({path, kind, methods}) =>
      [...methods]
        .sort(([a], [b]) => (b === "forward") - (a === "forward"))
        .map(([name, graph]) => ({label: joined(path, name), graph, path, kind})),
    ),
    ...model.functions.map(([label, graph]) => ({label, graph, path: null, kind: "function"})),
  ].map((method, number) => ({...method, number}));
  const methodsByPath = new Map(
    methods
      .filter((method) => method.path !== null)
      .reverse()
      .map((method) => [method.path, method]),
  );
  for (const method of methods) method.path ??= "";
  return {
    ...model,
    side,
    tensors,
    methods,
    methodsByPath,
    shownSteps: [],
    tensorsByName: new Map(tensors.map((tensor) => [tensor.name, tensor])),
    modules: new Map(modules.map((module) => [module.path, module])),
  };
}

function tabsOf(model) {
  return new Map(
    [
      content.changes && ["changes", changesView],
      ["summary", summaryView],
      ["sizes", sizesView],
      model.methods.length && ["graph", graphView],
      ["tensors", tensorsView],
    ].filter(Boolean),
  );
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
    el("a", {id, href, "aria-current": isCurrent ? "page" : null, title: text}, text);
  const choosesModel = content.changes && tab !== "changes";
  [pageKeys, afterShowing, stepsIn] = [{}, null, () => []];
  fill(main, tabs.get(tab)(model, steps));
  fill(
    header,
    choosesModel
      ? el(
          "nav.models",
          {"aria-label": "Models"},
          content.models.map((other) =>
            link(
              `model-${other.side}`,
              address(tab, other.side, ...stepsIn(other)),
              other === model,
              shortened(other.name, 40),
            ),
          ),
        )
      : el("h1", content.models.map((other) => shortened(other.name, 60)).join(" → ")),
    el(
      "nav.tabs",
      {"aria-label": "Tabs"},
      [...tabs.keys()].map((name) =>
        link(
          `tab-${name}`,
          address(name, model.side, ...(name === "graph" ? model.shownSteps : [])),
          name === tab,
          name[0].toUpperCase() + name.slice(1),
        ),
      ),
    ),
  );
  afterShowing?.(hadFocus);
  if (focused.id) document.getElementById(focused.id)?.focus();
}

const tensorChanges = new Map(
  (content.changes?.tensors ?? []).map((change) => {
    const [name, first, second, differing, largest] = change;
    const verb = first === null ? "added" : second === null ? "removed" : "changed";
    return [name, {first, second, differing, largest: numeric(largest), verb}];
  }),
);
content.models = content.models.map((model, side) => readModel(model, side, tensorChanges));
addEventListener("hashchange", show);
addEventListener("keydown", (event) => {
  if (event.target.matches("input[type=search]"))
    return handleKey(event, {Escape: () => event.target.blur()});
  if (
    event.defaultPrevented ||
    event.target.matches("select") ||
    (event.target.closest("aside") && event.key.startsWith("Arrow"))
  )
    return;
  handleKey(event, {...pageKeys, "/": focusSearch});
});
show();
