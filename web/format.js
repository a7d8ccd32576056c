// Figures for people. One that is missing is a dash.

const known = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");

/** About three digits. */
export const number = known((value) => {
  const digits = value >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return value.toLocaleString("en", digits);
});

export const percent = known((share) => `${Math.round(share * 100)}%`);

function scaled(value, base, units) {
  let unit = 0;
  for (; value >= 999.5 && unit < units.length - 1; unit++) value /= base;
  return number(value) + units[unit];
}

export const size = known((bytes) => scaled(bytes, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]));
export const count = known((value) => scaled(value, 1000, ["", "K", "M", "B", "T"]));
export const perSecond = (value, unit) => `${scaled(value, 1000, [" ", " k", " M", " G", " T"])}${unit}/s`;

/** As --budget takes it, rounded up. */
export function sizeFlag(bytes) {
  const mebibytes = Math.ceil(bytes / 2 ** 20);
  return mebibytes < 1024 ? `${mebibytes}M` : `${Math.ceil(mebibytes / 102.4) / 10}G`;
}

export const duration = known((seconds) => {
  if (seconds < 0.0009995) return `${number(seconds * 1e6)} µs`;
  if (seconds < 0.9995) return `${number(seconds * 1000)} ms`;
  return seconds < 60 ? `${number(seconds)} s` : roughly(seconds);
});

function roughly(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 59) return `${Math.ceil(seconds)} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export const plural = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export const joined = (...parts) => parts.filter(Boolean).join(" · ");

/** The server's messages start in lower case and have no full stop. */
export const sentence = (text) => text.replace(/^[a-z]+\s/, (word) => word[0].toUpperCase() + word.slice(1));

/** Tells the time left, from the pace since it was first asked. */
export class Pace {
  #first;

  left(done, total) {
    const now = performance.now() / 1000;
    if (!this.#first || done < this.#first.done) this.#first = { now, done };
    const rate = (done - this.#first.done) / (now - this.#first.now);
    return rate > 0 && done < total ? `about ${roughly((total - done) / rate)} left` : "";
  }
}
