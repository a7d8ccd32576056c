// The map of the weights: a cell for each expert and a row for each layer, or a dense model's slabs.
import { $, update } from "./dom.js";
import { number, percent, plural, sentence } from "./format.js";

const [HOTTEST, JUST_CHOSEN] = [8, 9];
const TALLEST = 264;

const canvas = $("map");
let shown;
let pointed = null;

function cellOf(letter) {
  return { present: letter < "a", heat: letter.toLowerCase().charCodeAt(0) - "a".charCodeAt(0) };
}

function gridOf({ map, experts }) {
  const columns = experts || Math.ceil(Math.sqrt(map.length * 2));
  return { columns, rows: Math.ceil(map.length / columns) };
}

/** The legend is the palette, so the theme reaches the canvas too. */
const colourOf = (kind) => getComputedStyle($("map-legend").querySelector(`.${kind}`)).backgroundColor;

function draw() {
  const { columns, rows } = gridOf(shown);
  const scale = devicePixelRatio;
  const width = Math.round(canvas.clientWidth * scale);
  const [across, down] = [
    width / columns,
    Math.max(2, Math.floor(Math.min((TALLEST * scale) / rows, width / columns))),
  ];
  const gap = Math.min(across, down) >= 4 ? Math.ceil(Math.min(across, down) / 16) : 0;
  Object.assign(canvas, { width, height: down * rows });

  const pen = canvas.getContext("2d");
  const [absent, present, hot, chosen] = ["absent", "present", "hot", "chosen"].map(colourOf);
  [...shown.map].forEach((letter, index) => {
    const cell = cellOf(letter);
    const [left, right] = [0, 1].map((edge) => Math.round(((index % columns) + edge) * across));
    const paint = (fillStyle, globalAlpha) => {
      Object.assign(pen, { fillStyle, globalAlpha });
      pen.fillRect(left, Math.floor(index / columns) * down, right - left - gap, down - gap);
    };
    paint(cell.heat === JUST_CHOSEN ? chosen : cell.present ? present : absent, 1);
    if (cell.present && cell.heat && cell.heat <= HOTTEST) paint(hot, cell.heat / HOTTEST);
  });
}

function describe() {
  const { map, experts, device } = shown;
  const [present, absent] =
    device === "cpu" ? ["in memory", "on disk"] : ["on the GPU", "on the host or disk"];
  update($("present-label"), sentence(present));
  update($("absent-label"), sentence(absent));
  const held = map.replace(/[a-z]/g, "").length;
  const all = plural(map.length, experts ? "expert" : "slab");
  const whole = `${number(held)} of ${all} ${present} (${percent(held / map.length)})`;
  canvas.ariaLabel = whole;
  if (!experts || !map[pointed]) return update($("map-caption"), whole);
  const place = `Expert ${pointed % experts} of sparse layer ${Math.floor(pointed / experts)}`;
  update($("map-caption"), `${place} is ${cellOf(map[pointed]).present ? present : absent}`);
}

/** From what /engine gives. */
export function showMap(engine) {
  shown = engine;
  update($("map-title"), engine.experts ? "Expert cache" : "Weights, in the order of a pass");
  $("map-card").classList.toggle("dense", !engine.experts);
  describe();
  draw();
}

canvas.onpointermove = canvas.onpointerleave = ({ type, offsetX, offsetY }) => {
  const { columns, rows } = gridOf(shown);
  const [column, row] = [
    (offsetX / canvas.clientWidth) * columns,
    (offsetY / canvas.clientHeight) * rows,
  ].map(Math.floor);
  pointed = type === "pointermove" ? row * columns + column : null;
  describe();
};
