// Unpacks the long lists of numbers that columns.go packs.

async function unpackColumns({ Names, Lengths, Packed }) {
  const text = atob(Packed);
  const zipped = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) zipped[i] = text.charCodeAt(i);
  const plain = new Blob([zipped]).stream().pipeThrough(new DecompressionStream("gzip"));
  const bytes = new Uint8Array(await new Response(plain).arrayBuffer());
  const columns = {};
  let at = 0;
  Names.forEach((name, i) => {
    columns[name] = new Float64Array(Lengths[i]);
    at = readVarints(bytes, at, columns[name]);
  });
  return columns;
}

// Fills a column and returns where the next begins. Sizes pass 32 bits, so it cannot shift.
function readVarints(bytes, at, column) {
  let value = 0;
  for (let i = 0; i < column.length; i++) {
    let byte = bytes[at++];
    const negative = byte & 1;
    let magnitude = (byte & 127) >> 1;
    for (let scale = 64; byte > 127; scale *= 128) {
      byte = bytes[at++];
      magnitude += (byte & 127) * scale;
    }
    value += negative ? -magnitude - 1 : magnitude;
    column[i] = value;
  }
  return at;
}
