// Every element is made here. Text goes in as text, and never as markup.

const SVG_TAGS = new Set(["svg", "g", "rect", "path", "text", "title", "marker"]);
// Control characters, and those that would reorder or hide text. Emoji and some scripts need their joiners.
const UNSEEN = /(?!(?<=[^\p{ASCII}\p{C}])\p{Join_Control})[\p{Cc}\p{Cf}\p{Cs}\u2028\u2029]/gu;
const ESCAPES = {"\n": "\\n", "\r": "\\r", "\t": "\\t"};
const ROWS_AT_ONCE = 200;

function visible(text) {
  return String(text).replace(UNSEEN, (c) => ESCAPES[c] ?? `\\u{${c.codePointAt(0).toString(16)}}`);
}

// A text that keeps its lines and tabs.
function multiline(text) {
  return new Text(text.replaceAll("\r\n", "\n").replace(/[^\n\t]+/g, visible));
}

// el("td.number", {title: "x", onclick: f}, children...). The attributes may be left out.
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".").filter(Boolean);
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
      else if (name === "style") Object.assign(element.style, value);
      else if (value || value === 0) element.setAttribute(name, visible(value));
    }
  }
  return fill(element, children);
}

function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (child || child === 0) element.append(visible(child));
  }
  return element;
}

// The first rows and a button for more, so that a long list costs no more than a short one.
function pagedRows(items, row, atOnce = ROWS_AT_ONCE, from = 0) {
  const rows = items.slice(from, from + atOnce).map(row);
  const left = items.length - from - atOnce;
  if (left <= 0) return rows;
  const onclick = () => {
    const [first, ...rest] = pagedRows(items, row, ROWS_AT_ONCE, from + atOnce);
    more.replaceWith(first, ...rest);
    first.tabIndex = -1;
    (first.querySelector("a:not(.draw)") ?? first).focus();
  };
  const button = el("button", {onclick}, `Show more (${count(left)} left)`);
  const more = el("tr.more", {"aria-level": rows[0].ariaLevel}, el("td", {colspan: 99}, button));
  return [...rows, more];
}

// A heading and a table of `items`, or nothing if there are none.
function listing(title, items, cells, atOnce = 12) {
  if (!items.length) return null;
  const body = el(
    "tbody",
    pagedRows(items, (item) => el("tr", cells(item)), items.length <= atOnce + 2 ? atOnce + 2 : atOnce),
  );
  return el("section.card", el("h2", title, " ", el("span.dim", count(items.length))), el("table", body));
}

// A long name then wraps at its dots and slashes.
function dotted(name) {
  return name.length > 200
    ? name
    : name.split(/(?<=[./])/).map((part, place) => [place ? el("wbr") : null, part]);
}

function mark(kind, text = kind, title = null) {
  return el(`span.mark.${kind}`, {title}, text);
}

// `parts` are [share of the whole width, class, title].
function bar(parts) {
  const shown = parts.filter(([share]) => share > 0);
  return el(
    "div.bar",
    shown.map(([share, kind, title]) => el(`span.${kind}`, {title, style: {width: `${100 * share}%`}})),
  );
}

function searchBox(label, value, changed) {
  const attributes = {type: "search", placeholder: label, "aria-label": label, spellcheck: "false"};
  const input = el("input", {...attributes, oninput: () => changed(input.value)});
  input.value = value;
  return input;
}

// `options` are [value, label].
function dropdown(attributes, options, chosen) {
  const option = ([value, label]) => el("option", {value, selected: value === chosen}, label);
  return el("select", attributes, options.map(option));
}

// Whether a text holds every word of the query.
function matcher(query) {
  const terms = query.toLowerCase().split(/\s+/).filter(Boolean);
  return (text) => terms.every((term) => text.toLowerCase().includes(term));
}
