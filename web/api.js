// Requests to the server. Paths are relative, so that the page also works below a proxy's prefix.
import { sentence } from "./format.js";
import { keyHeaders, replaceKey } from "./key.js";
import { tokenHeaders } from "./token.js";

export class ServerError extends Error {
  /** A status of 0: there was no answer. */
  constructor(message, status) {
    super(sentence(message));
    this.status = status;
  }
}

export const wasStopped = (error) => error.name === "AbortError";

function lost(error) {
  throw wasStopped(error)
    ? error
    : new ServerError("the server does not answer; check that it still runs", 0);
}

async function send(path, options) {
  const headers = { ...keyHeaders(), ...(path.startsWith("admin/") && tokenHeaders()) };
  const response = await fetch(path, { ...options, headers }).catch(lost);
  if (response.status !== 401) return response;
  await replaceKey(headers);
  return send(path, options);
}

async function accepted(response) {
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new ServerError(body.error?.message ?? `the server answered ${response.status}`, response.status);
}

function sendBody(path, body, signal) {
  return send(path, { method: "POST", body: body instanceof Blob ? body : JSON.stringify(body), signal });
}

const json = (response) => response.json().catch(lost);

export const get = (path) => send(path).then(accepted).then(json);
export const post = (path, body = {}, signal) => sendBody(path, body, signal).then(accepted).then(json);

/** It is an answer whatever its status. */
export const getHealth = () => send("health").then(json);

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read().catch(lost)).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield* lines;
  }
}

function absorb(reply, chunk) {
  if (chunk.error) throw new ServerError(chunk.error.message, 500);
  const [choice] = chunk.choices;
  reply.model = chunk.model;
  reply.content += choice?.delta.content ?? "";
  reply.reasoning += choice?.delta.reasoning_content ?? "";
  if (choice?.finish_reason) reply.finish = choice.finish_reason;
  if (chunk.x_sluice) reply.figures = chunk.x_sluice;
  if (chunk.usage) reply.usage = chunk.usage;
}

export const emptyReply = () => ({ content: "", reasoning: "" });

/** Streams a chat completion into `reply`, and calls `onNews` at each change, with the latest progress. */
export async function generate(request, reply, { signal, onNews }) {
  const x_sluice = { ...request.x_sluice, progress: true };
  const body = { ...request, stream: true, stream_options: { include_usage: true }, x_sluice };
  const response = await sendBody("v1/chat/completions", body, signal).then(accepted);
  let progress = { read: 0, generated: 0 };
  for await (const line of linesOf(response)) {
    if (line === "data: [DONE]") return;
    if (line.startsWith("data: ")) absorb(reply, JSON.parse(line.slice("data: ".length)));
    else if (line.startsWith(": {")) progress = JSON.parse(line.slice(": ".length));
    else continue;
    onNews(progress);
  }
  throw new ServerError("the connection closed before the reply was finished", 0);
}
