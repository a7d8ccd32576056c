// The chat. A reply goes on while the user looks at another conversation or view.
import { emptyReply, generate, wasStopped } from "./api.js";
import * as conversations from "./conversations.js";
import {
  $,
  announce,
  confirmLoss,
  fillForm,
  make,
  readForm,
  saveFile,
  showDialog,
  throttled,
  update,
} from "./dom.js";
import { explain, health, obstacle, onHealth, refreshHealth } from "./health.js";
import { questionView, replyView } from "./message.js";
import { narrator } from "./reply.js";

const SAVE_MILLISECONDS = 2000;
const hasKeyboard = matchMedia("(hover: hover)");

let current = conversations.create();
let lastView;
/** The replies under way, by their conversation's id: {stopper, progress}. */
const running = new Map();

const scroller = $("scroller");
const scrollToEnd = () => (scroller.scrollTop = scroller.scrollHeight);
const isAtEnd = (height) => scroller.scrollHeight - scroller.scrollTop - height < 40;

function showList() {
  const entry = (conversation) => {
    const title = conversations.titleOf(conversation);
    const ariaCurrent = conversation.id === current.id ? "true" : null;
    return make(
      "li",
      make("a", { href: `#chat/${conversation.id}`, title, ariaCurrent, dir: "auto" }, title),
    );
  };
  const found = conversations.search($("chat-search").value).map(entry);
  const none = $("chat-search").value ? "Nothing matches." : "Conversations are kept in this browser.";
  update($("conversations"), found.length ? found : make("li.hint", none));
}

function showControls() {
  const busy = running.has(current.id);
  update($("chat-title"), conversations.titleOf(current));
  update($("send"), busy ? "Stop" : "Send");
  update($("welcome-text"), obstacle() ?? `${health.model} is ready.`);
  $("thread").classList.toggle("busy", busy);
  $("welcome").hidden = current.messages.length > 0;
  $("chat-export").hidden = $("chat-delete").hidden = !current.messages.length;
}

function showMessages() {
  const views = current.messages.map((message, index) => {
    if (message.role === "user") return questionView(message, (text) => ask(text, index));
    const last = index === current.messages.length - 1;
    const view = replyView(message, last ? () => ask(current.messages[index - 1].content, index - 1) : null);
    view.refresh(last && running.get(current.id)?.progress);
    return view;
  });
  lastView = views.at(-1);
  $("messages").replaceChildren(...views.map((view) => view.element));
  showControls();
  scrollToEnd();
}

/** It follows the text unless the user has scrolled away. */
function showNews() {
  const following = isAtEnd(scroller.clientHeight);
  lastView?.refresh(running.get(current.id)?.progress);
  if (following) scrollToEnd();
}

const showNewsSoon = throttled(showNews);

function setAddress(hash) {
  history.replaceState(null, "", hash);
  document.querySelector("nav a").href = hash;
}

/** Puts a question in place of the messages from `index` on, and gets the reply. */
async function ask(text, index) {
  const conversation = current;
  if (running.has(conversation.id)) return;
  const reply = { role: "assistant", ...emptyReply() };
  const narrate = narrator();
  const run = { stopper: new AbortController(), progress: narrate({}) };
  conversation.messages.splice(index, Infinity, { role: "user", content: text }, reply);
  running.set(conversation.id, run);
  conversations.save(conversation);
  setAddress(`#chat/${conversation.id}`);
  showMessages();
  if (hasKeyboard.matches) $("draft").focus();

  const keep = () => conversations.find(conversation.id) && conversations.save(conversation);
  const saver = setInterval(keep, SAVE_MILLISECONDS);
  const onNews = (progress) => {
    run.progress = narrate(progress);
    if (conversation === current) showNewsSoon();
  };
  try {
    await generate(conversations.requestOf(conversation), reply, { signal: run.stopper.signal, onNews });
  } catch (error) {
    if (!wasStopped(error)) reply.error = await explain(error);
  }
  clearInterval(saver);
  await keep();
  running.delete(conversation.id);
  announce(reply.error ?? reply.content);
  showNews();
  showControls();
  refreshHealth();
}

const stop = () => running.get(current.id)?.stopper.abort();

function fitDraft() {
  $("draft").style.height = "";
  if ($("draft").value) $("draft").style.height = `${$("draft").scrollHeight + 1}px`;
}

function send() {
  const text = $("draft").value;
  if (!text.trim() || running.has(current.id)) return;
  $("draft").value = "";
  fitDraft();
  ask(text, current.messages.length);
}

/** On a phone it covers the thread. */
function showSidebar(open) {
  $("show-sidebar").ariaExpanded = open;
  $("chat-view").classList.toggle("choosing", open);
}

/** A new conversation takes the settings of the one before. */
export function showChat(id) {
  const unsaved = !conversations.find(current.id) && !current.messages.length;
  current = conversations.find(id) ?? (unsaved ? current : conversations.create(current.settings));
  setAddress(current.messages.length ? `#chat/${id}` : "#chat");
  showSidebar(false);
  showList();
  showMessages();
  if (hasKeyboard.matches) $("draft").focus();
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  (running.has(current.id) ? stop : send)();
};
$("draft").oninput = fitDraft;
$("draft").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("chat-view").onkeydown = (event) => {
  if (event.key !== "Escape") return;
  if ($("chat-view").classList.contains("choosing")) showSidebar(false);
  else stop();
};
$("new-chat").onclick = () => showChat();
$("chat-search").oninput = showList;
$("conversations").onclick = (event) => event.target.closest("a") && showSidebar(false);
$("show-sidebar").onclick = () => showSidebar($("show-sidebar").ariaExpanded !== "true");

$("chat-settings").onclick = async () => {
  fillForm($("settings-form"), { title: current.title, ...current.settings });
  if (!(await showDialog($("settings-dialog")))) return;
  const { title = "", ...settings } = readForm($("settings-form"));
  Object.assign(current, { title, settings });
  if (current.messages.length) conversations.save(current);
  showControls();
};

$("chat-export").onclick = () => {
  const file = new Blob([conversations.markdownOf(current)], { type: "text/markdown" });
  saveFile(`${conversations.titleOf(current)}.md`, file);
};

$("chat-delete").onclick = async () => {
  if (!(await confirmLoss(`Delete “${conversations.titleOf(current)}”?`, "Delete"))) return;
  stop();
  await conversations.remove(current);
  showChat();
};

conversations.onChange((id) => {
  showList();
  if (id !== current.id || running.has(id)) return;
  current = conversations.find(id) ?? conversations.create(current.settings);
  showMessages();
});

// A phone's keyboard or a growing draft must not cover the last lines.
let lastHeight = 0;
new ResizeObserver(() => {
  if (isAtEnd(lastHeight)) scrollToEnd();
  lastHeight = scroller.clientHeight;
}).observe(scroller);

onHealth(showControls);
addEventListener("beforeunload", (event) => running.size && event.preventDefault());
