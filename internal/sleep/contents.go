package sleep

import (
	"cmp"
	"fmt"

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

// A chunk is the pinned buffer that one sleep took for the blocks that had no place yet.
type chunk struct{ heap.Buffer }

type place struct {
	chunk *chunk
	addr  cuda.DevicePtr
	// sum is the checksum of the bytes here, or 0 if that is not known.
	sum uint64
}

// contents returns the blocks whose bytes matter, in order of address.
func contents(st *heap.State, p *heap.Pool) (all []arena.Content) {
	for c, seg := range st.SegmentsOf(p) {
		c.Exclusive(func() { all = c.AppendContents(all, seg) })
	}
	return all
}

// save brings the pool's host copy up to date. It copies the blocks whose checksums
// have changed, and every block if there are no checksums.
func (s *Sleeper) save(st *heap.State, p *heap.Pool) error {
	all := contents(st, p)
	if s.saved[p] == nil {
		s.saved[p] = &hostCopy{chunks: map[*chunk]struct{}{}}
	}
	saved := s.saved[p]
	saved.keepOnly(all)
	if err := s.makePlaces(st, saved, all); err != nil {
		return err
	}
	sums := make([]uint64, len(all))
	if p.ReadOnly && len(all) > 0 {
		if found, err := s.checksums(st, all); err == nil {
			sums = found
		} else {
			st.Heap().Device.Log.Warn("gpumem: cannot tell what has changed in a read-only pool, so its sleep copies everything", "pool", p.Name, "error", err)
		}
	}
	var stale []arena.Content
	for i, c := range all {
		if sums[i] == 0 || sums[i] != saved.places[c].sum {
			stale = append(stale, c)
			saved.setSum(c, 0) // in case its copy fails halfway
		}
	}
	copies := copier{st: st}
	if err := cmp.Or(copies.queue(saved.present(stale)), copies.finish()); err != nil {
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

// makePlaces pins one chunk for the blocks that have no place. It drops the heap's lock.
func (s *Sleeper) makePlaces(st *heap.State, saved *hostCopy, all []arena.Content) (err error) {
	var unplaced []arena.Content
	var size int64
	for _, c := range all {
		if saved.places[c].chunk == nil {
			unplaced, size = append(unplaced, c), size+c.Size
		}
	}
	if size == 0 {
		return nil
	}
	var host pinned.Buffer
	st.Unlocked(func() { host, err = s.host.Alloc(size) })
	if err != nil {
		return fmt.Errorf("gpumem: pin %d bytes of host memory for a sleeping pool: %w", size, err)
	}
	ch := &chunk{host.Memory()}
	_ = ch.SetLabel("contents of a sleeping pool") // it is only a help to readers of snapshots
	saved.chunks[ch] = struct{}{}
	addr := ch.Addr()
	for _, c := range unplaced {
		saved.places[c], addr = place{chunk: ch, addr: addr}, addr.Add(c.Size)
	}
	return nil
}

// present returns the transfers of those blocks that have a place. Not all have: in sleep, a
// capture may come to hold a block that was freed before. A nil hostCopy has none.
func (h *hostCopy) present(among []arena.Content) (ts transfers) {
	if h == nil {
		return nil
	}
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
				if len(buffers) == 0 || changed[c.Life] {
					saved.setSum(c, 0)
				}
			}
		}
		return nil
	})
}

// DropIfUnneeded lets the host copy go, unless a wake may still need it or a sleep reuse it. It
// follows every sleep, wake and close of a handle.
func (s *Sleeper) DropIfUnneeded(st *heap.State, p *heap.Pool) {
	wanted := p.Counts()[pools.Handle] > 0 && (p.SleepState().Suspended() || p.ReadOnly)
	if !wanted && !p.SleepState().InTransition() {
		s.drop(p)
	}
	var bytes int64
	if saved := s.saved[p]; saved != nil {
		for ch := range saved.chunks {
			bytes += ch.Size()
		}
	}
	st.SetSaved(p, bytes)
}

func (s *Sleeper) drop(p *heap.Pool) {
	if saved := s.saved[p]; saved != nil {
		delete(s.saved, p)
		for ch := range saved.chunks {
			ch.Discard()
		}
	}
}

// Close drops all saved contents. It returns the driver calls that are left to make.
func (s *Sleeper) Close(st *heap.State) (releases []func() error) {
	for p := range s.saved {
		s.drop(p)
		st.SetSaved(p, 0)
	}
	if driver, module := st.Heap().Device.Driver, s.kernel.module; module != 0 {
		releases = append(releases, func() error { return driver.ModuleUnload(module) })
	}
	return releases
}
