package sleep

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/pinned"
	"github.com/gpumem/gpumem/pools"
)

// A hostCopy holds the saved bytes of a pool's buffers, in pinned host memory. A read-only pool
// keeps its copy while awake, and each sleep brings the copy up to date. The key includes a
// buffer's [arena.Life], so a new buffer is never mistaken for an old one at the same address.
type hostCopy struct {
	places map[arena.Content]place
	chunks map[*chunk]struct{}
}

// A chunk is a pinned buffer that a sleep allocated, for blocks that had no place in the copy yet.
// All of a sleep's chunks but the last are chunkSize long, so that the pinned cache can reuse them
// for the next sleep.
type chunk struct{ heap.Buffer }

// Blocks are saved in pieces of at most pieceSize, so that little room is left unused at the end of
// a chunk.
const chunkSize, pieceSize = 1 << 30, 16 << 20

// A place is where one piece of a block is saved.
type place struct {
	chunk *chunk
	addr  cuda.DevicePtr
	// sum is the checksum of the bytes here, or 0 if that is not known.
	sum uint64
}

// contents returns the memory whose bytes each pool in group must keep, in pieces and in address
// order. If withIdle is true, that includes free memory that a graph may still read. Such memory
// has the zero Life.
func contents(st *heap.State, group []*heap.Pool, withIdle bool) map[*heap.Pool][]arena.Content {
	byPool, members := map[*heap.Pool][]arena.Content{}, setOf(group)
	for c, seg := range st.Segments() {
		if !members[c.Pool] {
			continue
		}
		blocks := []arena.Content{{Span: seg.Span}}
		if !withIdle || !c.KeepsIdle() || c.Role.HasTenant() {
			c.Exclusive(func() { blocks = c.AppendContents(nil, seg) })
		}
		for _, rest := range blocks {
			for piece := rest; rest.Size > 0 && !rest.Shared; { // shared pages stay where they are
				piece.Span, rest.Span = rest.Split(min(rest.Size, pieceSize))
				byPool[c.Pool] = append(byPool[c.Pool], piece)
			}
		}
	}
	return byPool
}

// save brings the host copies of some pools up to date.
func (s *Sleeper) save(st *heap.State, group []*heap.Pool) error {
	byPool := contents(st, group, true)
	var unplaced int64
	for p, all := range byPool {
		for _, c := range all {
			if s.saved[p] == nil || s.saved[p].places[c].chunk == nil {
				unplaced += c.Size
			}
		}
	}
	if err := s.host.Admit(unplaced); err != nil {
		return fmt.Errorf("gpumem: save the contents of what is to sleep: %w", err)
	}
	for _, p := range group {
		if err := s.savePool(st, p, byPool[p]); err != nil {
			return err
		}
	}
	return nil
}

// savePool copies to the host the blocks that are new, or whose checksums have changed. If there
// are no checksums, it copies every block.
func (s *Sleeper) savePool(st *heap.State, p *heap.Pool, all []arena.Content) error {
	if s.saved[p] == nil {
		s.saved[p] = &hostCopy{chunks: map[*chunk]struct{}{}}
	}
	saved := s.saved[p]
	saved.keepOnly(all)
	sums := make([]uint64, len(all))
	if p.ReadOnly && len(all) > 0 {
		if found, err := s.checksums(st, all); err == nil {
			sums = found
		} else {
			st.Heap().Device.Log.Warn("gpumem: cannot tell what has changed in a read-only pool, so its sleep copies everything", "pool", p.Name, "error", err)
		}
	}
	var stale, unplaced []arena.Content
	for i, c := range all {
		if at := saved.places[c]; at.chunk == nil {
			unplaced = append(unplaced, c)
		} else if sums[i] == 0 || sums[i] != at.sum {
			stale = append(stale, c)
			saved.setSum(c, 0) // in case its copy fails halfway
		}
	}
	copies := copier{st: st}
	err := copies.queue(saved.present(stale))
	if err == nil {
		err = s.saveAnew(saved, unplaced, &copies)
	}
	if err := cmp.Or(err, copies.finish()); err != nil {
		return err
	}
	for i, c := range all {
		saved.setSum(c, sums[i])
	}
	return nil
}

func (h *hostCopy) setSum(c arena.Content, sum uint64) {
	h.places[c] = place{h.places[c].chunk, h.places[c].addr, sum}
}

// keepOnly forgets the saved blocks that are not in all. It also frees any chunk that is then more
// than a quarter unused, so that the host copy shrinks with the pool. That chunk's remaining blocks
// are copied again.
func (h *hostCopy) keepOnly(all []arena.Content) {
	used := map[*chunk]int64{}
	for _, c := range all {
		used[h.places[c].chunk] += c.Size
	}
	for ch := range h.chunks {
		if used[ch] < ch.Size()-ch.Size()/4 {
			delete(h.chunks, ch)
			ch.Discard()
		}
	}
	places := make(map[arena.Content]place, len(all))
	for _, c := range all {
		if _, kept := h.chunks[h.places[c].chunk]; kept {
			places[c] = h.places[c]
		}
	}
	h.places = places
}

