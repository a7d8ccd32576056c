// "Will it fit, and how fast?", for one model and the settings in the form.
import { post } from "./api.js";
import { figure, memoryShares } from "./charts.js";
import { $, make, readForm, update } from "./dom.js";
import { joined, number, percent, plural, sentence, size, sizeFlag } from "./format.js";

const form = $("fit-form");
const slider = $("budget-slider");

let model;
/** The budgets at the slider's ends. */
let span;
let [asking, stale] = [false, false];

/** For /admin/load, and with `tokens` for /admin/plan. */
export function chosen() {
  const { kv_bits, ...settings } = readForm(form);
  return { ...settings, model, kv_bits: kv_bits && Number(kv_bits) };
}

function verdictOf(plan) {
  const budget = sizeFlag(plan.budget_bytes);
  if (!plan.fits)
    return ["bad", `It does not fit in ${budget}. The smallest budget is ${sizeFlag(plan.smallest_budget)}.`];
  if (plan.budget_bytes > plan.available_bytes)
    return [
      "bad",
      `It would run in ${budget}, but this machine has only ${sizeFlag(plan.available_bytes)} to give.`,
    ];
  if (plan.budget_bytes >= plan.resident_budget) return ["good", `It fits whole in ${budget}.`];
  return [
    "good",
    `It runs in ${budget} by streaming from disk, and would fit whole in ${sizeFlag(plan.resident_budget)}.`,
  ];
}

function showVerdict(kind, words) {
  $("fit-verdict").className = `notice ${kind}`;
  update($("fit-verdict"), words);
}

function showSpeed({ speed, experts }) {
  update(
    $("fit-speed"),
    speed && [
      figure("Replies", number(speed.decode_tok_s), "tok/s"),
      figure("Prompts", number(speed.prefill_tok_s), "tok/s"),
      figure("Read a token", size(speed.bytes_read)),
      experts > 0 && figure("Expert hits", percent(speed.expert_hit_rate)),
    ],
  );
}

/** Its scale is logarithmic. */
function showSlider(plan) {
  span = [plan.smallest_budget, Math.min(plan.resident_budget, plan.available_bytes)];
  slider.hidden = $("slider-ends").hidden = span[1] <= span[0];
  slider.ariaValueText = size(plan.budget_bytes);
  if (document.activeElement !== slider)
    slider.value = (slider.max * Math.log(plan.budget_bytes / span[0])) / Math.log(span[1] / span[0]);
  const top = span[1] === plan.resident_budget ? "all in memory" : "all that is free";
  update(
    $("slider-ends"),
    make("span", `${sizeFlag(span[0])}, the least`),
    make("span", `${sizeFlag(span[1])}, ${top}`),
  );
}

function showPlan(plan) {
  const experts = plan.experts && `${plan.active_experts} of ${plan.experts} experts`;
  const window = `a window of ${number(plan.context_window)} tokens`;
  const basis = `Predicted for ${plural(plan.tokens, "token")} on this machine's CPU, with no drafter.`;
  update(
    $("fit-facts"),
    joined(
      plan.family,
      `${size(plan.weight_bytes)} of weights`,
      plural(plan.layers, "layer"),
      experts,
      window,
    ),
  );
  showVerdict(...verdictOf(plan));
  showSpeed(plan.fits ? plan : {});
  showSlider(plan);
  update($("fit-memory"), plan.fits && memoryShares(plan.memory));
  update(
    $("fit-note"),
    plan.fits && (plan.speed ? basis : `The speed is unknown. ${sentence(plan.speed_unknown)}.`),
  );
  update($("load"), plan.download_bytes ? `Download ${size(plan.download_bytes)} and load` : "Load");
  $("pull").hidden = !plan.download_bytes;
}

function clear() {
  for (const id of ["fit-speed", "fit-memory", "fit-note"]) update($(id));
  update($("load"), "Load");
  $("pull").hidden = true;
}

/** One request at a time, and only the answer for the latest settings is shown. */
export async function refreshFit() {
  stale = true;
  if (asking || !model) return;
  form.ariaBusy = asking = true;
  while (stale) {
    stale = false;
    try {
      const plan = await post("admin/plan", chosen());
      if (!stale) showPlan(plan);
    } catch (error) {
      if (stale) continue;
      clear();
      showVerdict("bad", error.message);
    }
  }
  form.ariaBusy = asking = false;
}

export function showFit(name) {
  model = name;
  form.hidden = false;
  $("fit-empty").hidden = slider.hidden = $("slider-ends").hidden = true;
  update($("fit-name"), name);
  update($("fit-facts"));
  clear();
  showVerdict("", "Reading its headers. The first time, this also measures the machine.");
  refreshFit();
}

slider.oninput = () =>
  (form.elements.budget.value = sizeFlag(span[0] * (span[1] / span[0]) ** (slider.value / slider.max)));
form.onchange = refreshFit;
form.onsubmit = (event) => event.preventDefault();
