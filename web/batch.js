// The batch's view.
import { wasStopped } from "./api.js";
import * as batch from "./batch_jobs.js";
import {
  $,
  announce,
  confirmLoss,
  copyButton,
  fillForm,
  make,
  readForm,
  saveFile,
  showAlert,
  throttled,
  update,
} from "./dom.js";
import { Pace, joined, plural, size } from "./format.js";
import { explain, onHealth } from "./health.js";
import { summaryOf } from "./reply.js";
import { zip } from "./zip.js";

const form = $("batch-form");
const rows = new Map();
/** While it runs: {stopper, pace}. */
let run = null;

/** A job's state, which is also its row's class, and the status to show. */
function stateOf(job, settings) {
  if (batch.running.has(job)) return ["running", batch.running.get(job).progress];
  if (job.error) return ["failed", job.error];
  if (batch.wasCut(job)) return ["failed", "The budget cut the reply short; raise it"];
  if (batch.isDone(job, settings)) return ["done", summaryOf(job.reply)];
  return [
    "waiting",
    job.reply
      ? "Answered with other settings or another model"
      : joined("Waiting", size(job.bytes), job.notice),
  ];
}

function rowView(job) {
  const [status, preview, output] = [
    make("span.status"),
    make("span.preview"),
    make("div.output", { dir: "auto" }),
  ];
  const remove = make("button.quiet", "Remove");
  const actions = make(
    "div.actions",
    copyButton(() => output.textContent),
    remove,
  );
  const details = make(
    "details",
    make("summary", make("bdi.name", job.name), status, preview),
    output,
    actions,
  );
  const element = make("li", details);
  remove.onclick = async () => {
    await batch.remove(job);
    $("batch-files").focus();
    show();
  };

  function refresh(settings) {
    const [state, words] = stateOf(job, settings);
    const reply = batch.running.get(job)?.reply ?? job.reply;
    const text = reply?.content || reply?.reasoning || "";
    element.className = state;
    remove.disabled = state === "running";
    update(status, words);
    update(preview, state === "running" && text.length > 60 ? `…${text.slice(-60)}` : text.slice(0, 200));
    update(output, text);
  }

  return { element, refresh };
}

function showRows(settings) {
  for (const [job, row] of rows) if (!batch.jobs.includes(job) && rows.delete(job)) row.element.remove();
  for (const job of batch.jobs) {
    if (!rows.has(job)) {
      rows.set(job, rowView(job));
      $("jobs").append(rows.get(job).element);
    }
    rows.get(job).refresh(settings);
  }
}

function show() {
  const { jobs } = batch;
  const settings = readForm(form);
  const count = (state) => jobs.filter((job) => stateOf(job, settings)[0] === state).length;
  const [done, failed] = [count("done"), count("failed")];
  const due = jobs.filter((job) => batch.isDue(job, settings)).length;
  const left = run?.pace.left(done, jobs.length - failed);
  const summary = joined(
    `${done} of ${plural(jobs.length, "file")} done`,
    failed && `${failed} failed`,
    left,
  );
  update($("batch-summary"), jobs.length ? summary : "No files yet");
  const runLabel = due ? `Run ${plural(due, "file")}` : "Run";
  update($("batch-run"), run ? "Pause" : runLabel);
  Object.assign($("batch-progress"), { max: jobs.length || 1, value: done + failed, hidden: !jobs.length });
  $("batch-run").disabled = !run && !due;
  $("batch-empty").hidden = jobs.length > 0;
  $("batch-clear").hidden = !jobs.length || Boolean(run);
  $("batch-download").hidden = !jobs.some((job) => job.reply && !batch.wasCut(job));
  for (const field of form.elements) if (field.name) field.readOnly = Boolean(run);
  showRows(settings);
}

async function start() {
  run = { stopper: new AbortController(), pace: new Pace() };
  show();
  try {
    await batch.run(readForm(form), run.stopper.signal, throttled(show, 150));
  } catch (error) {
    if (!wasStopped(error)) showAlert(`The batch is paused. ${await explain(error)}`);
  }
  run = null;
  show();
  announce($("batch-summary").textContent);
}

async function addFiles(files) {
  for (const file of files) {
    await batch.add(file, $("batch-encoding").value.trim());
    show();
  }
}

export { show as showBatch };

const tried = batch.jobs.find((job) => job.settings);
if (tried) fillForm(form, tried.settings);

onHealth(() => $("batch-view").hidden || show());
form.oninput = show;
form.onsubmit = (event) => {
  event.preventDefault();
  if (run) run.stopper.abort();
  else start();
};

$("batch-files").onchange = ({ target }) => {
  addFiles([...target.files]);
  target.value = "";
};
$("batch-view").ondragover =
  $("batch-view").ondragleave =
  $("batch-view").ondrop =
    (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      $("drop").classList.toggle("over", event.type === "dragover");
      if (event.type === "drop") addFiles([...event.dataTransfer.files]);
    };

$("batch-download").onclick = () => saveFile("sluice-batch.zip", zip(batch.results()));
$("batch-clear").onclick = async () => {
  if (
    batch.jobs.some((job) => job.reply) &&
    !(await confirmLoss("Clear the files and their results?", "Clear"))
  )
    return;
  await Promise.all([...batch.jobs].map(batch.remove));
  $("batch-files").focus();
  show();
};

addEventListener("beforeunload", (event) => run && event.preventDefault());
