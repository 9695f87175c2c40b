// Commands as one would type them.

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

/** Lists among the words are opened, and what is false or null is left out. */
export const commandLine = (...words) =>
  words
    .flat(Infinity)
    .filter((word) => word !== false && word != null)
    .map((word) => quoted(String(word)))
    .join(" ");

/** Run numbers, with those that follow each other as a range. */
export function asReferences(ids) {
  const stretches = [];
  for (const id of ids)
    id === stretches.at(-1)?.at(-1) + 1 ? stretches.at(-1).push(id) : stretches.push([id]);
  return stretches.flatMap((own) => (own.length > 2 ? `${own[0]}-${own.at(-1)}` : own.map(String)));
}
