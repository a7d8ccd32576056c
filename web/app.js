// Shows the view that the address names, as in #chat/ID.
import { get } from "./api.js";
import { showBatch } from "./batch.js";
import { showChat } from "./chat.js";
import { $ } from "./dom.js";
import { showEngine } from "./engine.js";
import { followHealth, health, onHealth } from "./health.js";
import { showModels } from "./models.js";
import { takeToken } from "./token.js";

const views = new Map(
  Object.entries({ chat: showChat, batch: showBatch, models: showModels, engine: showEngine }),
);

function route() {
  takeToken();
  const [named, detail] = location.hash.slice(1).split("/");
  const name = views.has(named) ? named : health.state === "no_model" ? "models" : "chat";
  if (name !== named) history.replaceState(null, "", `#${name}`);
  for (const other of views.keys()) $(`${other}-view`).hidden = other !== name;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash.split("/")[0] === `#${name}` ? "page" : null;
    if (link.ariaCurrent) document.title = `${link.textContent} · Sluice`;
  }
  views.get(name)(detail);
}

// If the server wants a key, this asks for it before the user has typed anything.
get("v1/models").catch(() => {});
followHealth();
await new Promise(onHealth);
addEventListener("hashchange", route);
route();
