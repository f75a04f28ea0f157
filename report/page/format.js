// Spells numbers as format.go does.

function formatSize(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
  let unit = 0;
  for (; Math.abs(bytes) >= 1024 && unit < units.length - 1; unit++) bytes /= 1024;
  const scale = bytes < 10 ? 100 : bytes < 100 ? 10 : 1;
  return Math.round(bytes * scale) / scale + units[unit];
}

const formatCount = new Intl.NumberFormat("en-US").format;

function formatPlural(n, noun) {
  return `${formatCount(n)} ${noun}${n === 1 ? "" : "s"}`;
}

function formatPercent(part, whole) {
  return Math.round((100 * part) / (whole || 1)) + "%";
}

function formatTime(microseconds) {
  if (microseconds < 1e3) return microseconds + "µs";
  if (microseconds < 1e4) return microseconds / 1e3 + "ms";
  const milliseconds = Math.round(microseconds / 1e3);
  if (milliseconds < 1e3) return milliseconds + "ms";
  const minutes = Math.floor(milliseconds / 6e4);
  const hours = Math.floor(minutes / 60);
  return (hours ? hours + "h" : "") + (minutes ? (minutes % 60) + "m" : "") + (milliseconds % 6e4) / 1e3 + "s";
}
