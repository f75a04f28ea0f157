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

// A hostCopy is the bytes of a pool's buffers, on the host. A read-only pool keeps it while
// awake, and each sleep brings it up to date. It knows a buffer by its [arena.Life], so a
// new one at the address of an old one is never taken for it.
type hostCopy struct {
	places map[arena.Content]place
	chunks map[*chunk]struct{}
}

// A chunk is a pinned buffer that one sleep took for blocks that had no place yet. All but a
// sleep's last have one size, so that the pinned cache can serve the next sleep with them.
type chunk struct{ heap.Buffer }

// Blocks are saved in pieces, which leave little of a chunk over.
const chunkSize, pieceSize = 1 << 30, 16 << 20

type place struct {
	chunk *chunk
	addr  cuda.DevicePtr
	// sum is the checksum of the bytes here, or 0 if that is not known.
	sum uint64
}

// contents returns, for each of some pools, the pieces of the blocks whose bytes matter, in order of address.
// If withIdle, those include the free memory of caches in which a graph may read it. That belongs to no Life.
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

// savePool copies the blocks whose checksums have changed, and every block if there are no checksums.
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

// keepOnly forgets the blocks that are gone. A chunk of which more than a quarter is gone
// goes too, and its other blocks are copied again, so that host memory follows the pool's size.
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

// saveAnew gives blocks places in new chunks, and queues their copies. Pinning takes longer than copying, so
// each chunk fills while the next is pinned. It drops the heap's lock.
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
		_ = ch.SetLabel("contents of a sleeping pool") // it is only a help to readers of snapshots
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

// toRestore returns the transfers that a group's wake needs. It leaves out the buffers that were freed in sleep,
// and the free memory that has left its pool since, which may be another's by now.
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

// present returns the transfers of those blocks that have a place. Not all have: in sleep, a
// capture may come to hold a block that was freed before.
func (h *hostCopy) present(among []arena.Content) (ts transfers) {
	var last *chunk
	for _, c := range among {
		if at, ok := h.places[c]; ok {
			ts, last = ts.add(transfer{c.Span, at.addr}, at.chunk == last), at.chunk
		}
	}
	return ts
}

// MarkChanged makes the pool's next sleep copy some buffers, or all if none is given.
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

// DropUnneeded lets those of some pools' host copies go that no wake may still need, and no sleep reuse. It
// follows every sleep, wake and close of a handle.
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
