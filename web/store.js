// What the page keeps in the browser: a record for each conversation, and for each file of the batch.
// docs/guide/web.md describes them.
import { showAlert } from "./dom.js";

/** Of each record. It rises when a member goes or changes its meaning. */
const VERSION = 1;

const outcome = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function open() {
  const request = indexedDB.open("sluice");
  request.onupgradeneeded = () => {
    for (const name of ["conversations", "batch"]) request.result.createObjectStore(name, { keyPath: "id" });
  };
  const opened = await outcome(request);
  opened.onversionchange = () => opened.close();
  return opened;
}

let database;

export class Store {
  #name;

  constructor(name) {
    this.#name = name;
  }

  /** The page goes on without storage, and says so. */
  async #transact(mode, work) {
    try {
      const transaction = (await (database ??= open())).transaction(this.#name, mode);
      const request = work(transaction.objectStore(this.#name));
      await new Promise((resolve, reject) => {
        transaction.oncomplete = resolve;
        transaction.onabort = () => reject(transaction.error);
      });
      return request.result;
    } catch (error) {
      showAlert(`This browser cannot keep your work, so export what you need: ${error.message}`);
      return [];
    }
  }

  /** Those of another version are left as they are. */
  async all() {
    const records = await this.#transact("readonly", (store) => store.getAll());
    const known = records.filter((record) => record.version === VERSION);
    if (known.length < records.length)
      showAlert("Some of your work was saved by a newer Sluice. It is kept, but this one cannot show it.");
    return known;
  }

  put(record) {
    return this.#transact("readwrite", (store) => store.put({ ...record, version: VERSION }));
  }

  delete(id) {
    return this.#transact("readwrite", (store) => store.delete(id));
  }
}

let lastTime = 0;

/** Ids sort in the order of their making. */
export function newId() {
  lastTime = Math.max(Date.now(), lastTime + 1);
  return lastTime.toString(36) + Math.random().toString(36).slice(2, 8);
}
