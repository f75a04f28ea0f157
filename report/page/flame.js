// Draws what is live at a moment as a flame graph, with the outermost calls on top.

const flameRowPixels = 22;
const leastFlameShare = 0.004;
const leastLabelledShare = 0.025;

class Flame {
  // choose is called with the largest buffer under a box.
  constructor(panel, buffers, choose) {
    Object.assign(this, { panel, buffers, choose, calls: buffers.chart.Calls, widened: 0 });
    this.children = this.calls.map(() => []);
    this.calls.forEach(({ Parent }, node) => this.children[Parent]?.push(node));
    walkWithArrows(panel);
  }

  show(live) {
    const { buffers, calls } = this;
    this.bytes = new Float64Array(calls.length);
    this.largest = new Int32Array(calls.length).fill(-1);
    this.estimated = new Uint8Array(calls.length);
    const add = (node, bytes, buffer, estimated) => {
      this.bytes[node] += bytes;
      this.estimated[node] |= estimated && node > 0; // the total is exact
      if (this.largest[node] < 0 || buffers.size[buffer] > buffers.size[this.largest[node]]) this.largest[node] = buffer;
    };
    for (const i of live) add(buffers.siteOf(i).Call, buffers.size[i], i, buffers.siteOf(i).Estimated);
    for (let node = calls.length - 1; node > 0; node--) {
      if (this.largest[node] >= 0) add(calls[node].Parent, this.bytes[node], this.largest[node], this.estimated[node]);
    }
    if (this.bytes[this.widened] === 0) this.widened = 0;
    this.draw();
  }

  draw() {
    const above = [];
    for (let node = this.calls[this.widened].Parent; node >= 0; node = this.calls[node].Parent) above.unshift(node);
    const boxes = above.map((node, depth) => ({ node, depth, left: 0, width: 1 }));
    const waiting = this.bytes[0] > 0 ? [{ node: this.widened, depth: above.length, left: 0, width: 1 }] : [];
    while (waiting.length > 0) {
      const box = waiting.pop();
      const below = [];
      let left = box.left;
      for (const node of this.children[box.node].filter((child) => this.bytes[child] > 0).sort((a, b) => this.bytes[b] - this.bytes[a])) {
        const width = this.bytes[node] / this.bytes[this.widened];
        if (width >= leastFlameShare) below.unshift({ node, depth: box.depth + 1, left, width });
        left += width;
      }
      boxes.push(box);
      waiting.push(...below);
    }
    this.panel.replaceChildren();
    for (const box of boxes) this.panel.append(this.button(box));
    this.panel.style.height = boxes.reduce((rows, box) => Math.max(rows, box.depth + 1), 0) * flameRowPixels + "px";
    enterAtFirstButton(this.panel);
  }

  button({ node, depth, left, width }) {
    const text = `${this.estimated[node] ? "~" : ""}${formatSize(this.bytes[node])} ${this.calls[node].Name}`;
    const button = element("button", { tabIndex: -1, title: text }, width < leastLabelledShare ? "" : text);
    // A call with others below it is pale, and one that allocates has the colour of its band.
    const allocates = this.buffers.siteOf(this.largest[node]).Call === node;
    button.style.cssText = `left:${100 * left}%;width:${100 * width}%;top:${depth * flameRowPixels}px`;
    button.style.setProperty("--color", allocates ? this.buffers.color(this.buffers.group[this.largest[node]]) : "#cfd9ea");
    button.dataset.node = node;
    button.addEventListener("click", () => {
      this.widened = node;
      this.draw();
      this.panel.querySelector(`[data-node="${node}"]`).focus({ preventScroll: true });
      this.choose(this.largest[node]);
    });
    return button;
  }
}
