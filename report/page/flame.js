// Draws what is live at a moment as a flame graph, with the outermost calls on top.

const flameRowPixels = 22;
const leastFlameShare = 0.004;
// When the reader widens an "other" box, at least this many of its calls are shown, however narrow they still
// are.
const leastOthersShown = 100;
const leastLabelledShare = 0.025;

class Flame {
  // When the reader clicks a box, choose is called with the largest buffer under that box.
  constructor(panel, buffers, choose) {
    Object.assign(this, { panel, buffers, choose, calls: buffers.chart.Calls, widened: { node: 0 } });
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
    this.widened = this.box(this.bytes[this.widened.node] > 0 ? this.widened.node : 0);
    this.draw();
  }

  // Makes the box for a call. If others is given, the box instead stands for those calls under node, which are
  // too narrow to draw separately.
  box(node, others) {
    if (!others) return { node, bytes: this.bytes[node], largest: this.largest[node], estimated: this.estimated[node], name: this.calls[node].Name };
    const bytes = others.reduce((sum, other) => sum + this.bytes[other], 0);
    const estimated = others.some((other) => this.estimated[other]);
    return { node, others, bytes, largest: this.largest[others[0]], estimated, name: `other (${formatPlural(others.length, "call")})` };
  }

  // Returns the boxes in the row below a box, widest first.
  below(box) {
    if (box.others && box !== this.widened) return [];
    const nodes = box.others ?? this.children[box.node].filter((child) => this.bytes[child] > 0).sort((a, b) => this.bytes[b] - this.bytes[a]);
    const least = leastFlameShare * this.widened.bytes;
    const narrow = nodes.findIndex((node, i) => this.bytes[node] < least && !(box.others && i < leastOthersShown));
    const boxes = nodes.slice(0, narrow < 0 ? undefined : narrow).map((node) => this.box(node));
    const rest = narrow >= 0 && this.box(box.node, nodes.slice(narrow));
    return rest.bytes >= least ? [...boxes, rest] : boxes;
  }

  draw() {
    const { widened } = this;
    const above = [];
    for (let node = widened.others ? widened.node : this.calls[widened.node].Parent; node >= 0; node = this.calls[node].Parent) above.unshift(node);
    const placed = above.map((node, depth) => ({ box: this.box(node), depth, left: 0, width: 1 }));
    const waiting = widened.bytes > 0 ? [{ box: widened, depth: above.length, left: 0, width: 1 }] : [];
    while (waiting.length > 0) {
      const parent = waiting.pop();
      const row = [];
      let left = parent.left;
      for (const box of this.below(parent.box)) {
        row.unshift({ box, depth: parent.depth + 1, left, width: box.bytes / widened.bytes });
        left += row[0].width;
      }
      placed.push(parent);
      waiting.push(...row);
    }
    this.panel.replaceChildren();
    for (const each of placed) this.panel.append(this.button(each));
    this.widenedButton = this.panel.children[above.length];
    this.panel.style.height = placed.reduce((rows, { depth }) => Math.max(rows, depth + 1), 0) * flameRowPixels + "px";
    enterAtFirstButton(this.panel);
  }

  button({ box, depth, left, width }) {
    const text = `${box.estimated ? "~" : ""}${formatSize(box.bytes)} ${box.name}`;
    const button = element("button", { tabIndex: -1, title: text }, width < leastLabelledShare ? "" : text);
    // A call that only leads to other calls is pale. A call that allocates has the colour of its band in the
    // timeline.
    const allocates = this.buffers.siteOf(box.largest).Call === box.node;
    button.style.cssText = `left:${100 * left}%;width:${100 * width}%;top:${depth * flameRowPixels}px`;
    button.style.setProperty("--color", box.others ? otherColor : allocates ? this.buffers.color(this.buffers.group[box.largest]) : "#cfd9ea");
    button.addEventListener("click", () => {
      this.widened = box;
      this.draw();
      this.widenedButton.focus({ preventScroll: true });
      this.choose(box.largest);
    });
    return button;
  }
}
