// One prompt, answered with speculation and then without. Run together they would share passes and tie, so
// the first is recorded and replayed beside the second. Going second, plain decoding gets the warmer caches.
import { emptyReply, generate, wasStopped } from "./api.js";
import { $, make, readForm, throttled, update } from "./dom.js";
import { duration, joined, number, plural } from "./format.js";

const WARM_UP_MILLISECONDS = 2000;

class Lane {
  /** Moments of {at, text, tokens}, in milliseconds from the first token. */
  #record = [];
  #began;
  #parts = {
    status: make("span.hint"),
    bar: make("progress"),
    text: make("div.output", { dir: "auto", tabIndex: 0 }),
  };

  constructor(name, speculation) {
    const { status, bar, text } = this.#parts;
    this.speculation = speculation;
    this.element = make(
      speculation ? "div.lane.speculative" : "div.lane",
      make("div.card-head", make("h3", name), status),
      bar,
      text,
    );
    Object.assign(bar, { value: 0, ariaLabel: name });
  }

  /** Since the first token. */
  get elapsed() {
    return this.#began ? performance.now() - this.#began : 0;
  }

  async run(request, signal, onNews) {
    const reply = (this.reply = emptyReply());
    const note = ({ generated: tokens }) => {
      const text = reply.reasoning + reply.content;
      if (text) this.#began ??= performance.now();
      this.#record.push({ at: this.elapsed, text, tokens: reply.usage?.completion_tokens ?? tokens });
      onNews();
    };
    const x_sluice = { speculation: this.speculation, logits_hash: true };
    await generate({ ...request, x_sluice }, reply, { signal, onNews: note });
  }

  /** As it stood at some time, on a course of so many tokens. */
  show(length, at = Infinity) {
    const moment = this.#record.findLast((earlier) => earlier.at <= at);
    const { status, bar, text } = this.#parts;
    const { usage, figures } = this.reply ?? {};
    const over = usage && moment === this.#record.at(-1);
    const result = () =>
      joined(
        figures.decode_tok_s && `${number(figures.decode_tok_s)} tok/s`,
        figures.drafted_tokens && `${number(figures.tokens_per_pass)} tokens a pass`,
        duration(moment.at / 1000),
      );
    update(
      status,
      over ? result() : moment ? joined(usage && "Replay", plural(moment.tokens, "token")) : "Waiting",
    );
    update(text, moment?.text);
    Object.assign(bar, { max: length, value: moment?.tokens ?? 0 });
    text.scrollTop = text.scrollHeight;
  }
}

function verdictOf(speculative, plain) {
  const [ours, theirs] = [speculative.figures, plain.figures];
  const sameText = speculative.content === plain.content && speculative.reasoning === plain.reasoning;
  const ratio = ours.decode_tok_s / theirs.decode_tok_s;
  const speed = ours.drafted_tokens
    ? `${ratio.toFixed(2)}× the speed of plain`
    : "nothing was worth drafting";
  if (sameText && ours.logits_hash === theirs.logits_hash)
    return ["good", `Identical, to the last bit of every logit · ${speed}`];
  return ours.lossy_drafts
    ? ["", `Different, as --accept-top-k allows · ${speed}`]
    : ["bad", "Different, which is a bug in Sluice"];
}

function showVerdict(kind, words) {
  $("race-verdict").className = words ? `notice ${kind}` : "";
  update($("race-verdict"), words);
}

/** Or the first run alone would pay for loading the weights and the drafter. */
async function warmUp(request, signal) {
  const enough = new AbortController();
  let timer;
  const onNews = ({ generated }) =>
    generated && (timer ??= setTimeout(() => enough.abort(), WARM_UP_MILLISECONDS));
  try {
    await generate(request, emptyReply(), { signal: AbortSignal.any([signal, enough.signal]), onNews });
  } catch (error) {
    if (!enough.signal.aborted) throw error;
  }
}

async function race({ prompt, max_tokens }, signal) {
  const request = { messages: [{ role: "user", content: prompt }], temperature: 0, max_tokens };
  const [speculative, plain] = [new Lane("Speculative", true), new Lane("Plain", false)];
  const show = () => {
    const length = speculative.reply?.usage?.completion_tokens ?? max_tokens;
    speculative.show(length, plain.reply && !plain.reply.usage ? plain.elapsed : Infinity);
    plain.show(length);
  };
  $("lanes").replaceChildren(speculative.element, plain.element);
  show();
  $("race").scrollIntoView({ block: "nearest" });
  showVerdict("", "Warming up…");
  await warmUp(request, signal);
  showVerdict();
  const showSoon = throttled(show);
  const replay = setInterval(showSoon, 200);
  try {
    await speculative.run(request, signal, showSoon);
    await plain.run(request, signal, showSoon);
  } finally {
    clearInterval(replay);
    show();
  }
  return verdictOf(speculative.reply, plain.reply);
}

let stopper = null;

$("race-form").onsubmit = async (event) => {
  event.preventDefault();
  if (stopper) return stopper.abort();
  stopper = new AbortController();
  update($("race-start"), "Stop");
  const failure = (error) => (wasStopped(error) ? ["", "Stopped"] : ["bad", error.message]);
  showVerdict(...(await race(readForm(event.target), stopper.signal).catch(failure)));
  update($("race-start"), "Race");
  stopper = null;
};
