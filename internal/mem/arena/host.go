package arena

import (
	"github.com/gpumem/gpumem/internal/mem/blocks"
)

// Memory that has spilled to the host lies in segments of class Host. No pool pays for them, and they
// are left out of the arena's size and holes, so nothing that moves device memory ever meets them.

// HostSize returns the bytes in the arena's segments on the host.
func (a *Arena) HostSize() int64 { return a.hostSize }

// Spilled returns the part of [Arena.HostSize] that is not free.
func (a *Arena) Spilled() int64 {
	bytes := a.hostSize
	if bytes > 0 {
		for hole := range a.LargestHoles(blocks.Host, blocks.Granule) {
			bytes -= hole.Size
		}
	}
	return bytes
}

// SpilledOf returns how many of a live or parked block's bytes are on the host.
func (a *Arena) SpilledOf(i blocks.Index) (bytes int64) {
	for _, part := range a.parts(i) {
		if b := a.set.At(part); b.Class == blocks.Host {
			bytes += b.Size
		}
	}
	return bytes
}

// HostHoles is [Arena.Holes] for host memory.
func (a *Arena) HostHoles() []Hole { return a.holes(nil, a.Grain, blocks.Host) }

// Unspill makes a segment of class Host an ordinary one, once device pages have taken the place of
// its own. It may join the segments beside it. The caller holds the heap's lock too.
func (a *Arena) Unspill(s *Segment) {
	a.resize(-s.Size, blocks.Host)
	a.resize(s.Size, blocks.Large)
	a.set.SetClass(s.Owner.Run, blocks.Large)
	s.Owner.Class = blocks.Large
	join := func(first, second *Segment) {
		a.shared.Index.Delete(second)
		first.Size, first.Owner.Run = first.Size+second.Size, a.set.Join(first.Owner.Run, second.Owner.Run)
	}
	if after, _ := a.joinable(s.End(), blocks.Large); after != nil {
		join(s, after)
	}
	if before, _ := a.joinable(s.Addr-1, blocks.Large); before != nil {
		join(before, s)
	}
}
