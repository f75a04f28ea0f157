// Package elastic implements buffers whose address and size are fixed, and whose memory can be
// added and given back in 2 MiB units.
//
// An elastic buffer is an ordinary [heap.Buffer] that covers a whole range of addresses, and is the
// only buffer in its cache. Uses on other streams, holds by graphs, lookups and the free therefore
// work as for any other buffer. Only the cache's backing differs: see backing.go, which maps and
// unmaps the pages. The heap's lock guards everything here.
package elastic

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// Buffer is an elastic buffer.
type Buffer struct {
	whole   heap.Buffer
	backing *backing
}

var errZero = fmt.Errorf("%w: the elastic buffer is zero", fault.ErrInvalid)

// Alloc returns a buffer of at least size bytes with no memory, in the default pool.
func Alloc(s heap.Stream, size int64) (Buffer, error) {
	return alloc(s, size, func(st *heap.State) (*heap.Pool, error) { return st.Heap().DefaultPool(), nil })
}

// AllocIn is Alloc in a named pool.
func AllocIn(handle *heap.Handle, s heap.Stream, size int64) (Buffer, error) {
	return alloc(s, size, func(st *heap.State) (*heap.Pool, error) { return handle.PoolIn(st.Heap()) })
}

func alloc(s heap.Stream, size int64, choose func(*heap.State) (*heap.Pool, error)) (e Buffer, err error) {
	if err := cmp.Or(s.Running("make an elastic buffer"), heap.CheckSize(size)); err != nil {
		return Buffer{}, err
	}
	if size == 0 {
		return Buffer{}, fmt.Errorf("%w: an elastic buffer of 0 bytes could never grow", fault.ErrInvalid)
	}
	err = s.Heap().Exclusive(func(st *heap.State) error {
		p, err := choose(st)
		if err == nil {
			err = canServe(p)
		}
		if err != nil {
			return err
		}
		b, err := newBacking(st, p, pages.UnitsFor(size))
		if errors.Is(err, pages.ErrNoAddresses) {
			return fmt.Errorf("%w: an elastic buffer of %d bytes: %w", fault.ErrOutOfMemory, size, err)
		}
		if err != nil {
			return err
		}
		if e.backing = b; s.Entry().Line.Undeclared {
			b.undeclared = s.Entry().Line
		}
		e.whole, err = st.AllocSparse(s, p, b, b.all.Size())
		return err
	})
	if err != nil {
		return Buffer{}, err
	}
	return e, nil
}

func canServe(p *heap.Pool) error {
	switch {
	case p.Plain || p.Role != heap.Ordinary:
		return fmt.Errorf("%w: an elastic buffer needs a pool of mapped pages, on a device with virtual memory", fault.ErrUnsupported)
	case p.ReadOnly: // its saved copy could not tell a range that was backed again from the old one
		return fmt.Errorf("%w: a read-only pool cannot have an elastic buffer", fault.ErrUnsupported)
	case !p.Awake():
		return fault.ErrAsleep
	}
	return nil
}

// Of returns the elastic buffer whose Whole is the given live buffer. It fails if that buffer is
// not elastic.
func Of(whole heap.Buffer) (e Buffer, err error) {
	err = whole.With(func(c *heap.Cache, i blocks.Index) error {
		e.whole = c.Buffer(i)
		e.backing, _ = c.Source().(*backing)
		return nil
	})
	if err == nil && e.backing == nil {
		err = fmt.Errorf("%w: the buffer is not elastic", fault.ErrInvalid)
	}
	if err != nil {
		return Buffer{}, err
	}
	return e, nil
}

// Whole returns all of the buffer's addresses.
func (e Buffer) Whole() heap.Buffer { return e.whole }

// Backed returns the bytes that are backed, which is 0 once the buffer is freed.
func (e Buffer) Backed() (bytes int64) {
	_ = e.whole.With(func(c *heap.Cache, _ blocks.Index) error {
		bytes = c.Counts().Live
		return nil
	})
	return bytes
}

// run returns the units that a range of bytes touches.
func (e Buffer) run(offset, size int64) (pages.Run, error) {
	if e.backing == nil {
		return pages.Run{}, errZero
	}
	if _, err := e.whole.Slice(offset, size); err != nil || size == 0 {
		return pages.Run{}, err
	}
	return pages.Run{Start: int(offset / pages.UnitSize), End: pages.UnitsFor(offset + size)}, nil
}

// Grow backs the first size bytes.
func (e Buffer) Grow(s heap.Stream, size int64) error {
	if size > 0 && size <= e.whole.Size() { // otherwise the error shows the size as it was given
		size = pages.RoundUp(size, pages.UnitSize)
	}
	return e.Back(s, 0, size)
}

