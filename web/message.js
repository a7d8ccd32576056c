// One message of a chat.
import { copyButton, make, update } from "./dom.js";
import { joined } from "./format.js";
import { markdown } from "./markdown.js";
import { summaryOf } from "./reply.js";

const action = (label, onclick) => make("button.quiet.rewrites", { type: "button", onclick }, label);

function editor(text, onDone) {
  const field = make("textarea", { value: text, rows: 4, required: true, ariaLabel: "Message", dir: "auto" });
  const cancel = make("button", { type: "button", onclick: () => onDone(null) }, "Cancel");
  const note = make("span.hint", "This replaces all that follows.");
  const form = make("form.editor", field, make("div.actions", make("button.primary", "Send"), cancel, note));
  form.onsubmit = (event) => {
    event.preventDefault();
    onDone(field.value);
  };
  form.onkeydown = (event) => event.key === "Escape" && onDone(null);
  return form;
}

/** `onEdit` gets the new text. */
export function questionView(message, onEdit) {
  const bubble = make("div.bubble", { dir: "auto" }, message.content);
  const edit = action("Edit", () => {
    const form = editor(message.content, (text) => {
      element.replaceChildren(bubble, footer);
      edit.focus();
      if (text?.trim()) onEdit(text);
    });
    element.replaceChildren(form);
    form.elements[0].focus();
  });
  const footer = make(
    "footer",
    copyButton(() => message.content),
    edit,
  );
  const element = make("article.question", { ariaLabel: "You" }, bubble, footer);
  return { element };
}

/** Call `refresh` as the reply grows, with words for its progress until it is over. `onRetry` may be null. */
export function replyView(reply, onRetry) {
  const [label, thoughts, body] = [make("summary"), make("div.markdown"), make("div.markdown.body")];
  const reasoning = make("details.reasoning", label, thoughts);
  const [problem, status] = [make("p.notice.bad"), make("span.status")];
  const buttons = make(
    "span.buttons",
    copyButton(() => reply.content),
    onRetry && action("Try again", onRetry),
  );
  const element = make(
    "article.reply",
    { ariaLabel: "Model" },
    reasoning,
    body,
    problem,
    make("footer", status, buttons),
  );
  let [wasThinking, shownReasoning] = [false, ""];

  function refresh(progress) {
    const thinking = Boolean(progress && !reply.content);
    if (thinking !== wasThinking) reasoning.open = wasThinking = thinking;
    reasoning.hidden = !reply.reasoning;
    problem.hidden = !reply.error;
    buttons.hidden = Boolean(progress);
    element.ariaBusy = Boolean(progress);
    update(label, thinking ? "Reasoning…" : "Reasoning");
    if (reply.reasoning !== shownReasoning) update(thoughts, markdown((shownReasoning = reply.reasoning)));
    update(body, markdown(reply.content));
    update(problem, reply.error);
    update(status, progress || joined(reply.model, summaryOf(reply) || (!reply.error && "Stopped")));
  }

  return { element, refresh };
}
