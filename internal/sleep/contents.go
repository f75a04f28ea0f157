package sleep

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/pinned"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/segments"
)

// saved is the bytes of a sleeping pool's buffers, on the host.
type saved struct {
	buffer heap.Buffer     // pinned
	spans  []segments.Span // side by side in the buffer
}

// contents returns the blocks whose bytes matter, in order of address.
func contents(st *heap.State, p *heap.Pool) (spans []segments.Span) {
	for seg := range st.Arenas.Segments() {
		if a := seg.Owner.Arena; a.Account == &p.Account {
			a.Exclusive(func() { spans = a.AppendContents(spans, seg) })
		}
	}
	return spans
}

func (s *Sleeper) save(st *heap.State, p *heap.Pool) (err error) {
	spans := contents(st, p)
	var size int64
	for _, span := range spans {
		size += span.Size
	}
	if size == 0 {
		return nil
	}
	var host pinned.Buffer
	st.Unlocked(func() { host, err = s.host.Alloc(size) })
	if err != nil {
		return fmt.Errorf("gpumem: pin %d bytes of host memory for a sleeping pool: %w", size, err)
	}
	_ = host.Memory().SetLabel("contents of a sleeping pool") // it is only a help to readers of snapshots
	s.saved[p] = &saved{host.Memory(), spans}
	p.OnLastHandle = func() { s.dropSaved(p) }
	return s.saved[p].copy(st, p, false)
}

func (s *Sleeper) restore(st *heap.State, p *heap.Pool) error {
	if s.saved[p] == nil {
		return nil
	}
	return s.saved[p].copy(st, p, true)
}

// dropSaved lets the saved bytes go, unless a wake may still need them.
func (s *Sleeper) dropSaved(p *heap.Pool) {
	needed := p.Account.InTransition() || p.Account.Suspended() && p.Counts()[pools.Handle] > 0
	if old := s.saved[p]; old != nil && !needed {
		delete(s.saved, p)
		old.buffer.Discard()
	}
}

// Saved returns the bytes of host memory that hold a pool's contents.
func (s *Sleeper) Saved(_ *heap.State, p *heap.Pool) int64 {
	if s.saved[p] == nil {
		return 0
	}
	return s.saved[p].buffer.Size()
}

// Close drops all saved contents.
func (s *Sleeper) Close(*heap.State) {
	for _, old := range s.saved {
		old.buffer.Discard()
	}
	clear(s.saved)
}

type transfer struct {
	device segments.Span
	host   cuda.DevicePtr
}

// transfers returns the saved spans that are among present, with neighbours joined.
// The two lists differ since, in sleep, blocks are freed, and a capture may come to
// hold a freed one.
func (s *saved) transfers(present []segments.Span) (transfers []transfer) {
	host := s.buffer.Addr()
	for _, span := range s.spans {
		for len(present) > 0 && present[0].Addr < span.Addr {
			present = present[1:]
		}
		if len(present) > 0 && present[0] == span {
			if n := len(transfers); n > 0 && transfers[n-1].device.End() == span.Addr {
				transfers[n-1].device.Size += span.Size
			} else {
				transfers = append(transfers, transfer{span, host})
			}
		}
		host = host.Add(span.Size)
	}
	return transfers
}

// copy copies the saved blocks that are still there, on a stream of its own.
func (s *saved) copy(st *heap.State, p *heap.Pool, toDevice bool) (err error) {
	d, transfers := st.Heap().Device, s.transfers(contents(st, p))
	st.Unlocked(func() {
		err = d.Do(func() error {
			stream, err := d.Driver.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
			if err != nil {
				return err
			}
			for i := 0; i < len(transfers) && err == nil; i++ {
				dst, src := transfers[i].host, transfers[i].device.Addr
				if toDevice {
					dst, src = src, dst
				}
				err = d.Driver.MemcpyAsync(dst, src, transfers[i].device.Size, stream)
			}
			d.Undo(func() error { return d.Driver.StreamSynchronize(stream) })
			d.Undo(func() error { return d.Driver.StreamDestroy(stream) })
			return errors.Join(err, d.Failure())
		})
	})
	return err
}
