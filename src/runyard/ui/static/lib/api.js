// Asks the server for data.

import { address, changed } from "./address.js";
import { newerToken, token } from "./token.js";

/** The server has answered, and says what is wrong. */
export class Refusal extends Error {}

export async function get(path, query = {}, base = "") {
  const headers = { Authorization: `Bearer ${token}` };
  const response = await fetch(address(`/api${path}`, query, base), { headers });
  // The server has been restarted. Another tab may have its new token; else the server asks for it.
  if (response.status === 401) location.replace(changed({ token: newerToken() }));
  if (response.ok) return response.json();
  const { error = `the server failed with status ${response.status}.` } = await response
    .json()
    .catch(() => ({}));
  throw new Refusal(error.replace(/^[a-z]/, (letter) => letter.toUpperCase()));
}

/** For a part of a page that may fail by itself: gives `{ error }` instead of throwing. */
export function orError(promise) {
  return promise.catch((error) => {
    if (error instanceof Refusal) return { error: error.message };
    throw error;
  });
}

/** Waits, and then for as long as nobody can see the page. */
export async function pause(milliseconds) {
  await new Promise((resolve) => setTimeout(resolve, milliseconds));
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}
