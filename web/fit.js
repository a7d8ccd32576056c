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

const between = ([low, high], format) =>
  format(low) === format(high) ? format(low) : `${format(low)} to ${format(high)}`;

/** A prediction is good for two digits at most. */
const rough = (value) => number(value && Number(value.toPrecision(2)));

/** The prediction to show, and the words for what it rests on. */
function predictionOf(plan) {
  const { device } = chosen();
  if (plan.gpu_speed && device === "cuda") return [plan.gpu_speed, "this machine's GPU"];
  return plan.speed ? [plan.speed, "this machine's CPU"] : [plan.typical_speed, "a typical CPU, not this one"];
}

function showSpeed(speed, experts) {
  update($("fit-speed"), [
    figure("Replies", rough(speed.decode_tok_s), "tok/s", between(speed.decode_tok_s_range, rough)),
    figure("Prompts", rough(speed.prefill_tok_s), "tok/s", between(speed.prefill_tok_s_range, rough)),
    figure("Read a token", size(speed.bytes_read), "", speed.bytes_read > 0 && between(speed.bytes_read_range, size)),
    experts > 0 &&
      figure(
        "Expert hits",
        percent(speed.expert_hit_rate),
        "",
        speed.expert_hit_rate < 1 && between(speed.expert_hit_rate_range, percent),
      ),
  ]);
}

function drafterNote({ bytes, fits, pays, speedup, acceptance_rate }) {
  const drafter = `A small drafter of ${size(bytes)}`;
  if (!fits) return `${drafter} would not fit.`;
  if (!pays) return speedup[1] !== null && `${drafter} would gain nothing.`;
  const accepted = between(acceptance_rate, percent);
  return `${drafter} would make replies ${between(speedup, rough)} times as fast, with ${accepted} of its guesses accepted.`;
}

function gpuNote(plan, shown) {
  if (plan.gpu_speed && shown !== plan.gpu_speed && chosen().device !== "cpu")
    return `On the GPU, replies would come at ${between(plan.gpu_speed.decode_tok_s_range, rough)} tok/s.`;
  if (!plan.gpu_speed && chosen().device === "cuda")
    return "For the GPU's speed, run 'sluice doctor' once, and choose budgets that suit the GPU.";
}

function showPrediction(plan) {
  const [speed, basis] = predictionOf(plan);
  const longest = plural(speed.longest_tokens, "token");
  const notes = [
    `Predicted for ${plural(plan.tokens, "token")} on ${basis}, with no drafter.`,
    plan.speed_unknown && `${sentence(plan.speed_unknown)}.`,
    gpuNote(plan, speed),
    `The budget holds ${longest}, and then gives ${between(speed.longest_decode_tok_s_range, rough)} tok/s.`,
    drafterNote(speed.drafter_gain),
  ];
  showSpeed(speed, plan.experts);
  update($("fit-note"), notes.filter(Boolean).join(" "));
}

/** The slider's scale is logarithmic. */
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
  if (plan.fits) showPrediction(plan);
  else for (const id of ["fit-speed", "fit-note"]) update($(id));
  showSlider(plan);
  update($("fit-memory"), plan.fits && memoryShares(plan.memory));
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
  showVerdict("", "Reading its headers. This may also measure the machine.");
  refreshFit();
}

slider.oninput = () =>
  (form.elements.budget.value = sizeFlag(span[0] * (span[1] / span[0]) ** (slider.value / slider.max)));
form.onchange = refreshFit;
form.onsubmit = (event) => event.preventDefault();
