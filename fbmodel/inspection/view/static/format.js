// Numbers and names as text for people.

const count = new Intl.NumberFormat("en").format;

function counted(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

function scaled(number, units) {
  let step = 0;
  for (; number >= 999.95 && step < units.length - 1; step++) number /= 1000;
  return `${number.toFixed(step ? 1 : 0)} ${units[step]}`.trim();
}

function size(bytes) {
  return scaled(bytes, ["B", "kB", "MB", "GB", "TB", "PB"]);
}

function amount(number) {
  return scaled(number, ["", "K", "M", "B", "T"]);
}

// Every digit is true: whole digits are never rounded to zeros, and a rounded number keeps its last zeros.
function decimal(number, digits = 3) {
  if (number === null || number === undefined) return "";
  if (!Number.isFinite(number)) return "infinite";
  const magnitude = Math.abs(number);
  if (number && (magnitude < 1e-3 || magnitude >= 1e6)) return number.toExponential(digits - 1);
  const text = magnitude >= 10 ** (digits - 1) ? number.toFixed(0) : number.toPrecision(digits);
  return Number(text) === number ? String(number) : text;
}

function percent(part, whole) {
  const share = whole ? (100 * part) / whole : 0;
  if (share > 0 && share < 0.1) return "<0.1%";
  return share < 100 && share > 99.9 ? ">99.9%" : `${+share.toFixed(1)}%`;
}

function shortened(text, most) {
  return text.length <= most
    ? text
    : `${text.slice(0, most >> 1)}…${text.slice(1 - (most >> 1))}`.toWellFormed();
}

// An exporter puts the whole scope in a value's name, and the trail shows that already.
function withoutScope(name) {
  const parts = name.split("/");
  return parts.length > 3 ? `…/${parts.slice(-2).join("/")}` : name;
}

function joined(outer, inner) {
  return outer && inner ? `${outer}.${inner}` : outer || inner;
}

function facts(...parts) {
  return parts.filter(Boolean).join(" · ");
}

function firstOf(names) {
  return `${names.slice(0, 2).join(", ")}${names.length > 2 ? ` +${names.length - 2}` : ""}`;
}

function capitalized(text) {
  return text[0].toUpperCase() + text.slice(1);
}

function sum(numbers) {
  return [...numbers].reduce((total, number) => total + number, 0);
}

function shortClass(name) {
  return name.slice(name.lastIndexOf(".") + 1);
}
