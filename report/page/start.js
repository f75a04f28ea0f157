// Brings the page to life. The other scripts only declare things, so their order is free.

async function start() {
  fillStacksWhenOpened();
  document.querySelectorAll("section.map").forEach(setUpBlocks);
  for (const section of document.querySelectorAll("section.timeline")) {
    const chart = JSON.parse(section.querySelector("script").textContent);
    new Timeline(section, new Buffers(chart, await unpackColumns(chart.Columns)));
  }
  document.querySelectorAll("nav input").forEach(refreshWhileChecked);
  // The mark follows the first frame, for whoever times the page.
  requestAnimationFrame(() => setTimeout(() => performance.mark("drawn")));
}
