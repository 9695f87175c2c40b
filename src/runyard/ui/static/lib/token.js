// Moves the token from the address to this port's storage, so that addresses can be copied without it.

import { address, changed, parameters } from "./address.js";
import { stored } from "./storage.js";

const KEY = "runyard-token";
const given = parameters().get("token")?.trim();
const kept = () => stored(() => localStorage.getItem(KEY)) ?? "";

export const token = given ?? kept();
export const newerToken = () => (kept() === token ? "" : kept());

if (given) {
  stored(() => localStorage.setItem(KEY, given));
  history.replaceState(null, "", changed({ token: null }));
}

/** For pictures and downloads, which can send no header. */
export const withToken = (path, query = {}) => address(path, { ...query, token });
