// Axes: where a value lies on one, and which values get a label.

import { alike, short } from "./format.js";

/** `share` gives 0 at `low` and 1 at `high`, and `value` undoes it. */
export function scale(low, high, isLog) {
  const [warp, unwarp] = isLog ? [Math.log10, (power) => 10 ** power] : [Number, Number];
  const [start, length] = [warp(low), warp(high) - warp(low)];
  return {
    low,
    high,
    isLog,
    share: (value) => (warp(value) - start) / length,
    value: (share) => unwarp(start + share * length),
  };
}

/** A scale with a margin around the values, and with some room if they are all the same. */
export function fitted(low, high, isLog, margin) {
  if (high - low <= Math.max(Math.abs(high) * 1e-13, 1e-300)) {
    const room = Math.abs(high) > 1e-290 ? Math.abs(high) / 10 : 1;
    return isLog
      ? scale(low / 2 || low, Math.max(high * 2, 1e-300), true)
      : scale(low - room, high + room, false);
  }
  const tight = scale(low, high, isLog);
  return scale(isLog ? tight.value(-margin) || low : tight.value(-margin), tight.value(1 + margin), isLog);
}

/** About `most` round values, each with its text. */
export function ticks({ low, high, isLog }, most, { whole = false } = {}) {
  const values = isLog && high >= 10 * low ? logTicks(low, high, most) : evenTicks(low, high, most, whole);
  const isLarge = values.some((value) => Math.abs(value) >= 1e4) && Math.max(-low, high) < 1e15;
  if (isLarge && values.every((value) => Number(value.toPrecision(3)) === value && value % 1 === 0))
    return values.map((value) => [value, short(value)]);
  const text = alike(values, (value) =>
    Math.abs(value) >= 1e15
      ? value.toExponential().replace("e+", "e")
      : value.toLocaleString("en", { maximumSignificantDigits: 15 }),
  );
  return values.map((value) => [value, text(value)]);
}

function evenTicks(low, high, most, whole) {
  const rough = Math.max((high - low) / most, whole && high - low >= 1 ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10, 20].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step - 1e-9);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, place) =>
    Number(((first + place) * step).toPrecision(14)),
  );
}

function logTicks(low, high, most) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const decades = Math.log10(high) - Math.log10(low);
  const factors = 3 * decades <= most + 1 ? [1, 2, 5] : [1];
  const every = Math.ceil(decades / most);
  return Array.from({ length: last - first + 1 }, (_, place) => first + place)
    .filter((power) => power % every === 0)
    .flatMap((power) => factors.map((factor) => Number(`${factor}e${power}`)))
    .filter((value) => low <= value && value <= high);
}