// Back gives memory to a range of the buffer. Work that is queued on s from now on may use the range.
func (e Buffer) Back(s heap.Stream, offset, size int64) error {
	run, err := e.run(offset, size)
	if err = cmp.Or(err, s.Running("back an elastic buffer")); err != nil {
		return err
	}
	if _, err := e.whole.On(s); err != nil {
		return err
	}
	b := e.backing
	return s.Heap().Exclusive(func(st *heap.State) error {
		return st.Satisfy(heap.Demand{Size: b.missing(run), Pool: b.pool, Stream: s.ID(), Elastic: true}, func(tight bool) error {
			err := e.tryBack(st, s.Entry().Line, run, tight)
			if err == nil {
				b.wanted.set(offset, offset+size, true)
			}
			return err
		})
	})
}

func (e Buffer) tryBack(st *heap.State, line *timeline.Timeline, run pages.Run, tight bool) error {
	b := e.backing
	// The heap's lock may have been dropped since the last try, so the buffer may have been freed,
	// or its pool put to sleep.
	if err := e.whole.Check(); err != nil {
		return err
	}
	if !b.pool.Awake() {
		return fault.ErrAsleep
	}
	if work := b.workToAwait(run); len(work) > 0 {
		if err := st.Await(context.Background(), work...); err != nil {
			return err
		}
		st.SweepAll()
		return e.tryBack(st, line, run, tight)
	}
	if tight {
		st.SweepAll()
	} else if b.missing(run) > b.pool.Supply(true).Spare() {
		st.Sweep()
	}
	// Free does not take the heap's lock. So the buffer may have been freed before the sweep, which
	// has then closed its range.
	if err := cmp.Or(e.whole.Check(), heap.SpareWork(st, b.missing(run))); err != nil {
		return err
	}
	for _, fence := range b.workIn(run) {
		if b.undeclared != nil && fence.Line.IsWhole() { // the program itself orders one buffer's undeclared uses
			fence = b.undeclared.Now()
		}
		if fence.Precedes(line) {
			continue
		}
		// Wait on the host. A wait on the device would need a context event, which could break a
		// capture, and which an old driver lacks.
		if fence.NeedsWholeDevice() {
			if err := st.Await(context.Background(), fence); err != nil {
				return err
			}
			return e.tryBack(st, line, run, tight)
		}
		if err := fence.OrderIfRunning(line); err != nil {
			return err
		}
	}
	// Map without the cache's lock, so that a free or a use need not wait for the driver.
	if err := b.mapMissing(run); err != nil {
		return err
	}
	// If the buffer was freed just now, the new pages are released with its other pages.
	return e.whole.With(func(c *heap.Cache, i blocks.Index) error {
		b.cancelLeaving(run)
		for _, fresh := range b.addresses.Owned().Gaps(run) {
			c.Occupy(i, fresh)
			poison(st.Heap(), line, b.addresses, fresh)
		}
		return nil
	})
}

// poison fills newly backed units with [heap.Poison], if poisoning is on. It ignores a failure to
// queue the fill, since the units are backed anyway.
func poison(h *heap.Heap, line *timeline.Timeline, addresses *pages.Range, run pages.Run) {
	if span := addresses.Span(run); h.Poisons() && !line.Undeclared {
		_ = line.Enqueue(func() error { return h.Device.Driver.MemsetD8Async(span.Addr, heap.Poison, span.Size, line.Raw) })
	}
}

// GiveBack releases the memory of a range of the buffer, once the work queued so far has finished.
func (e Buffer) GiveBack(offset, size int64) error {
	run, err := e.run(offset, size)
	if err != nil {
		return err
	}
	b, h := e.backing, e.whole.Heap()
	return h.Exclusive(func(st *heap.State) error {
		var work timeline.Fences
		var leaving []pages.Run
		err := e.whole.With(func(c *heap.Cache, i blocks.Index) error {
			for owned := range b.addresses.Owned().RunsIn(b.unwant(run, offset, size)) {
				leaving = append(leaving, owned)
			}
			for _, owned := range leaving {
				c.Vacate(i, owned)
			}
			c.AllWork(&work)
			c.List() // so that later sweeps release the pages that are still busy
			return nil
		})
		if err != nil || len(leaving) == 0 {
			return err
		}
		work.Merge(st.LaunchesOver(e.whole))
		if b.pool.SleepState().Suspended() { // no work can touch it
			work = nil
		}
		b.leave(leaving, work)
		b.unmapFinished()
		return h.Device.Failure()
	})
}
