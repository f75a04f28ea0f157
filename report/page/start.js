// Starts the page. The other scripts only declare things, so they can load in any order.

async function start() {
  fillStacksWhenOpened();
  document.querySelectorAll("section.map").forEach(setUpBlocks);
  for (const section of document.querySelectorAll("section.timeline")) {
    const chart = JSON.parse(section.querySelector("script").textContent);
    new Timeline(section, new Buffers(chart, await unpackColumns(chart.Columns)));
  }
  document.querySelectorAll("nav input").forEach(refreshWhileChecked);
  // Sets a performance mark after the first frame is drawn, for tools that time the page.
  requestAnimationFrame(() => setTimeout(() => performance.mark("drawn")));
}
