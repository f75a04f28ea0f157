// Lists what is live at a moment, by group.

const momentRows = 50;

// live has the buffers of the moment, and choose is called with a group's largest.
function drawMomentTable(panel, buffers, live, choose) {
  const { size, group } = buffers;
  const byGroup = new Map();
  let total = 0;
  for (const i of live) {
    let sum = byGroup.get(group[i]);
    if (!sum) byGroup.set(group[i], (sum = { bytes: 0, count: 0, largest: i, estimated: false }));
    sum.bytes += size[i];
    sum.count++;
    sum.estimated ||= buffers.groupedBySite && buffers.siteOf(i).Estimated;
    if (size[i] > size[sum.largest]) sum.largest = i;
    total += size[i];
  }
  const sums = [...byGroup.values()].sort((a, b) => b.bytes - a.bytes);
  const rows = sums.slice(0, momentRows).map(({ bytes, count, largest, estimated }) => {
    const about = estimated ? "~" : "";
    const key = element("i", { className: "key" });
    key.style.setProperty("--color", buffers.color(group[largest]));
    const numbers = [formatSize(bytes), formatPercent(bytes, total), formatCount(count)].map((text) => element("td", { className: "number" }, about + text));
    const row = element("tr", {}, ...numbers, element("td", {}, element("button", { tabIndex: -1 }, key, buffers.groupNames[group[largest]])));
    row.dataset.group = group[largest];
    row.addEventListener("click", () => choose(largest));
    return row;
  });
  panel.querySelector("tbody").replaceChildren(...rows);
  enterAtFirstButton(panel);
  const rest = sums.slice(momentRows);
  const restBytes = formatSize(rest.reduce((bytes, sum) => bytes + sum.bytes, 0));
  let note = live.length === 0 ? "No buffer is live." : "";
  if (rest.length > 0) note = `Not shown: ${formatCount(rest.length)} of ${formatPlural(sums.length, "group")}, with ${restBytes} in all.`;
  panel.querySelector(".rest").textContent = note;
}
