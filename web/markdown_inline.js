// Markdown within a block. Spans have a longest length, so that no text takes quadratic time.
import { make } from "./dom.js";

const DEPTH_LIMIT = 6;

/** Code and escapes hide the marks in them. */
const BODY = String.raw`(?:\\.|\x60[^\x60]{1,200}\x60|[^\\\x60]){1,1000}?`;

/** An image is a link too: loading it would tell another site what the model wrote. */
function link(address, children) {
  const safe = /^(https?:\/\/|mailto:)/i.test(address);
  return (
    safe &&
    make("a", { href: address, title: address, target: "_blank", rel: "noopener noreferrer" }, children)
  );
}

function emphasis(mark, wrap) {
  const [first] = mark;
  const [before, after] =
    first === "_" ? [String.raw`(?<![\p{L}\p{N}_])`, String.raw`(?![\p{L}\p{N}])`] : ["", ""];
  const marks = `[${first}]{${mark.length}}`;
  const lone = mark.length === 1 ? first : "";
  const opening = `${before}${marks}(?![\\s${first}])`;
  const closing = `(?<![\\s${lone}])${marks}(?![${first}])${after}`;
  return [new RegExp(`${opening}(${BODY})${closing}`, "ysu"), ([, text], inner) => wrap(inner(text))];
}

const strong = (children) => make("strong", children);
const slanted = (children) => make("em", children);

/** Each is tried in turn where a mark is. One that gives false leaves its text as it is. */
const SPANS = [
  [/\\([!-/:-@[-`{-~])/y, ([, mark]) => mark],
  [
    /(?<!`)(`{1,8})(?!`)(.{1,1000}?)(?<!`)\1(?!`)/sy,
    ([, , text]) => make("code", text.replace(/^ (.+) $/, "$1")),
  ],
  [
    /!?\[([^[\]]{0,500})\]\(((?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/y,
    ([, text, address], inner) => link(address, text.includes("://") ? text : inner(text || "image")),
  ],
  [/<(https?:\/\/[^\s<>]{1,2000})>/y, ([, address]) => link(address, address)],
  [/\bhttps?:\/\/[^\s<>]{0,2000}[^\s<>.,:;!?"')\]*_]/y, ([address]) => link(address, address)],
  ...[..."*_"].flatMap((mark) => [
    emphasis(mark.repeat(3), (children) => strong(slanted(children))),
    emphasis(mark.repeat(2), strong),
    emphasis(mark, slanted),
  ]),
  emphasis("~~", (children) => make("del", children)),
];

function spanAt(text, at, depth) {
  for (const [pattern, build] of SPANS) {
    pattern.lastIndex = at;
    const match = pattern.exec(text);
    if (match)
      return {
        node: build(match, (inner) => inline(inner, depth + 1)) || match[0],
        end: at + match[0].length,
      };
  }
  return null;
}

/** Strings and elements. */
export function inline(text, depth = 0) {
  const nodes = [];
  const marks = /[\\`![<*_~]|http/g;
  let done = 0;
  for (let mark; depth < DEPTH_LIMIT && (mark = marks.exec(text)); ) {
    const span = spanAt(text, mark.index, depth);
    if (!span) continue;
    nodes.push(text.slice(done, mark.index), span.node);
    marks.lastIndex = done = span.end;
  }
  return [...nodes, text.slice(done)];
}
