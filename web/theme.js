// Light, dark or the system's. It is no module, so that it runs before the first paint.
{
  const NEXT = { system: "light", light: "dark", dark: "system" };
  const root = document.documentElement;
  root.dataset.theme = "system";
  try {
    if (localStorage["sluice.theme"] in NEXT) root.dataset.theme = localStorage["sluice.theme"];
  } catch {
    // The browser keeps no data for this site.
  }

  addEventListener("DOMContentLoaded", () => {
    const button = document.getElementById("theme");
    const label = () => (button.title = button.ariaLabel = `Theme: ${root.dataset.theme}`);
    label();
    button.onclick = () => {
      root.dataset.theme = NEXT[root.dataset.theme];
      label();
      localStorage["sluice.theme"] = root.dataset.theme;
    };
  });
}
