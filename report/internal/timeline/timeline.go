// Package timeline turns a snapshot and its history into the lives of buffers.
//
// A moment is a number of events: moment 0 is before the history's first event, and
// the last moment is the snapshot itself. With no history those are the same.
package timeline

import (
	"cmp"
	"iter"
	"slices"
	"sort"

	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// Buffer is live from the moment Born up to, but not at, Died. A buffer whose pool slept is listed once for
// each period in which the pool was awake.
type Buffer struct {
	Born, Died int
	// Size is as requested.
	Size   int64
	Addr   uint64
	Stream snapshot.StreamID
	Pool   pools.ID
	Site   snapshot.SiteID
}

// Timeline is the buffers of one snapshot, with their sums.
type Timeline struct {
	// Buffers are in order of birth.
	Buffers []Buffer
	// Live and Reserved have the bytes at each moment.
	Live, Reserved []int64

	captures []int // the moments at which captures ended
}

// Of returns the timeline of a valid snapshot.
func Of(s *snapshot.Snapshot) *Timeline {
	last := len(s.History)
	t := &Timeline{Buffers: whileAwake(s, lives(s)), Live: make([]int64, last+2), Reserved: make([]int64, last+1)}
	for _, b := range t.Buffers {
		t.Live[b.Born] += b.Size
		t.Live[b.Died] -= b.Size
	}
	for m := range last {
		t.Live[m+1] += t.Live[m]
	}
	t.Live = t.Live[:last+1]
	// A history may start mid-run, so only the final reserved bytes are known. Work backwards from them.
	t.Reserved[last] = s.All().Reserved()
	for i, e := range slices.Backward(s.History) {
		_, added := e.Change()
		t.Reserved[i] = t.Reserved[i+1] - added
		if e.Action == snapshot.EndCapture {
			t.captures = append(t.captures, i+1)
		}
	}
	return t
}

// Last returns the moment of the snapshot.
func (t *Timeline) Last() int { return len(t.Live) - 1 }

// Peak returns the first moment with the most bytes, of Live or Reserved.
func Peak(bytes []int64) int { return slices.Index(bytes, slices.Max(bytes)) }

// At yields the buffers that are live at a moment.
func (t *Timeline) At(moment int) iter.Seq[Buffer] {
	return func(yield func(Buffer) bool) {
		for _, b := range t.Buffers {
			if b.Born > moment || moment < b.Died && !yield(b) {
				return
			}
		}
	}
}

// lives pairs each allocation with its free, or with its blocks in the snapshot. The site on the free or the
// blocks wins, since a buffer gets its label after it is allocated.
func lives(s *snapshot.Snapshot) []Buffer {
	last := len(s.History)
	var older []Buffer // the buffers that were allocated before the history began
	all, open := make([]Buffer, 0, last/2), map[uint64]int{}
	end := func(b Buffer) {
		if i, known := open[b.Addr]; known {
			all[i].Died, all[i].Site = b.Died, cmp.Or(b.Site, all[i].Site)
			delete(open, b.Addr)
		} else {
			older = append(older, b)
		}
	}
	for i, e := range s.History {
		switch e.Action {
		case snapshot.Alloc:
			if unfreed, known := open[e.Addr]; known {
				all[unfreed].Died = i + 1
			}
			// A buffer that is neither freed nor in the snapshot is taken to die at the last moment.
			open[e.Addr], all = len(all), append(all, Buffer{i + 1, last, e.Size, e.Addr, e.Stream, e.Pool, e.Site})
		case snapshot.Free:
			end(Buffer{0, i + 1, e.Size, e.Addr, e.Stream, e.Pool, e.Site})
		}
	}
	for b := range s.All().Buffers() {
		if b.State == snapshot.Live {
			end(Buffer{0, last + 1, b.Requested, b.Addr, b.Stream, b.Pool, b.Site})
		}
	}
	// Putting the longest lives first keeps the stacked chart steadiest.
	slices.SortStableFunc(older, func(a, b Buffer) int { return cmp.Compare(b.Died, a.Died) })
	return slices.Insert(all, 0, older...)
}

// whileAwake cuts out of the buffers' lives the times when their pools slept.
func whileAwake(s *snapshot.Snapshot, buffers []Buffer) []Buffer {
	type nap struct{ from, to int }
	naps, never := map[pools.ID][]nap{}, len(s.History)+1
	for i, e := range s.History {
		switch e.Action {
		case snapshot.Sleep:
			naps[e.Pool] = append(naps[e.Pool], nap{i + 1, never})
		case snapshot.Wake:
			if naps[e.Pool] == nil {
				naps[e.Pool] = []nap{{}}
			}
			naps[e.Pool][len(naps[e.Pool])-1].to = i + 1
		}
	}
	for _, p := range s.Pools {
		if p.Asleep && naps[p.ID] == nil {
			naps[p.ID] = []nap{{0, never}}
		}
	}
	if len(naps) == 0 {
		return buffers
	}
	var awake []Buffer
	for _, b := range buffers {
		all := naps[b.Pool]
		for _, n := range all[sort.Search(len(all), func(i int) bool { return all[i].to > b.Born }):] {
			if n.from >= b.Died {
				break
			}
			if before := b; b.Born < min(b.Died, n.from) {
				before.Died = min(b.Died, n.from)
				awake = append(awake, before)
			}
			b.Born = max(b.Born, n.to)
		}
		if b.Born < b.Died {
			awake = append(awake, b)
		}
	}
	slices.SortStableFunc(awake, func(a, b Buffer) int { return cmp.Compare(a.Born, b.Born) })
	return awake
}
