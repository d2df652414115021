// ESLint's recommended rules for the viewer's scripts. tools/test installs the packages and runs it.

const fs = require("node:fs");
const path = require("node:path");
const js = require("@eslint/js");
const globals = require("globals");

// The page joins its scripts into one module. So each is checked with the others after it, and a name that
// none defines, or that none uses, is an error.
const withItsSiblings = {
  preprocess(text, file) {
    const folder = path.dirname(file);
    const others = fs
      .readdirSync(folder)
      .filter((name) => name.endsWith(".js") && name !== path.basename(file));
    return [[text, ...others.map((name) => fs.readFileSync(path.join(folder, name), "utf8"))].join("\n")];
  },
  postprocess([messages], file) {
    const lines = fs.readFileSync(file, "utf8").split("\n").length;
    return messages.filter((message) => message.fatal || message.line <= lines);
  },
};

module.exports = [
  js.configs.recommended,
  {processor: withItsSiblings, languageOptions: {globals: {...globals.browser, layout: "readonly"}}},
];
