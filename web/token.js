// The token that `sluice web` hands over in the address, as #token=HEX, for loading by path and downloading.
// All tabs share it. It is worth nothing once its server has ended.
import { ifAllowed } from "./key.js";

const ITEM = "sluice.token";

let own = null;

/** Moves it out of the address, which the user may copy or show. */
export function takeToken() {
  const [, given] = location.hash.match(/^#token=([0-9a-f]+)$/) ?? [];
  if (!given) return;
  own = given;
  ifAllowed(() => localStorage.setItem(ITEM, given));
  history.replaceState(null, "", "#");
}

export function tokenHeaders() {
  const token = ifAllowed(() => localStorage.getItem(ITEM)) ?? own;
  return token ? { authorization: `Bearer ${token}` } : {};
}
