// Markdown's blocks, as elements. It takes text that is still being written, and knows no HTML.
import { copyButton, make } from "./dom.js";
import { inline } from "./markdown_inline.js";

/** Quotes and lists that are nested deeper stay text. */
const DEPTH_LIMIT = 12;

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})([-*+]|\d{1,9}[.)])(?: {1,4}|$)/;

const indentOf = (line) => line.search(/[^ ]|$/);
const outdent = (line, width) => line.slice(Math.min(width, indentOf(line)));
const isBlank = (line) => !line.trim();

class Lines {
  constructor(lines, depth) {
    Object.assign(this, { lines, depth, at: 0 });
  }

  peek(ahead = 0) {
    return this.lines[this.at + ahead] ?? "";
  }

  get ended() {
    return this.at >= this.lines.length;
  }

  take() {
    return this.lines[this.at++];
  }

  takeWhile(test) {
    const taken = [];
    while (!this.ended && test(this.peek())) taken.push(this.take());
    return taken;
  }

  /** The blocks of some lines within these. */
  nested(lines) {
    return blocks(new Lines(lines, this.depth + 1));
  }
}

function code(lines) {
  const [, indent, fence, language] = FENCE.exec(lines.take());
  const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const text = lines
    .takeWhile((line) => !closes(line))
    .map((line) => outdent(line, indent.length))
    .join("\n");
  lines.take();
  const caption = make(
    "figcaption",
    make("span", language),
    copyButton(() => text),
  );
  return make("figure.code", caption, make("pre", { tabIndex: 0 }, make("code", text)));
}

/** The page's own headings are the first two levels. */
function heading(lines) {
  const [, marks, text] = HEADING.exec(lines.take());
  return make(`h${Math.min(marks.length + 2, 6)}`, inline(text.trim().replace(/ #+$/, "")));
}

function rule(lines) {
  lines.take();
  return make("hr");
}

function quote(lines) {
  const quoted = lines.takeWhile((line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return make("blockquote", lines.nested(quoted));
}

/** Models indent by two under a number too, so that is enough to belong to an item. */
function item(lines) {
  const [marker, indent] = ITEM.exec(lines.peek());
  const first = lines.take().slice(marker.length);
  const rest = lines.takeWhile((line) => isBlank(line) || indentOf(line) >= indent.length + 2);
  const text = first.replace(/^\[([ xX])\] /, (_, mark) => (mark === " " ? "☐ " : "☑ "));
  return make("li", lines.nested([text, ...rest.map((line) => outdent(line, marker.length))]));
}

function list(lines) {
  const numberOf = (line) => parseInt(ITEM.exec(line)[2], 10);
  const start = numberOf(lines.peek());
  const goesOn = (line) => ITEM.test(line) && !RULE.test(line) && isNaN(numberOf(line)) === isNaN(start);
  const items = [item(lines)];
  while (goesOn(lines.peek())) items.push(item(lines));
  return isNaN(start) ? make("ul", items) : make("ol", { start }, items);
}

const cellsOf = (line) =>
  line
    .trim()
    .replace(/^\||(?<!\\)\|$/g, "")
    .split(/(?<!\\)\|/)
    .map((cell) => cell.trim().replaceAll("\\|", "|"));

function startsTable(lines) {
  const [head, divider] = [lines.peek(), lines.peek(1)];
  return (
    head.includes("|") && divider.includes("|") && cellsOf(divider).every((cell) => /^:?-+:?$/.test(cell))
  );
}

function table(lines) {
  const head = lines.take();
  const sides = cellsOf(lines.take()).map((c) =>
    !c.endsWith(":") ? "start" : c.startsWith(":") ? "center" : "end",
  );
  const cell = (tag, text, column) => make(tag, { style: { textAlign: sides[column] } }, inline(text));
  const row = (tag, line) =>
    make(
      "tr",
      cellsOf(line).map((text, column) => cell(tag, text, column)),
    );
  const body = lines.takeWhile((line) => line.includes("|")).map((line) => row("td", line));
  return make("div.table", make("table", make("thead", row("th", head)), make("tbody", body)));
}

/** What reads the block that starts here, unless that is a paragraph. */
function readerOf(lines) {
  const line = lines.peek();
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (lines.depth < DEPTH_LIMIT && QUOTE.test(line)) return quote;
  if (lines.depth < DEPTH_LIMIT && ITEM.test(line)) return list;
  return startsTable(lines) ? table : null;
}

function paragraph(lines) {
  const text = lines.takeWhile((line) => !isBlank(line) && !readerOf(lines)).map((line) => line.trim());
  return make("p", { dir: "auto" }, inline(text.join("\n")));
}

function blocks(lines) {
  const found = [];
  for (lines.takeWhile(isBlank); !lines.ended; lines.takeWhile(isBlank))
    found.push((readerOf(lines) ?? paragraph)(lines));
  return found;
}

export const markdown = (text) => blocks(new Lines(text.split(/\r?\n/), 0));
