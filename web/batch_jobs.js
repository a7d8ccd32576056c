// A batch: a job for each file. The page sends a few at once, and the server runs those in shared passes.
import { emptyReply, generate, get, getHealth, post, wasStopped } from "./api.js";
import { sleep } from "./dom.js";
import { health } from "./health.js";
import { narrator } from "./reply.js";
import { Store, newId } from "./store.js";

/** A browser opens six connections to a server, and the rest of the page needs two. */
const MOST_AT_ONCE = 4;
const MOST_BYTES = 32 * 2 ** 20;
const RETRY_MILLISECONDS = 2000;

const store = new Store("batch");

/** Each is {id, name, bytes, text, settings, fingerprint, reply, error}. An unreadable one has no text. */
export const jobs = await store.all();

/** The jobs under way, each with its {reply, progress} so far. */
export const running = new Map();

/** Whether the budget cut the reply short. `sluice batch` also keeps a reply that any other limit ended. */
export function wasCut({ reply, settings }) {
  if (reply?.figures?.finish) return reply.figures.finish === "budget_full";
  // An older record lacks the cause, so any limit but the one that was asked for counts.
  return reply?.finish === "length" && reply.usage?.completion_tokens !== settings.max_tokens;
}

const agree = (used, present) => !used || !present || used === present;

/** A reply counts only for the model and the settings that made it. */
export function isDone(job, settings) {
  const sameModel =
    job.reply && agree(job.reply.model, health.model) && agree(job.fingerprint, health.fingerprint);
  return sameModel && !wasCut(job) && JSON.stringify(job.settings) === JSON.stringify(settings);
}

export const isDue = (job, settings) => "text" in job && !isDone(job, settings);

/** The encoding is for a file with no byte order mark. An empty one is UTF-8. */
export async function add(file, encoding) {
  const job = { id: newId(), name: file.name, bytes: file.size };
  try {
    if (file.size > MOST_BYTES)
      throw new Error("The file is larger than the server takes; give a part of it");
    const bytes = new Blob([await file.arrayBuffer()]);
    const { text } = await post(`text/decode?${new URLSearchParams({ encoding })}`, bytes);
    Object.assign(job, text.trim() ? { text } : { error: "The file is empty" });
  } catch (error) {
    job.error =
      error instanceof DOMException ? "It cannot be read; choose files, not a folder" : error.message;
  }
  jobs.push(job);
  await store.put(job);
}

/** A double click asks twice. */
export function remove(job) {
  if (jobs.includes(job)) jobs.splice(jobs.indexOf(job), 1);
  return store.delete(job.id);
}

/** As `sluice batch` does it. */
function compose(prompt, text) {
  if (!prompt) return text;
  if (prompt.includes("{text}")) return prompt.replace("{text}", () => text);
  return prompt + (prompt.endsWith("\n") ? "\n" : "\n\n") + text;
}

async function attempt(job, settings, signal, onNews) {
  const { prompt, ...sampling } = settings;
  const request = { ...sampling, seed: 0, messages: [{ role: "user", content: compose(prompt, job.text) }] };
  const narrate = narrator();
  const live = { reply: emptyReply(), progress: narrate({}) };
  const note = (progress) => {
    live.progress = narrate(progress);
    onNews();
  };
  running.set(job, live);
  onNews();
  try {
    await generate(request, live.reply, { signal, onNews: note });
    return live.reply;
  } finally {
    running.delete(job);
  }
}

/** A file that the server refuses fails alone. Trouble with the server itself is thrown. */
async function finish(job, settings, signal, onNews) {
  let outcome, fingerprint;
  while (!outcome) {
    try {
      ({ fingerprint } = await getHealth());
      outcome = { reply: await attempt(job, settings, signal, onNews), error: undefined };
    } catch (error) {
      if (wasStopped(error) || error.status === 0 || error.status > 500) throw error;
      if (error.status === 429) await sleep(RETRY_MILLISECONDS);
      else outcome = { reply: undefined, error: error.message };
    }
  }
  Object.assign(job, outcome, { settings, fingerprint });
  await store.put(job);
  onNews();
}

/** Runs the jobs that are due, and those that are added meanwhile. It returns after all its requests. */
export async function run(settings, signal, onNews) {
  const taken = new Set();
  const next = () => jobs.find((job) => !taken.has(job) && isDue(job, settings));
  async function lane() {
    for (let job; (job = next()); ) {
      taken.add(job);
      await finish(job, settings, signal, onNews);
    }
  }
  const { max_batch } = await get("engine");
  const lanes = Array.from({ length: Math.min(max_batch, MOST_AT_ONCE) }, lane);
  await Promise.allSettled(lanes);
  await Promise.all(lanes);
}

/** Pairs of a name and a text. No two names are alike, even on a disk that ignores case. */
export function results() {
  const used = new Set();
  return jobs.flatMap((job) => {
    const { name, settings, reply } = job;
    const safe = name.replace(/(?<=.)\.[^.]*$/, "").replace(/^\.|[\p{Cc}/\\:*?"<>|]/gu, "_");
    let stem = safe;
    for (let copy = 2; used.has(stem.toLowerCase()); copy++) stem = `${safe}-${copy}`;
    used.add(stem.toLowerCase());
    if (!reply || wasCut(job)) return [];
    const { content, reasoning, model, finish: finish_reason, usage, figures } = reply;
    const meta = { version: 1, input: name, model, settings, finish_reason, reasoning, usage, ...figures };
    return [
      [`${stem}.out.txt`, content.endsWith("\n") ? content : `${content}\n`],
      [`${stem}.meta.json`, `${JSON.stringify(meta, null, 2)}\n`],
    ];
  });
}
