// The Graph tab: a way back, the picture of one level, and the details of what is selected.

// The Sizes tab links to those of every module.
const LISTED_METHODS = 2000;
// By each level's address: its selection, zoom and scrolling when it was left.
const leftLevels = new Map();

// A last step such as "@n5" names the box to start on.
function graphView(model, steps) {
  const level = levelAt(model, steps);
  const [levels, here] = [levelsDownTo(level), graphAddress(level)];
  const {boxes, edges} = boxesAndEdges(level);
  const canvas = drawCanvas(boxes, edges);
  const panel = el("aside.details", {"aria-label": "Details", tabindex: 0});
  const boxOf = (key) =>
    boxes.find((box) => box.key === key || box.values?.some((v) => box.kind + v.number === key));
  let selected;
  const select = (box) => {
    selected = box;
    for (const other of boxes) {
      other.element.classList.toggle("selected", other === box);
      other.element.tabIndex = other === box ? 0 : -1;
    }
    // Tab passes through the picture without choosing a box, which would empty the panel that it leads to.
    canvas.pane.tabIndex = box ? -1 : 0;
    for (const edge of edges) edge.element.classList.toggle("selected", edge.from === box || edge.to === box);
    fillPanel(panel, box ? boxDetails(level, box) : levelDetails(level));
  };
  const bringOnScreen = (box, where) => box.element.scrollIntoView({block: where, inline: where});
  const reveal = (box, where = "center") => {
    if (!box) return;
    select(box);
    box.element.focus({preventScroll: true});
    bringOnScreen(box, where);
  };
  const open = (box) => box?.opens && location.assign(graphAddress(level, box.opens));
  const canGoBack = level.above || history.state?.isChosen;
  const goBack = () =>
    level.above ? location.assign(graphAddress(level.above)) : canGoBack && history.back();
  for (const box of boxes) {
    box.element.addEventListener("focus", () => box === selected || select(box));
    box.element.addEventListener("mousedown", ({detail}) => detail > 1 || select(box));
    box.element.addEventListener("click", ({detail}) => detail > 1 || open(box));
    box.element.addEventListener("keyup", ({key}) => key === "Tab" && bringOnScreen(box, "nearest"));
  }
  // The second click of a double click lands on the level that the first one opened.
  canvas.pane.addEventListener("mousedown", (event) => event.detail > 1 && event.preventDefault());
  canvas.pane.addEventListener(
    "click",
    (event) => event.detail > 1 || event.target.closest(".box") || select(),
  );
  panel.addEventListener("click", (event) => {
    const [place, key] = event.target.closest("a")?.hash.split("/@") ?? [];
    if (place !== here) return;
    event.preventDefault();
    reveal(boxOf(key));
  });
  // A node with several graphs lists them in the panel, and an input or output lists where it leads.
  const enter = () => (selected?.opens ? open(selected) : panel.querySelector("a")?.focus());
  canvas.pane.addEventListener("keydown", (event) => handleKey(event, {Enter: enter, " ": enter}));
  const [zoomIn, zoomOut] = [() => canvas.zoom(1.25), () => canvas.zoom(0.8)];
  const move = (by, ends) => () => reveal(nextBox(boxes, edges, selected, by, ends), "nearest");
  const vertical = {ArrowDown: move(1, ["from", "to"]), ArrowUp: move(-1, ["to", "from"])};
  const zooms = {"+": zoomIn, "=": zoomIn, "-": zoomOut, 0: canvas.fit};
  pageKeys = {
    ...vertical,
    ArrowRight: move(1),
    ArrowLeft: move(-1),
    ...zooms,
    Escape: goBack,
    Backspace: goBack,
  };
  stepsIn = (other) => (other === model ? level.steps : stepsLike(levels, other));
  const cameFrom =
    model.shownLevel &&
    levelsDownTo(model.shownLevel).find(({above}) => above && graphAddress(above) === here);
  model.shownLevel = level;
  beforeLeaving = () => leftLevels.set(here, {key: selected?.key, view: canvas.view()});
  afterShowing = (hadFocus) => {
    const left = leftLevels.get(here);
    const named = boxOf(steps.at(-1)?.split("@")[1]);
    const box = named ?? boxOf(cameFrom?.steps.at(-1).split(".")[0] ?? left?.key);
    // On a later return, the place that was left then should win over this box.
    if (named) history.replaceState(history.state, "", here);
    canvas.start(left?.view);
    select(box);
    if (box && (named || box.key !== left?.key)) reveal(box);
    else if (hadFocus) (box?.element ?? canvas.pane).focus({preventScroll: true});
  };
  const trail = levels
    .slice(0, -1)
    .map((above) => el("a", {href: graphAddress(above)}, shortened(above.label, 40)));
  return [
    el(
      "div.toolbar",
      el("button.back", {onclick: goBack, disabled: !canGoBack, title: "Escape"}, "← Back"),
      el("nav.trail", {"aria-label": "Levels"}, trail, el("strong", shortened(level.label, 40))),
      methodChoice(model, level.method.number),
      graphSearch(panel, levels[0], select),
      el(
        "span.zoom",
        el("button", {onclick: zoomOut, "aria-label": "Zoom out"}, "−"),
        el("button", {onclick: zoomIn, "aria-label": "Zoom in"}, "+"),
        el("button", {onclick: canvas.fit}, "Fit"),
      ),
    ),
    el("div.split", canvas.pane, panel),
  ];
}

// The nearest box along an edge from its `near` end to its `far` one, or else the next in reading order.
function nextBox(boxes, edges, box, by, [near, far] = []) {
  const linked = edges.filter((edge) => near && edge[near] === box).map((edge) => edge[far]);
  const [nearest] = linked.sort((a, b) => Math.abs(a.y - box.y) - Math.abs(b.y - box.y));
  const reading = boxes.toSorted((a, b) => a.y - b.y || a.x - b.x);
  return nearest ?? reading[box ? reading.indexOf(box) + by : 0];
}

// Keys choose each entry on their way, so their choices make one step of the history.
function methodChoice(model, current) {
  if (model.methods.length < 2) return null;
  const listed = model.methods.filter(({number}) => number < LISTED_METHODS || number === current);
  let isByKey = false;
  const onchange = ({target}) => {
    const record = isByKey && history.state?.isByKey ? "replaceState" : "pushState";
    history[record]({isChosen: true, isByKey}, "", address("graph", model.side, target.value));
    show();
  };
  const options = listed.map(({number, label}) => [number, shortened(label, 80)]);
  return dropdown(
    {id: "method", "aria-label": "Method", onchange, onkeydown: () => (isByKey = true)},
    options,
    current,
  );
}
