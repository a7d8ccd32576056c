// Picking, downloading and loading a model.
import { get, post } from "./api.js";
import { $, announce, make, showAlert, update } from "./dom.js";
import { chosen, refreshFit, showFit } from "./fit.js";
import { Pace, count, joined, sentence, size } from "./format.js";
import { health, obstacle, onHealth, refreshHealth } from "./health.js";

const SOURCES = {
  huggingface: "Hugging Face cache",
  lmstudio: "LM Studio",
  ollama: "Ollama",
  folder: "Folder",
};
const STAGES = {
  downloading: "Downloading",
  verifying: "Checking the download",
  waiting: "Waiting for requests to finish",
  opening: "Opening the model",
};
const FIRST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct";

let [local, listedOnly] = [[], false];
let [changing, cancelled] = [false, false];
let pace = new Pace();

function pick(name) {
  showFit(name);
  for (const button of $("local-models").querySelectorAll("button"))
    button.ariaPressed = button.value === name;
  $("fit").scrollIntoView({ block: "nearest" });
}

function entry(model) {
  const experts = model.experts && `${model.active_experts} of ${model.experts} experts`;
  const facts = joined(
    size(model.bytes),
    model.parameters && `${count(model.parameters)} parameters`,
    model.type,
    experts,
  );
  const button = make(
    "button",
    { value: model.name, ariaPressed: model.name === chosen().model, onclick: () => pick(model.name) },
    make("bdi.name", model.name),
    make("span.hint", joined(facts, SOURCES[model.source] ?? model.source)),
    model.problem && make("span.hint.problem", sentence(model.problem)),
  );
  return make("li", button);
}

/** Trained heads are listed only as drafters. Models that cannot run go last. */
function showLocal() {
  const words = $("model-name").value.trim().toLowerCase();
  const whole = local.filter((model) => !model.head).sort((a, b) => Boolean(a.problem) - Boolean(b.problem));
  const found = whole.filter((model) => model.name.toLowerCase().includes(words));
  const first = make("button.link", { onclick: () => pick(FIRST_MODEL) }, FIRST_MODEL);
  const none = whole.length
    ? "None matches. Check looks for it as a path, or on the hub."
    : ["None yet. A small one to start with is ", first];
  update($("local-models"), found.map(entry));
  update($("local-note"), !found.length && (listedOnly ? "None found." : none));
  $("listed-only").hidden = !listedOnly;
  update(
    $("drafters"),
    local.filter((model) => !model.problem).map(({ name }) => make("option", { value: name })),
  );
}

export async function showModels() {
  showLoaded();
  try {
    ({ models: local, listed_only: listedOnly } = await get("admin/models"));
    showLocal();
  } catch (error) {
    update($("local-note"), error.message);
  }
}

function showLoad({ stage, done, total }) {
  const counted = total > 0 && (stage === "downloading" || stage === "verifying");
  update($("loaded-name"), `${STAGES[stage]}…`);
  update($("loaded-detail"), counted && joined(`${size(done)} of ${size(total)}`, pace.left(done, total)));
  if (counted) $("load-progress").value = done / total;
  else $("load-progress").removeAttribute("value");
}

function showLoaded() {
  const { load, model, state, warnings } = health;
  $("load-progress").hidden = $("cancel-load").hidden = !load;
  $("unload").hidden = Boolean(load) || !model;
  $("load").ariaDisabled = $("pull").ariaDisabled = changing || Boolean(load);
  update(
    $("warnings"),
    warnings.map((warning) => make("li.notice", sentence(warning))),
  );
  if (load) return showLoad(load);
  pace = new Pace();
  update(
    $("loaded-name"),
    model ? `${model} is loaded` : state === "no_model" ? "No model is loaded" : obstacle(),
  );
  update(
    $("loaded-detail"),
    model && [
      make("a", { href: "#chat" }, "Chat with it"),
      ", or ",
      make("a", { href: "#engine" }, "watch it work"),
      ".",
    ],
  );
}

/** The request returns when the change is done. Meanwhile /health reports its progress. */
async function change(path, body, words) {
  if (changing || health.load) return;
  [changing, cancelled] = [true, false];
  $("alert").hidden = true;
  $("loaded").scrollIntoView({ block: "nearest" });
  setTimeout(refreshHealth, 100);
  showLoaded();
  try {
    await post(path, body);
    announce(words);
  } catch (error) {
    if (!cancelled) showAlert(error.message);
  }
  changing = false;
  refreshHealth();
  await showModels();
  refreshFit();
}

$("model-name").oninput = showLocal;
$("model-search").onsubmit = (event) => {
  event.preventDefault();
  pick(
    $("model-name")
      .value.trim()
      .replace(/^https:\/\/(huggingface|hf)\.co\//, ""),
  );
};
$("load").onclick = () =>
  $("fit-form").reportValidity() && change("admin/load", chosen(), "The model is loaded.");
$("pull").onclick = () => change("admin/pull", { model: chosen().model }, "The model is downloaded.");
$("unload").onclick = () => change("admin/unload", {}, "The model is unloaded.");
$("cancel-load").onclick = () => {
  cancelled = true;
  post("admin/load/cancel").then(refreshHealth, (error) => showAlert(error.message));
};

// The list cannot be read during a load, and a download adds to it, whoever asked for that.
let wasLoading = false;
onHealth(() => {
  const ended = wasLoading && !health.load && !changing && !$("models-view").hidden;
  wasLoading = Boolean(health.load);
  (ended ? showModels : showLoaded)();
});
