// What is said about a reply, in a chat and in a batch alike.
import { Pace, duration, joined, number, percent, plural } from "./format.js";

/** Returns a function that turns each progress report of one reply into a status line. */
export function narrator() {
  const pace = new Pace();
  return ({ prompt_tokens: total, read, generated }) => {
    if (generated) return `Writing · ${plural(generated, "token")}`;
    if (!read) return "Waiting for the model";
    return joined(
      `Reading the prompt · ${percent(read / total)} of ${number(total)} tokens`,
      pace.left(read, total),
    );
  };
}

export function summaryOf({ usage, figures, finish }) {
  if (!usage) return "";
  return joined(
    plural(usage.completion_tokens, "token"),
    figures.decode_tok_s && `${number(figures.decode_tok_s)} tok/s`,
    `first after ${duration(figures.ttft_s)}`,
    finish === "length" && "cut short by a limit",
  );
}
