// Holds what the user has chosen in one timeline, and keeps its parts in step with that.

class Timeline {
  constructor(section, buffers) {
    const { chart } = buffers;
    const find = (selector) => section.querySelector(selector);
    Object.assign(this, { buffers, view: newView(chart), readout: find(".readout"), table: find(".moment"), panel: find(".chosen"), chosen: -1 });
    this.flame = new Flame(find(".flame"), buffers, (buffer) => this.choose(buffer));
    walkWithArrows(this.table);

    const select = find("select");
    select.selectedIndex = chart.Grouping;
    select.addEventListener("change", () => {
      buffers.groupBy(select.selectedIndex);
      this.show(this.moment, this.chosen);
    });
    buffers.groupBy(chart.Grouping);
    if (chart.Last > 0) this.setUpChart(find(".chart"), section.querySelectorAll("[data-key]"));
    this.show(chart.Start, -1);
  }

  setUpChart(box, buttons) {
    this.box = box;
    this.bands = new Bands(box.querySelector(".bands"), this.buffers);
    this.overlay = new Overlay(box.querySelector(".overlay"), this.buffers);
    Object.assign(this.bands.canvas.style, { left: margin.left + "px", top: margin.top + "px" });
    navigateByMouse(box, this);
    navigateByKeys(box, buttons, this);
    new ResizeObserver(() => this.redraw()).observe(box);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.redraw());
  }

  // Draws the chart in the next frame, once however often it is called until then.
  redraw() {
    if (!this.box || this.frame) return;
    this.frame = requestAnimationFrame(() => {
      this.frame = 0;
      const width = Math.max(1, this.box.clientWidth - margin.left - margin.right);
      const height = Math.max(1, this.box.clientHeight - margin.top - margin.bottom);
      if (width !== this.bands.width) [this.bands, this.overlay].forEach((part) => part.resize(width, height));
      const style = getComputedStyle(this.box);
      const colors = Object.fromEntries(["ink", "faint", "card", "reserved", "scratch", "failure"].map((name) => [name, style.getPropertyValue("--" + name).trim()]));
      this.bands.draw(this.view, colors.reserved, this.chosen);
      this.overlay.draw(this.view, colors, this.moment);
      const { from, span } = this.view.moments;
      const [first, last] = [Math.floor(from), Math.ceil(from + span - 1)].map((moment) => formatCount(Math.min(moment, this.buffers.chart.Last)));
      this.box.ariaLabel = `Timeline of live buffers, events ${first} to ${last}`;
    });
  }

  show(moment, buffer) {
    this.moment = moment;
    this.live = this.buffers.at(moment);
    this.readout.textContent = [this.buffers.describeMoment(moment), ...this.marksAt(moment).map((mark) => mark.Text)].join(" · ");
    this.choose(buffer); // first, since it measures the page, which is cheap only until that changes
    drawMomentTable(this.table, this.buffers, this.live, (largest) => this.choose(largest));
    this.flame.show(this.live);
    this.markRow();
  }

  marksAt(moment) {
    return this.buffers.chart.Marks.filter((mark) => mark.Moment <= moment && moment <= mark.End);
  }

  markRow() {
    markCurrent(this.table, this.table.querySelector(`[data-group="${this.buffers.group[this.chosen]}"]`));
  }

  choose(buffer) {
    const failure = this.marksAt(this.moment).find((mark) => mark.Kind === "failure");
    this.chosen = buffer;
    this.markRow();
    if (buffer >= 0) {
      const [title, ...lines] = this.buffers.describe(buffer);
      showChosen(this.panel, title, lines, this.buffers.siteOf(buffer).Stack);
    } else if (failure) {
      showChosen(this.panel, `The failed request, for ${formatSize(failure.Size ?? 0)}`, [failure.Site], failure.Stack ?? 0);
    } else {
      showChosen(this.panel, "No buffer is chosen", ["Choose a band, a row or a box to see its whole stack."], 0);
    }
    this.redraw();
  }

  // A mark is narrower than a pixel, so a click near one means the mark.
  chooseAt(x, y) {
    const { moment, buffer } = this.bands.pick(x, y);
    const near = this.buffers.chart.Marks.findLast((mark) => mark.Kind !== "capture" && Math.abs(this.overlay.x(mark.Moment) - x) <= 6);
    this.show(buffer < 0 && near ? near.Moment : moment, buffer);
  }

  describeAt(x, y) {
    const { moment, buffer, thin } = this.bands.pick(x, y);
    const lines = [this.buffers.describeMoment(moment), ...this.marksAt(moment).map((mark) => mark.Text)];
    if (thin > 1) lines.push(`${formatPlural(thin, "buffer")} too thin to draw apart. The largest:`);
    if (buffer >= 0) lines.push(this.buffers.describe(buffer)[0]);
    return lines.join("\n");
  }

  goTo(moment) {
    const { born, died, chart } = this.buffers;
    moment = clamp(moment, 0, chart.Last);
    this.view.moments.reveal(moment + 0.5);
    this.show(moment, born[this.chosen] <= moment && moment < died[this.chosen] ? this.chosen : -1);
  }

  goToNext(kind) {
    const marks = this.buffers.chart.Marks.filter((mark) => mark.Kind === kind);
    if (marks.length === 0) return;
    this.chosen = -1;
    this.goTo((marks.find((mark) => mark.Moment > this.moment) ?? marks[0]).Moment);
  }

  // Returns the live buffers from the bottom of the chart to its top.
  stacked() {
    const { layer } = this.buffers;
    return this.live.toSorted((a, b) => layer[a] - layer[b]);
  }

  chooseNeighbour(direction) {
    const stacked = this.stacked();
    const at = stacked.indexOf(this.chosen);
    const next = at < 0 ? stacked.at(direction > 0 ? 0 : -1) : stacked[clamp(at + direction, 0, stacked.length - 1)];
    this.choose(next ?? -1);
    this.view.bytes.reveal(this.chosenHeight());
  }

  // Returns about how high the chosen buffer lies or, with none chosen, the top of all.
  chosenHeight() {
    let bytes = 0;
    for (const i of this.stacked()) {
      if (i === this.chosen) return bytes + this.buffers.size[i] / 2;
      bytes += this.buffers.size[i];
    }
    return bytes;
  }
}
