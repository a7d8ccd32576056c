// The API key. It lasts as long as the tab, unless the user asks for more.
import { $, showDialog } from "./dom.js";

const ITEM = "sluice.key";

/** Runs `work` on storage, which a browser may refuse this site. */
export function ifAllowed(work) {
  try {
    return work();
  } catch {
    return null;
  }
}

let key = ifAllowed(() => sessionStorage.getItem(ITEM) ?? localStorage.getItem(ITEM));
let asking = null;

function forget() {
  ifAllowed(() => [sessionStorage, localStorage].forEach((storage) => storage.removeItem(ITEM)));
}

/** A header holds bytes, and the server compares them with the key's UTF-8. */
export function keyHeaders() {
  return key ? { "x-api-key": String.fromCharCode(...new TextEncoder().encode(key)) } : {};
}

async function ask() {
  const fields = $("key-form").elements;
  $("key-wrong").hidden = !key;
  while (!(await showDialog($("key-dialog"))));
  key = fields.key.value.trim();
  fields.key.value = "";
  forget();
  ifAllowed(() => (fields.remember.checked ? localStorage : sessionStorage).setItem(ITEM, key));
  $("forget-key").hidden = false;
  asking = null;
}

/** After the server has refused these headers. Requests that it refuses together share one question. */
export async function replaceKey(refused) {
  if (refused["x-api-key"] === keyHeaders()["x-api-key"]) await (asking ??= ask());
}

$("forget-key").hidden = !key;
$("forget-key").onclick = () => {
  forget();
  location.reload();
};
