// The live view. It asks the server only while it is on the screen.
import { get } from "./api.js";
import { figure, memoryShares, segments, sharesOf } from "./charts.js";
import { $, make, sleep, update } from "./dom.js";
import { duration, joined, number, perSecond, percent, plural, size } from "./format.js";
import { obstacle } from "./health.js";
import "./race.js";
import { showMap } from "./weight_map.js";

const [BUSY_MILLISECONDS, IDLE_MILLISECONDS] = [300, 700];

const LIMITS = [
  ["disk", "Disk", (machine) => perSecond(machine.disk_ceiling_bytes_s, "B")],
  ["memory", "Memory", (machine) => perSecond(machine.memory_ceiling_bytes_s, "B")],
  [
    "arithmetic",
    "Arithmetic",
    ({ integer_ceiling_multiply_adds_s: integer, float_ceiling_multiply_adds_s: float }) =>
      `${perSecond(integer, "MAC")}, floats ${perSecond(float, "")}`,
  ],
  ["link", "Link to the GPU", (machine) => perSecond(machine.link_ceiling_bytes_s, "B")],
];

function showFigures({ decode, prefill, experts, active_experts, drafter }) {
  const rate = (stage) => number(stage.tokens / stage.s);
  const source = { lookup: "lookup", draft: "a small model" }[drafter] ?? `the ${drafter} head`;
  const drafts = drafter
    ? `${number(decode.accepted)} of ${number(decode.drafted)}, by ${source}`
    : "Speculation is off";
  update(
    $("engine-figures"),
    figure("Replies", rate(decode), "tok/s", prefill.s > 0 && `Prompts at ${rate(prefill)} tok/s`),
    figure(
      "Read a token",
      size(decode.bytes_read / decode.tokens),
      "",
      decode.s ? perSecond(decode.bytes_read / decode.s, "B") : "",
    ),
    experts > 0 &&
      figure(
        "Expert hits",
        percent(decode.expert_hit_rate),
        "",
        `${active_experts} of ${experts} run in a layer`,
      ),
    figure("Drafts accepted", percent(decode.accepted / decode.drafted), "", drafts),
    figure("Tokens a pass", number(decode.tokens_per_pass), "", "1 without speculation"),
  );
}

/** Where the time of a token went, in one pass or in the sum of several. */
function timesOf({ tokens, s, draft_s, disk_s, compute_s }, device) {
  return [
    { kind: "compute", label: "Computing", value: compute_s / tokens },
    { kind: "disk", label: device === "cpu" ? "Disk wait" : "Link or disk", value: disk_s / tokens },
    { kind: "draft", label: "Drafting", value: draft_s / tokens },
    { kind: "other", label: "The rest", value: (s - compute_s - disk_s - draft_s) / tokens },
  ];
}

/** The scale leaves out the slowest few, or one cold pass would flatten the others. */
function showTimes({ decode, device }) {
  const times = decode.passes.map((pass) => pass.s / pass.tokens).sort((a, b) => a - b);
  const top = Math.min(times.at(-1), 1.5 * times[Math.floor(times.length * 0.9)]);
  const bar = (pass) => {
    const title = `${plural(pass.tokens, "token")} in ${duration(pass.s)}, with ${pass.drafted} drafted`;
    return make(
      "span",
      { title, style: { height: percent(Math.min(pass.s / pass.tokens / top, 1)) } },
      segments(timesOf(pass, device)),
    );
  };
  const none = make("p.empty", "No tokens yet. Start a race below, or send a message.");
  update($("passes"), times.length ? decode.passes.map(bar) : none);
  update($("time-shares"), times.length > 0 && sharesOf(timesOf(decode, device), duration));
  update(
    $("time-caption"),
    times.length > 0 && `${duration(decode.s / decode.tokens)} a token, a bar a pass`,
  );
}

/** The name of the limit with the largest share, if any has one. */
function bindingOf({ shares }) {
  const most = Math.max(...Object.values(shares));
  return most > 0 ? Object.keys(shares).find((limit) => shares[limit] === most) : null;
}

function showLimits({ decode, prefill, device }, machine) {
  const meter = (stage, limit) => {
    const fill = make("i", { style: { width: percent(Math.min(stage.shares[limit], 1)) } });
    const binds = limit === bindingOf(stage);
    return make(
      binds ? "td.binds" : "td",
      make("div.meter", make("span.shares", fill), percent(stage.shares[limit])),
    );
  };
  const row = ([limit, label, ceiling]) => {
    const name = make(
      "th",
      { scope: "row" },
      label,
      make("span.hint", machine ? ceiling(machine) : "Unknown"),
    );
    return make("tr", name, meter(decode, limit), meter(prefill, limit));
  };
  const verdict = (stage, name) =>
    bindingOf(stage) && `${name} are nearest to the ${bindingOf(stage)} limit. `;
  update($("limit-rows"), LIMITS.filter(([limit]) => limit !== "link" || device !== "cpu").map(row));
  const beyond = [decode, prefill].some(({ shares }) => Math.max(...Object.values(shares)) > 1.05);
  const caveat = beyond && "Above 100%, the machine was slower while it was measured.";
  update($("limits-verdict"), verdict(decode, "Replies"), verdict(prefill, "Prompts"), caveat);
  update($("machine"), machine && joined(plural(machine.threads, "thread"), machine.kernels, machine.io));
}

function show(engine, machine) {
  showFigures(engine);
  showMap(engine);
  showTimes(engine);
  showLimits(engine, machine);
  const budget = Object.values(engine.memory).reduce((sum, bytes) => sum + bytes);
  update($("memory-title"), `The ${engine.device === "cpu" ? "" : "GPU's "}budget of ${size(budget)}`);
  update($("engine-memory"), memoryShares(engine.memory));
}

/** Returns whether the engine is at work. */
async function refresh() {
  try {
    const [engine, machine] = [await get("engine"), await get("machine").catch(() => null)];
    $("engine-empty").hidden = true;
    $("engine-live").hidden = false;
    if (!$("engine-view").hidden) show(engine, machine);
    return engine.requests > 0;
  } catch (error) {
    $("engine-empty").hidden = false;
    $("engine-live").hidden = true;
    update($("engine-empty"), obstacle() ?? error.message);
    return false;
  }
}

let following = false;

export async function showEngine() {
  if (following) return;
  for (following = true; !$("engine-view").hidden; )
    await sleep(!document.hidden && (await refresh()) ? BUSY_MILLISECONDS : IDLE_MILLISECONDS);
  following = false;
}
