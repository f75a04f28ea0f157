package sim

import (
	"bytes"

	"github.com/gpumem/gpumem/cuda"
)

// physical is one piece of memory, however many addresses it has.
type physical struct {
	size     int64
	device   *device // nil for host memory
	holders  int     // its mappings, and its handle until that is released
	host     []byte
	resident bool // it has been counted
	options  cuda.MemOptions
	token    string // what the files that export it hold
	content  spans[tiling]
	history  spans[history]
}

// tiling is a pattern repeated from an origin. Bytes that do not repeat are a
// pattern as long as their span. Patterns never change, so copies share them.
type tiling struct {
	pattern []byte
	origin  int64
}

// garbage is what memory holds before it is written.
var garbage = []byte{0xa5}

// Run is a stretch of memory that repeats a pattern. It lets a kernel process
// gigabytes that were filled, without visiting each byte.
type Run struct {
	// Size is its length in bytes.
	Size    int64
	pattern []byte
	phase   int64
}

// Period returns the number of bytes after which the run repeats itself.
func (r Run) Period() int64 { return min(int64(len(r.pattern)), r.Size) }

// CopyTo fills dst with the run's bytes from offset on.
func (r Run) CopyTo(dst []byte, offset int64) {
	phase := (r.phase + offset) % int64(len(r.pattern))
	n := copy(dst, r.pattern[phase:])
	n += copy(dst[n:], r.pattern[:phase])
	for n < len(dst) {
		n += copy(dst[n:], dst[:n])
	}
}

// appendLiteral appends a copy of data to runs. Stretches that repeat one word,
// as untouched pinned memory does, are not stored.
func appendLiteral(runs []Run, data []byte) []Run {
	const word, stretch = 4, 1 << 20
	for len(data) > 0 {
		size := min(len(data), stretch)
		pattern := data[:size]
		if size > word && bytes.Equal(pattern[word:], pattern[:size-word]) {
			pattern = pattern[:word]
		}
		runs = append(runs, Run{Size: int64(size), pattern: bytes.Clone(pattern)})
		data = data[size:]
	}
	return runs
}

func flatten(dst []byte, runs []Run) {
	for _, r := range runs {
		r.CopyTo(dst[:r.Size], 0)
		dst = dst[r.Size:]
	}
}

// load appends the contents of [start, end) to runs.
func (p *physical) load(runs []Run, start, end int64) []Run {
	if p.device == nil {
		return appendLiteral(runs, p.host[start:end])
	}
	var few [4]span[tiling]
	for _, s := range p.content.cover(few[:0], start, end, tiling{pattern: garbage}) {
		runs = append(runs, Run{s.end - s.start, s.value.pattern, s.start - s.value.origin})
	}
	return runs
}

// store writes to [start, end) the bytes of r from offset on.
func (p *physical) store(start, end int64, r Run, offset int64) {
	if p.device == nil {
		r.CopyTo(p.host[start:end], offset)
		return
	}
	p.content.set(start, end, tiling{r.pattern, start - offset - r.phase})
}

// makeResident counts p against its device or the host, and reports whether it fits.
func (d *Driver) makeResident(p *physical) bool {
	switch {
	case p.resident:
	case p.options.OnHost:
		p.resident = true
		d.usage.HostPageBytes += p.size
	case p.size <= d.config.Memory-p.device.used:
		p.resident = true
		p.device.used += p.size
		d.usage.PhysicalBytes += p.size
		d.usage.PeakPhysicalBytes = max(d.usage.PeakPhysicalBytes, d.usage.PhysicalBytes)
	}
	return p.resident
}

// letGo drops one holder of p, and returns it to its device after the last.
func (d *Driver) letGo(p *physical) {
	if p.holders--; p.holders > 0 {
		return
	}
	delete(d.exported, p.token)
	switch {
	case !p.resident:
	case p.options.OnHost:
		d.usage.HostPageBytes -= p.size
	default:
		p.device.used -= p.size
		d.usage.PhysicalBytes -= p.size
	}
}
