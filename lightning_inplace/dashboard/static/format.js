// Python rounds a tie to even, and the terminal is to show the same figure.
const TENTHS = new Intl.NumberFormat("en-US", {
  minimumFractionDigits: 1,
  maximumFractionDigits: 1,
  roundingMode: "halfEven",
  useGrouping: false,
});

export function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB"];
  let unit = 0;
  for (; Math.abs(bytes) >= 1024 && unit < units.length - 1; unit++) bytes /= 1024;
  return `${unit ? TENTHS.format(bytes) : bytes.toFixed(0)} ${units[unit]}`;
}

export function duration(milliseconds) {
  if (milliseconds >= 1000) return `${(milliseconds / 1000).toFixed(2)} s`;
  return `${milliseconds.toFixed(milliseconds >= 100 ? 0 : milliseconds >= 1 ? 2 : 3)} ms`;
}

export function percent(share) {
  return share > 0 && share < 0.005 ? "<1%" : `${number(Math.round(100 * share))}%`;
}

// Seconds since 1970, in the reader's time zone.
export function moment(seconds) {
  const parts = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit" };
  return new Date(seconds * 1000).toLocaleString("en-US", { ...parts, hourCycle: "h23" });
}

export function number(count) {
  return count.toLocaleString("en-US");
}

export function plural(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : noun.endsWith("ch") ? "es" : "s"}`;
}

export function sentence(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

export function sum(items, value) {
  return items.reduce((total, item) => total + value(item), 0);
}
