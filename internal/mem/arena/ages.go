package arena

import (
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/segments"
)

// A merged free block has only one stamp, that of its latest free. One small free would thus make
// all the long-idle memory beside it look busy. So a large arena also records the epoch of the
// latest free in each 32 MiB stretch of its addresses. A hole can then be split by age, and its
// older parts given away.

const (
	stretchSize = 32 << 20
	// AgesFrom is the size from which an arena should track ages.
	AgesFrom = 4 * stretchSize
)

type ages struct {
	base   cuda.DevicePtr
	epochs []uint64 // for each stretch from base on; none if the arena is small
}

// TrackAges starts to record when each stretch of span was last freed. It does nothing if the arena
// tracks ages already.
func (a *Arena) TrackAges(span segments.Span) {
	if len(a.ages.epochs) == 0 {
		a.ages = ages{span.Addr, make([]uint64, span.Size/stretchSize)}
		a.ages.note(span.Addr, span.Size, a.epoch.Load())
	}
}

// note records that all work on some memory was queued by the end of an epoch.
func (g *ages) note(addr cuda.DevicePtr, size int64, epoch uint64) {
	// An address below base wraps around to one far beyond the table.
	offset := uint64(addr - g.base)
	for i := offset / stretchSize; i < uint64(len(g.epochs)) && i*stretchSize < offset+uint64(size); i++ {
		g.epochs[i] = max(g.epochs[i], epoch)
	}
}

// AppendByAge splits a hole into parts of different ages, each with its own stamp, and appends them
// in address order. The caller may Cut them out in that order.
func (a *Arena) AppendByAge(parts []Hole, h Hole) []Hole {
	for first, rest := len(parts), h.Span; rest.Size > 0; {
		part, offset := h, uint64(rest.Addr-a.ages.base)
		part.Span = rest
		if epochs := a.ages.epochs; offset/stretchSize < uint64(len(epochs)) {
			part.Span = a.Portion(rest, stretchSize-int64(offset%stretchSize), a)
			if end := (offset + uint64(part.Size) + stretchSize - 1) / stretchSize; end <= uint64(len(epochs)) {
				part.Stamp = min(h.Stamp, slices.Max(epochs[offset/stretchSize:end]))
			}
		}
		_, rest = rest.Split(part.Size)
		if n := len(parts); n > first && parts[n-1].Stamp == part.Stamp {
			parts[n-1].Size += part.Size
		} else {
			parts = append(parts, part)
		}
	}
	return parts
}
