// The saved conversations, which all tabs share.
import { Store, newId } from "./store.js";

const store = new Store("conversations");
const otherTabs = new BroadcastChannel("sluice.conversations");
const byId = new Map((await store.all()).map((record) => [record.id, record]));
let listener = () => {};

/** It is called with the id of one that another tab changed, and with none for this tab's changes. */
export const onChange = (callback) => (listener = callback);

export const find = (id) => byId.get(id);

export const create = (settings = {}) => ({
  id: newId(),
  title: "",
  settings: { ...settings },
  messages: [],
});

/** The latest first. */
export function search(words) {
  const has = (text) => text.toLowerCase().includes(words.trim().toLowerCase());
  const found = [...byId.values()].filter(
    (c) => has(c.title) || c.messages.some((message) => has(message.content)),
  );
  return found.sort((a, b) => b.updated - a.updated);
}

export function titleOf({ title, messages }) {
  const opening = messages[0]?.content.trim().split("\n")[0];
  return title || (opening ? [...opening.slice(0, 160)].slice(0, 80).join("") : "New chat");
}

function apply(id, conversation) {
  if (conversation) byId.set(id, conversation);
  else byId.delete(id);
}

function publish(id, conversation) {
  apply(id, conversation);
  otherTabs.postMessage({ id, conversation });
  listener();
}

otherTabs.onmessage = ({ data }) => {
  apply(data.id, data.conversation);
  listener(data.id);
};

export function save(conversation) {
  conversation.updated = Date.now();
  publish(conversation.id, conversation);
  return store.put(conversation);
}

export function remove({ id }) {
  publish(id, null);
  return store.delete(id);
}

/** For Chat Completions. A reply that came to nothing is left out. */
export function requestOf({ settings, messages }) {
  const { system, thinking, ...sampling } = settings;
  const turns = messages
    .filter((message) => message.content)
    .map(({ role, content, reasoning }) => ({ role, content, reasoning_content: reasoning || undefined }));
  return {
    ...sampling,
    enable_thinking: thinking && thinking === "on",
    messages: system ? [{ role: "system", content: system }, ...turns] : turns,
  };
}

export function markdownOf(conversation) {
  const turns = requestOf(conversation).messages.map(({ role, content }) => `## ${role}\n\n${content}\n`);
  return [`# ${titleOf(conversation)}\n`, ...turns].join("\n");
}
