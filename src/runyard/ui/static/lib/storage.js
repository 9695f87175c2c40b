/** Uses the browser's storage, which a report that is opened from a mail may be refused. */
export function stored(use) {
  try {
    return use();
  } catch {
    return null;
  }
}
