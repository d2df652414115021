// The Summary tab.

function summaryView(model) {
  const figure = (value, label) => el("div.figure", el("strong", value), el("span.dim", label));
  const typed = (value) => [el("td.name", value.name), el("td.type", value.type ?? "?")];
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
      el(
        "section.card",
        el("h2", "File"),
        el(
          "table",
          el(
            "tbody",
            model.facts.map(([label, text]) =>
              el("tr", el("th.dim", {scope: "row"}, label), el("td.wrap", text)),
            ),
          ),
        ),
      ),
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
      listing("Assets", model.assets, ([name, bytes, borrowed]) => [
        el("td.name", name, borrowed ? mark("borrowed") : null),
        el("td.number", size(bytes)),
      ]),
      listing("Operators", model.operators, ([name, uses]) => [
        el("td.name", name),
        el("td.number", count(uses)),
        el("td.share", bar([[uses / mostUsed, "hue0"]])),
      ]),
    ),
  );
}

function longText(text) {
  if (text.length <= 120 && !text.includes("\n")) return text === "" ? el("span.dim", "(empty)") : text;
  return el("details", el("summary", `${text.slice(0, 48).toWellFormed()}…`), el("pre", text));
}

function flaggedNotice(model) {
  const flagged = model.tensors.filter((tensor) => tensor.flagged).length;
  if (!flagged) return null;
  const link = {
    href: address("tensors", model.side),
    onclick: () => {
      tableState.query = "flagged";
    },
  };
  return el("p.notice", "NaN or infinity in ", el("a", link, counted(flagged, "tensor")), ".");
}
