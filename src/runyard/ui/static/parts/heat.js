// Colours a sweep's results: the deeper, the better.

/** From 0 for the worst group to 1 for the best. By rank, so that one diverged trial does not flatten the rest. */
export function goodness({ groups, goal }) {
  const maximize = goal !== "minimize"; // without a goal, colours only tell higher from lower
  const isSound = (group) => group.result && !group.counts.diverged;
  const means = [...new Set(groups.filter(isSound).map((group) => group.result.mean))];
  const places = new Map(
    means.sort((a, b) => (maximize ? a - b : b - a)).map((mean, place) => [mean, place]),
  );
  return (group) =>
    !isSound(group) ? 0 : places.size > 1 ? places.get(group.result.mean) / (places.size - 1) : 1;
}

export const heat = (share) =>
  `color-mix(in oklab, var(--heat-best) ${Math.round(100 * share)}%, var(--heat-worst))`;
