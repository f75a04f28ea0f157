// Draws the buffers as stacked bands, pixel by pixel.
//
// Each column of pixels shows one moment: the one with the most live bytes among those that
// it covers, so no spike is lost. A frame takes two passes over the buffers, however many
// are live at once. The first adds up each layer, and the second draws over the layers the
// buffers that are tall enough to see. Within a layer, the thinner ones lie on top.

const leastBandPixels = 2;

class Bands {
  constructor(canvas, buffers) {
    Object.assign(this, { canvas, buffers, columnOf: new Uint16Array(buffers.chart.Last + 2) });
  }

  resize(width, height) {
    Object.assign(this.canvas, { width, height });
    Object.assign(this, { width, height, image: new ImageData(width, height), moments: new Int32Array(width), reserved: new Float64Array(width) });
    this.pixels = new Int32Array(this.image.data.buffer);
    // What is at each pixel: a buffer's index, -1 for nothing, or -2 - layer for thin buffers.
    this.owners = new Int32Array(width * height);
  }

  draw(view, reservedColor, chosen) {
    this.bottom = view.bytes.from;
    this.scale = this.height / view.bytes.span;
    this.sampleMoments(view.moments);
    this.pixels.fill(0);
    this.owners.fill(-1);
    if (this.buffers.chart.ShowReserved) {
      const color = pixel(reservedColor, 1);
      for (let x = 0; x < this.width; x++) this.fill(x, this.buffers.live[this.moments[x]], this.reserved[x], color, color, -1);
    }
    this.drawBuffers(this.drawLayers(), chosen);
    this.canvas.getContext("2d").putImageData(this.image, 0, 0);
  }

  // Picks each column's moment, and sets columnOf to the first column at or after each moment.
  sampleMoments({ from, span }) {
    const { live, reserved } = this.buffers;
    let filled = 0;
    for (let x = 0; x < this.width; x++) {
      const first = Math.min(live.length - 1, Math.floor(from + (span * x) / this.width));
      const end = Math.min(live.length, Math.floor(from + (span * (x + 1)) / this.width + 1e-6));
      let best = first;
      let mostReserved = reserved[first];
      for (let moment = first + 1; moment < end; moment++) {
        if (live[moment] > live[best]) best = moment;
        if (reserved[moment] > mostReserved) mostReserved = reserved[moment];
      }
      this.moments[x] = best;
      this.reserved[x] = mostReserved;
      this.columnOf.fill(x, filled, best + 1);
      filled = best + 1;
    }
    this.columnOf.fill(this.width, filled);
  }

  // Returns, for each layer and column, the bytes below the layer.
  drawLayers() {
    const { layerColors } = this.buffers;
    const { columnOf, width } = this;
    const stride = width + 1;
    const changes = new Float64Array(layerColors.length * stride);
    addChanges(this.buffers, columnOf, this.moments, changes, stride);
    const floors = new Float64Array(changes.length + stride);
    layerColors.forEach((css, at) => {
      const color = pixel(css, 0.92);
      for (let x = 0, bytes = 0, cell = at * stride; x < width; x++, cell++) {
        bytes += changes[cell];
        floors[cell + stride] = floors[cell] + bytes;
        this.fill(x, floors[cell], floors[cell + stride], color, color, -2 - at);
      }
    });
    return floors;
  }

  drawBuffers(floors, chosen) {
    const { count, born, died, size, layer, layerColors } = this.buffers;
    const { columnOf, width } = this;
    const least = leastBandPixels / this.scale;
    const shades = layerColors.map((css) => [pixel(css, 1), pixel(css, 0.94), pixel(css, 0.78), pixel(css, 0.45)]);
    for (let i = 0; i < count; i++) {
      if (size[i] < least && i !== chosen) continue;
      const left = columnOf[born[i]];
      const right = columnOf[died[i]];
      if (left === width) break;
      const shade = shades[layer[i]];
      const color = shade[i === chosen ? 3 : i & 1];
      const edge = i === chosen || size[i] < 2 * least ? color : shade[2];
      for (let x = left, cell = layer[i] * (width + 1) + left; x < right; x++, cell++) {
        this.fill(x, floors[cell], floors[cell] + size[i], color, edge, i);
        floors[cell] += size[i];
      }
    }
  }

  // Fills part of a column, between two heights in bytes.
  fill(x, low, high, color, topColor, owner) {
    const { width, height, pixels, owners } = this;
    const top = height - Math.round((high - this.bottom) * this.scale);
    const end = Math.min(height, height - Math.round((low - this.bottom) * this.scale));
    if (end <= Math.max(0, top)) return;
    for (let at = (Math.max(0, top) * width + x) | 0, stop = (end * width) | 0; at < stop; at += width) {
      pixels[at] = color;
      owners[at] = owner;
    }
    if (top >= 0) pixels[top * width + x] = topColor;
  }

  // Returns the moment and the buffer at a pixel. Of thin buffers it takes the layer's largest.
  pick(x, y) {
    x = clamp(Math.floor(x), 0, this.width - 1);
    const moment = this.moments[x];
    const owner = this.owners[Math.floor(y) * this.width + x] ?? -1;
    if (owner >= -1) return { moment, buffer: owner };
    const { size, layer } = this.buffers;
    const thin = this.buffers.at(moment).filter((i) => layer[i] === -2 - owner && size[i] * this.scale < leastBandPixels);
    return { moment, buffer: thin.reduce((best, i) => (best < 0 || size[i] > size[best] ? i : best), -1), thin: thin.length };
  }
}

// Adds to each layer's columns the bytes that come and go there. Most of a frame is spent here.
function addChanges({ count, born, died, size, layer }, columnOf, moments, changes, stride) {
  const first = moments[0];
  const last = moments[moments.length - 1];
  for (let i = 0; i < count && born[i] <= last; i++) {
    if (died[i] <= first) continue;
    const row = layer[i] * stride;
    changes[row + columnOf[born[i]]] += size[i];
    if (died[i] <= last) changes[row + columnOf[died[i]]] -= size[i];
  }
}

// Returns a colour such as #5b8ff0, darkened, as ImageData has it.
function pixel(css, brightness) {
  const channel = (at) => parseInt(css.slice(at, at + 2), 16) * brightness;
  return channel(1) | (channel(3) << 8) | (channel(5) << 16) | (255 << 24);
}
