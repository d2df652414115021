// The Summary tab.

function summaryView(model) {
  const figure = (value, label) => el("div.figure", el("strong", value), el("span.dim", label));
  const typed = (value) => [el("td.name", value.name), el("td.type", value.type ?? "?")];
  const fact = ([label, text]) => el("tr", el("th.dim", {scope: "row"}, label), el("td.wrap", text));
  const mostUsed = model.operators[0]?.[1];
  return el(
    "div.scroll",
    el(
      "div.figures",
      figure(size(model.file_bytes), "on disk"),
      figure(amount(model.parameters), "parameters"),
      figure(count(model.tensor_count), model.tensor_count === 1 ? "tensor" : "tensors"),
      model.node_count ? figure(count(model.node_count), model.node_count === 1 ? "node" : "nodes") : null,
    ),
    flaggedNotice(model),
    el(
      "div.cards",
      el("section.card", el("h2", "File"), el("table", el("tbody", model.facts.map(fact)))),
      listing("Inputs", model.inputs, typed, 8),
      listing("Outputs", model.outputs, typed, 8),
      listing("Prepared for", model.plans, ([method, platform, note]) => [
        el("td.name", method),
        el("td.wrap", platform, el("div.dim", note)),
      ]),
      listing(
        "Metadata",
        model.metadata,
        ([key, value]) => [el("td.name", dotted(key)), el("td.wrap", longText(value))],
        40,
      ),
      listing("Chat templates", model.chat_templates, ([name, text]) =>
        el("td.wrap", folded(name, multiline(text))),
      ),
      listing("Assets", model.assets, ([name, bytes, isBorrowed, text]) => {
        const label = [el("span.name", name), " ", isBorrowed && mark("borrowed")];
        const shown = text === null ? [label, el("span.dim", "not shown")] : folded(label, multiline(text));
        return [el("td.wrap", shown), el("td.number", size(bytes))];
      }),
      listing("Operators", model.operators, ([name, uses]) => [
        el("td.name", name),
        el("td.number", count(uses)),
        el("td.share", bar([[uses / mostUsed, "hue0"]])),
      ]),
    ),
  );
}

function folded(label, ...text) {
  return el("details", el("summary", label), el("pre", text));
}

function longText(text) {
  if (text.length <= 120 && !text.includes("\n")) return text === "" ? el("span.dim", "(empty)") : text;
  return folded(`${text.trimStart().split(/\r?\n/, 1)[0].slice(0, 48).toWellFormed()}…`, multiline(text));
}

function flaggedNotice(model) {
  const flagged = model.tensors.filter((tensor) => tensor.marks.includes("flagged")).length;
  if (!flagged) return null;
  const onclick = () => Object.assign(tableState, {query: "", filter: "NaN or infinity"});
  const link = {href: address("tensors", model.side), onclick};
  return el("p.notice", "NaN or infinity in ", el("a", link, counted(flagged, "tensor")), ".");
}
