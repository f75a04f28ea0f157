// Draws what lies over and around the bands: axes, the limit, marks and the chosen moment.

const margin = { left: 62, right: 8, top: 26, bottom: 36 };

class Overlay {
  constructor(canvas, buffers) {
    Object.assign(this, { canvas, buffers, pen: canvas.getContext("2d") });
  }

  resize(width, height) {
    Object.assign(this, { width, height });
    this.canvas.width = (margin.left + width + margin.right) * devicePixelRatio;
    this.canvas.height = (margin.top + height + margin.bottom) * devicePixelRatio;
  }

  draw(view, colors, moment) {
    Object.assign(this, { view, colors });
    const { pen, width, height } = this;
    pen.resetTransform();
    pen.clearRect(0, 0, this.canvas.width, this.canvas.height);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.translate(margin.left, margin.top);
    pen.font = "12px system-ui, sans-serif";
    pen.textBaseline = "middle";
    this.drawSizes();
    this.drawMoments();
    pen.save();
    pen.beginPath();
    pen.rect(0, -margin.top, width + margin.right, margin.top + height);
    pen.clip();
    this.line(this.x(moment), -6, this.x(moment), height, colors.ink);
    this.drawMarks();
    this.drawLimit();
    pen.restore();
  }

  x(moment) {
    return this.view.moments.shareOf(moment + 0.5) * this.width;
  }

  y(bytes) {
    return (1 - this.view.bytes.shareOf(bytes)) * this.height;
  }

  line(x0, y0, x1, y1, color, dashes = []) {
    const { pen } = this;
    pen.strokeStyle = color;
    pen.setLineDash(dashes);
    pen.beginPath();
    pen.moveTo(Math.floor(x0) + 0.5, Math.floor(y0) + 0.5);
    pen.lineTo(Math.floor(x1) + 0.5, Math.floor(y1) + 0.5);
    pen.stroke();
  }

  text(text, x, y, color, align) {
    Object.assign(this.pen, { fillStyle: color, textAlign: align });
    this.pen.fillText(text, x, y);
  }

  // Writes beside x, by default on the side that has room, over a patch of the background.
  label(text, x, y, color, leftwards = x > this.width / 2) {
    const length = this.pen.measureText(text).width + 8;
    const left = leftwards ? x - length - 3 : x + 3;
    this.pen.fillStyle = this.colors.card + "dd";
    this.pen.fillRect(left, y - 8, length, 16);
    this.text(text, left + 4, y, color, "left");
  }

  drawSizes() {
    const { from, span } = this.view.bytes;
    const step = Math.max(1, 2 ** Math.ceil(Math.log2(span / 8)));
    for (let bytes = Math.ceil(from / step) * step; bytes <= from + span; bytes += step) {
      this.line(0, this.y(bytes), this.width, this.y(bytes), this.colors.faint + "22");
      this.text(formatSize(bytes), -6, this.y(bytes), this.colors.faint, "right");
    }
  }

  drawMoments() {
    const { from, span } = this.view.moments;
    const least = Math.max(1, (span * 110) / this.width);
    const power = 10 ** Math.floor(Math.log10(least));
    const step = power * [1, 2, 5, 10].find((times) => power * times >= least);
    for (let moment = Math.ceil(from / step) * step; moment + 0.5 < Math.min(from + span, this.buffers.time.length); moment += step) {
      const x = this.x(moment);
      const align = x > this.width - 35 ? "right" : "center";
      this.line(x, this.height, x, this.height + 4, this.colors.faint);
      this.text(moment === 0 ? "event 0" : formatCount(moment), x, this.height + 13, this.colors.faint, align);
      if (this.buffers.time.at(-1) > 0) this.text(formatTime(this.buffers.time[moment]), x, this.height + 28, this.colors.faint, align);
    }
  }

  drawLimit() {
    const { Limit, LimitName } = this.buffers.chart;
    const y = this.y(Limit);
    if (Limit === 0) return;
    if (y >= 0) this.line(0, y, this.width, y, this.colors.ink, [6, 4]);
    this.label(`${LimitName} ${formatSize(Limit)}${y < 0 ? " ↑" : ""}`, 0, Math.max(y, 0) - 10, this.colors.ink);
  }

  drawMarks() {
    const { pen, colors, buffers } = this;
    const inSight = buffers.chart.Marks.filter((mark) => this.x(mark.End) >= 0 && this.x(mark.Moment) <= this.width);
    const lastFailure = inSight.findLast((mark) => mark.Kind === "failure");
    let [failureDrawnAt, stepDrawnAt, stepNamedAt] = [-Infinity, -Infinity, 0];
    for (const mark of inSight) {
      const x = this.x(mark.Moment);
      const y = this.y(buffers.live[mark.Moment]);
      if (mark.Kind === "capture") {
        pen.fillStyle = colors.scratch;
        pen.fillRect(x, -6, Math.max(2, this.x(mark.End) - x), 5);
      } else if (mark.Kind === "step") {
        // If there are many steps, skip some lines and labels, so that the bands stay visible.
        if (x - stepDrawnAt < 12) continue;
        stepDrawnAt = x;
        this.line(x, 0, x, this.height, colors.ink + "66", [2, 3]);
        if (x - stepNamedAt < 140) continue;
        stepNamedAt = x;
        this.label(mark.Text, x, this.height - 10, colors.ink, true);
      } else if (mark.Kind === "peak") {
        this.text("▼", x, Math.max(y, 0) - 6, colors.ink, "center");
        this.label(mark.Text, x + (x > this.width / 2 ? -6 : 6), Math.max(y, 0) - 10, colors.ink);
      } else if (x - failureDrawnAt >= 2 || mark === lastFailure) {
        // The request is stacked on what was live, to show how far it would have reached.
        const top = Math.max(-6, this.y(buffers.live[mark.Moment] + mark.Size));
        failureDrawnAt = x;
        this.line(x, -margin.top, x, this.height, colors.failure);
        pen.fillStyle = colors.failure + "aa";
        pen.fillRect(x - 6, top, 12, Math.max(2, y - top));
        if (mark === lastFailure) this.label(mark.Text, x, -margin.top + 9, colors.failure);
      }
    }
  }
}
