// Numbers, settings and times, for a person to read.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const AGES = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
];

export const whole = (value) => Math.round(value).toLocaleString("en");
export const short = (value) => compact.format(value);
export const count = (amount, noun) => `${whole(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const moment = (iso) =>
  new Date(iso).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

/** A measurement, rounded. Its trailing zeros stay, so that a column lines up. */
export function number(value, digits = 4) {
  if (typeof value !== "number") return setting(value);
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e12))
    return Number(value.toPrecision(digits)).toExponential().replace("e+", "e");
  return Number.isInteger(value) || size >= 10 ** digits - 0.5 ? whole(value) : value.toPrecision(digits);
}

/** A setting, exactly. */
export function setting(value) {
  if (value == null) return "";
  if (typeof value === "number" && value && Math.abs(value) < 1e-3) return value.toExponential();
  return typeof value === "string" ? value : JSON.stringify(value);
}

/** A setting in little room, such as one that a random sweep drew. */
export function shortSetting(value) {
  return setting(
    typeof value === "number" && !Number.isInteger(value) ? Number(value.toPrecision(4)) : value,
  );
}

/** A format for values that are read together. If one rate needs an exponent, all get one: 1e-4 and 1e-3. */
export function alike(values, format, digits = 15) {
  const isRate = (value) => typeof value === "number" && value !== 0 && Math.abs(value) < 1;
  if (!values.some((value) => isRate(value) && Math.abs(value) < 1e-3)) return format;
  return (value) => (isRate(value) ? Number(value.toPrecision(digits)).toExponential() : format(value));
}

export const settingsAlike = (values) => alike(values, shortSetting, 4);

/** A format with enough digits to tell two measurements apart. */
export function apart([a, b]) {
  let digits = 6;
  while (digits < 17 && a !== b && number(a, digits) === number(b, digits)) digits++;
  return alike([a, b], (value) => number(value, digits), digits);
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(size || 1) / 10));
  return power ? `${(size / 1024 ** power).toFixed(1)} ${"KMGT"[power - 1]}iB` : `${size} B`;
}

export function duration(seconds) {
  if (seconds == null) return "";
  if (seconds < 9.95) return `${seconds.toFixed(1)}s`;
  const total = Math.round(seconds);
  const [hours, minutes] = [Math.floor(total / 3600), Math.floor(total / 60) % 60];
  const two = (part) => String(part).padStart(2, "0");
  return hours ? `${hours}h ${two(minutes)}m` : minutes ? `${minutes}m ${two(total % 60)}s` : `${total}s`;
}

export function age(iso) {
  const seconds = (Date.now() - Date.parse(iso)) / 1000;
  const [unit, length] = AGES.find((pair) => seconds >= pair[1]) ?? [];
  return unit ? `${Math.floor(seconds / length)} ${unit} ago` : "just now";
}

/** The different values among settings: numbers first and by size, the rest as text. */
export function distinct(values) {
  const size = (value) => (typeof value === "number" ? value : Number.MAX_VALUE);
  const unique = new Map(values.map((value) => [JSON.stringify(value), value]));
  return [...unique.values()].sort((a, b) => size(a) - size(b) || setting(a).localeCompare(setting(b)));
}
