// Figures and bars that the views share. Each gives the children of its container.
import { make } from "./dom.js";
import { size } from "./format.js";

/** For a list of definitions. */
export function figure(label, value, unit, note) {
  return make(
    "div",
    make("dt", label),
    make("dd", value, unit && make("small", ` ${unit}`)),
    make("dd.hint", note),
  );
}

/** Parts are {kind, label, value}, and the kind chooses the colour. */
export function segments(parts) {
  const total = parts.reduce((sum, part) => sum + part.value, 0);
  const share = (part) => ({ style: { flexGrow: (100 * part.value) / total } });
  return parts.filter((part) => part.value > 0).map((part) => make(`i.${part.kind}`, share(part)));
}

export function sharesOf(parts, format) {
  const entry = ({ kind, label, value }) => make("li", make(`i.${kind}`), label, make("b", format(value)));
  return [
    make("div.shares", segments(parts)),
    make("ul.legend", parts.filter((part) => part.value > 0).map(entry)),
  ];
}

const MEMORY = {
  kept: "Dense weights",
  ring: "Streaming",
  expert_cache: "Experts",
  kv: "Context",
  other: "The rest",
  unused: "Unused",
};

export function memoryShares(memory) {
  return sharesOf(
    Object.entries(MEMORY).map(([kind, label]) => ({ kind, label, value: memory[kind] })),
    size,
  );
}