// saveAnew gives blocks places in new chunks, and queues their copies. Pinning takes longer than
// copying, so the copies into one chunk run while the next chunk is being pinned. It drops the
// heap's lock.
func (s *Sleeper) saveAnew(saved *hostCopy, unplaced []arena.Content, copies *copier) (err error) {
	var left int64
	for _, c := range unplaced {
		left += c.Size
	}
	for len(unplaced) > 0 && err == nil {
		var host pinned.Buffer
		room := min(left, chunkSize)
		if copies.st.Unlocked(func() { host, err = s.host.Alloc(room) }); err != nil {
			return fmt.Errorf("gpumem: pin %d bytes of host memory for a sleeping pool: %w", left, err)
		}
		ch, n := &chunk{host.Memory()}, 0
		_ = ch.SetLabel("contents of a sleeping pool") // the label only helps readers of snapshots
		saved.chunks[ch] = struct{}{}
		for ; n < len(unplaced) && unplaced[n].Size <= room; n++ {
			c := unplaced[n]
			saved.places[c] = place{chunk: ch, addr: ch.Addr().Add(ch.Size() - room)}
			left, room = left-c.Size, room-c.Size
		}
		err, unplaced = copies.queue(saved.present(unplaced[:n])), unplaced[n:]
	}
	return err
}

// toRestore returns the transfers that restore a group's contents at a wake. It leaves out the
// buffers that were freed during the sleep. It also leaves out saved free memory that has left its
// pool since, because another pool may own that memory by now.
func (s *Sleeper) toRestore(st *heap.State, group []*heap.Pool) (ts transfers) {
	byPool, ofPool := contents(st, group, false), map[*heap.Pool]transfers{}
	for _, p := range group {
		if saved := s.saved[p]; saved != nil {
			wanted := byPool[p]
			for c := range saved.places {
				if c.Life == (arena.Life{}) {
					wanted = append(wanted, c)
				}
			}
			slices.SortFunc(wanted, func(x, y arena.Content) int { return cmp.Compare(x.Addr, y.Addr) })
			ofPool[p] = saved.present(wanted)
		}
	}
	for c, seg := range st.Segments() {
		ts = ofPool[c.Pool].appendWithin(ts, seg.Span)
	}
	return ts
}

// present returns the transfers for those blocks that have a place in the copy. Some may have none:
// during the sleep, a capture may begin to hold a block that was freed, and so was not saved.
func (h *hostCopy) present(among []arena.Content) (ts transfers) {
	var last *chunk
	for _, c := range among {
		if at, ok := h.places[c]; ok {
			ts, last = ts.add(transfer{c.Span, at.addr}, at.chunk == last), at.chunk
		}
	}
	return ts
}

// MarkChanged makes the pool's next sleep copy the given buffers, whatever their checksums say.
// With no buffers given, it marks them all.
func (s *Sleeper) MarkChanged(handle *heap.Handle, buffers []heap.Buffer) error {
	return handle.Exclusive(func(_ *heap.State, p *heap.Pool) error {
		if !p.Awake() {
			return fault.ErrAsleep
		}
		changed := map[arena.Life]bool{}
		for _, b := range buffers {
			if h := b.Heap(); h != nil && h != p.Heap() {
				return fault.ErrOtherAllocator
			}
			err := b.With(func(c *heap.Cache, i blocks.Index) error {
				if c.Pool != p {
					return fmt.Errorf("%w: the buffer is of another pool", fault.ErrInvalid)
				}
				changed[c.LifeOf(i)] = true
				return nil
			})
			if err != nil {
				return err
			}
		}
		if saved := s.saved[p]; saved != nil {
			for c := range saved.places {
				if len(buffers) == 0 || changed[c.Life] || c.Life == (arena.Life{}) {
					saved.setSum(c, 0)
				}
			}
		}
		return nil
	})
}

// DropUnneeded frees each given pool's host copy, unless a wake may still need it or a later sleep
// can reuse it. It is called after every sleep and wake, and whenever a pool's handle is closed.
func (s *Sleeper) DropUnneeded(st *heap.State, some ...*heap.Pool) {
	for _, p := range some {
		if s.saved[p] == nil {
			continue
		}
		open, state := p.Counts()[pools.Handle] > 0, p.SleepState()
		canWake := state.Suspended() && (open || s.together[p])
		if wanted := canWake || state.InTransition() || open && p.ReadOnly; !wanted {
			s.drop(st, p)
			continue
		}
		var bytes int64
		for ch := range s.saved[p].chunks {
			bytes += ch.Size()
		}
		st.SetSaved(p, bytes)
	}
}

func (s *Sleeper) drop(st *heap.State, p *heap.Pool) {
	if saved := s.saved[p]; saved != nil {
		delete(s.saved, p)
		for ch := range saved.chunks {
			ch.Discard()
		}
		st.SetSaved(p, 0)
	}
}

// Close drops all saved contents. It returns the driver calls that are left to make.
func (s *Sleeper) Close(st *heap.State) (releases []func() error) {
	for p := range s.saved {
		s.drop(st, p)
	}
	if driver, module := st.Heap().Device.Driver, s.kernel.module; module != 0 {
		releases = append(releases, func() error { return driver.ModuleUnload(module) })
	}
	return releases
}
