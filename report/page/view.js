// The part of a timeline that is in sight: one range of moments and one of bytes.

class Axis {
  constructor(whole, least) {
    Object.assign(this, { whole, least: Math.min(least, whole) });
    this.showAll();
  }

  showAll() {
    this.from = 0;
    this.span = this.whole;
  }

  // A share is a place in the range, from 0 at its start to 1 at its end.
  shareOf(value) {
    return (value - this.from) / this.span;
  }

  zoom(factor, aroundShare) {
    const span = Math.min(this.whole, Math.max(this.least, this.span / factor));
    this.from += (this.span - span) * clamp(aroundShare, 0, 1);
    this.span = span;
    this.pan(0);
  }

  pan(share) {
    this.from = clamp(this.from + share * this.span, 0, this.whole - this.span);
  }

  reveal(value) {
    const share = this.shareOf(value);
    if (share < 0 || share > 1) this.pan(share - 0.5);
  }
}

function clamp(value, least, most) {
  return Math.min(most, Math.max(least, value));
}

function newView(chart) {
  const top = chart.Top * 1.05;
  // The last moment is drawn on for a little, or it would be a sliver at the edge.
  const moments = new Axis((chart.Last + 1) * 1.02, 8);
  // The zoom in size is bounded, since it bounds the bands that are tall enough to draw.
  return { moments, bytes: new Axis(top, top / 128) };
}
