// Making and changing elements. A string only ever becomes text, and the server's policy forbids the rest.

export const $ = (id) => document.getElementById(id);

const present = (children) => children.flat().filter((child) => child || child === 0);

/** make("p.hint", {title: "…"}, "text", child): the properties may be left out, and false children are. */
export function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    const { style, ...properties } = children.shift();
    Object.assign(element, properties);
    Object.assign(element.style, style);
  }
  element.append(...present(children));
  return element;
}

/** Replaces only the children that differ, so that a selection in the others lasts. Handlers do not count. */
export function update(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

/** A function that asks for a call of `work`. Calls are spaced out, since the model needs the CPU. */
export function throttled(work, milliseconds = 80) {
  let [due, cost] = [false, 0];
  return () => {
    if (due) return;
    due = true;
    const call = () => {
      const start = performance.now();
      due = false;
      work();
      cost = performance.now() - start;
    };
    setTimeout(call, Math.max(milliseconds, Math.min(20 * cost, 1000)));
  };
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** For screen readers alone. */
export const announce = (text) => ($("announcer").textContent = text);

export function showAlert(text) {
  $("alert-text").textContent = text;
  $("alert").hidden = false;
  $("alert-close").onclick = () => ($("alert").hidden = true);
}

/** Whether the user closed it with the button whose value is "yes". */
export function showDialog(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

export function confirmLoss(question, verb) {
  $("confirm-question").textContent = question;
  $("confirm-yes").textContent = verb;
  return showDialog($("confirm-dialog"));
}

/** The fields that are filled in, with numbers as numbers. */
export function readForm(form) {
  const filled = [...form.elements].filter((field) => field.name && field.value.trim());
  return Object.fromEntries(filled.map((f) => [f.name, f.type === "number" ? f.valueAsNumber : f.value]));
}

export function fillForm(form, values) {
  for (const field of form.elements) if (field.name) field.value = values[field.name] ?? "";
}

export function saveFile(name, blob) {
  const href = URL.createObjectURL(blob);
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Browsers give the clipboard's API only to localhost and HTTPS. */
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const focused = document.activeElement;
  const field = document.body.appendChild(make("textarea.unseen", { value: text }));
  field.select();
  document.execCommand("copy");
  field.remove();
  focused.focus();
}

export function copyButton(getText) {
  const button = make("button.quiet", { type: "button" }, "Copy");
  button.onclick = async () => {
    await copy(getText());
    button.textContent = "Copied";
    await sleep(1500);
    button.textContent = "Copy";
  };
  return button;
}
