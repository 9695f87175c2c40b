// Light or dark: the system's, until the button says otherwise.

import { stored } from "./storage.js";

const KEY = "runyard-theme";
const root = document.documentElement;
const system = matchMedia("(prefers-color-scheme: dark)");
const chosen = () => stored(() => localStorage.getItem(KEY));

export function startTheme() {
  const button = document.getElementById("theme");
  const systems = () => (system.matches ? "dark" : "light");
  const other = () => (root.dataset.theme === "dark" ? "light" : "dark");
  const apply = (theme) => {
    root.dataset.theme = theme;
    button.textContent = theme === "dark" ? "Light" : "Dark";
    button.setAttribute("aria-label", `Switch to the ${other()} theme`);
  };
  apply(chosen() ?? systems());
  system.onchange = () => apply(chosen() ?? systems());
  button.onclick = () => {
    const theme = other();
    stored(() => (theme === systems() ? localStorage.removeItem(KEY) : localStorage.setItem(KEY, theme)));
    apply(theme);
  };
}
