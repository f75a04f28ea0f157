// Looks up the buffers of one chart, which chart.go describes.

const palette = [
  "#5b8ff0", "#f2a03d", "#4cb782", "#b18ae8", "#4cc0d4", "#e884b5", "#c5c04a", "#c2916b", "#f08a6a", "#8fd06a", "#8fa3d9", "#62a8a0",
  "#a9c6fa", "#f8d29a", "#a4e0c1", "#d9c5f7", "#a6e3ee", "#f5c0da", "#e6e39a", "#e2c7b1",
];
const otherColor = "#a3acba";

class Buffers {
  constructor(chart, columns) {
    Object.assign(this, columns, { chart, count: columns.born.length });
    this.born = new Int32Array(columns.born);
    this.died = new Int32Array(columns.life);
    for (let i = 0; i < this.count; i++) this.died[i] += this.born[i];
  }

  groupBy(index) {
    const { Name, Column, GroupOf, Groups, LayerOf } = this.chart.Groupings[index];
    const column = this[Column];
    this.groupNames = Groups ?? [];
    this.groupedBySite = Name === "site";
    this.layers = LayerOf?.length ?? 0; // and one more for all other groups
    this.layerColors = Array(this.layers + 1).fill(otherColor);
    LayerOf?.forEach((layer, group) => (this.layerColors[layer] = this.color(group)));
    this.group = new Int32Array(this.count);
    this.layer = new Uint8Array(this.count);
    for (let i = 0; i < this.count; i++) {
      const group = GroupOf[column[i]];
      this.group[i] = group;
      this.layer[i] = group < this.layers ? LayerOf[group] : this.layers;
    }
  }

  color(group) {
    return group < this.layers ? palette[group % palette.length] : otherColor;
  }

  siteOf(i) {
    return this.chart.Sites[this.site[i]];
  }

  // Returns the buffers that are live at a moment, in order of birth.
  at(moment) {
    const live = [];
    for (let i = 0; i < this.count && this.born[i] <= moment; i++) {
      if (moment < this.died[i]) live.push(i);
    }
    return live;
  }

  describeMoment(moment) {
    const { Last, ShowReserved } = this.chart;
    const bytes = `${formatSize(this.live[moment])} live` + (ShowReserved ? `, ${formatSize(this.reserved[moment])} reserved` : "");
    if (Last === 0) return `At the snapshot: ${bytes}`;
    const elapsed = this.time[moment] > 0 ? ` (${formatTime(this.time[moment])} in)` : "";
    return `Event ${formatCount(moment)} of ${formatCount(Last)}${elapsed}: ${bytes}`;
  }

  describe(i) {
    const { Last, Pools, Streams } = this.chart;
    const site = this.siteOf(i);
    const address = (BigInt(this.addrHigh[i]) << 32n) + BigInt(this.addrLow[i]);
    const from = this.born[i] === 0 ? "before the history" : `event ${formatCount(this.born[i])}`;
    const to = this.died[i] > Last ? "the snapshot" : `event ${formatCount(this.died[i])}`;
    return [
      `${formatSize(this.size[i])}: ${site.Estimated ? "probably " : ""}${site.Name}`,
      `${formatCount(this.size[i])} bytes at 0x${address.toString(16)}, pool ${Pools[this.pool[i]]}, stream ${Streams[this.stream[i]]}`,
      ...(Last > 0 ? [`live from ${from} to ${to}`] : []),
      ...(site.Estimated ? ["Its stack was not sampled. This one is a guess, from a buffer like it."] : []),
    ];
  }
}
