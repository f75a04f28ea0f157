package arena

import (
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// When the device is full, a buffer may spill: some or all of it then lies on pages in the host's memory.
// Those pages are in segments of class Host. They count in no pool's account, and are left out of the
// arena's Size and Holes, so code that moves device memory between arenas never sees them.

// HostSize returns the bytes in the arena's segments on the host.
func (a *Arena) HostSize() int64 { return a.hostSize }

// Spilled returns the part of [Arena.HostSize] that is not free.
func (a *Arena) Spilled() int64 { return a.spilled }

// countSpilled adds a new buffer's host memory to spilled. It also gives a spilled buffer a note,
// so that its free goes through [Arena.release], which subtracts the bytes again.
func (a *Arena) countSpilled(i blocks.Index) {
	if bytes := a.SpilledOf(i); bytes > 0 {
		a.note(i)
		a.spilled += bytes
	}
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

// FreedOnHost returns the bytes of host memory that are in holes or in pending blocks. It adds to
// work the fences that must pass before that memory can be released.
func (a *Arena) FreedOnHost(work *timeline.Fences) (bytes int64) {
	for _, hole := range a.HostHoles() {
		work.Add(a.After(hole))
		bytes += hole.Size
	}
	for i := range a.pending.All {
		if onHost := a.SpilledOf(i); onHost > 0 && !a.Held(i) {
			work.Merge(a.peek(i).fences)
			work.Add(a.Past(i))
			bytes += onHost
		}
	}
	return bytes
}

// Unspill changes a segment from class Host to class Large, after device pages have replaced its
// host pages. The segment may merge with its neighbours. The caller holds the heap's lock too.
func (a *Arena) Unspill(s *Segment) {
	a.resize(-s.Size, blocks.Host)
	a.resize(s.Size, blocks.Large)
	a.spilled -= a.set.SetClass(s.Owner.Run, blocks.Large)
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
