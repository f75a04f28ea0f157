package heap

import (
	"cmp"
	"context"
	"fmt"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// with is [Buffer.With] for a buffer that must be managed.
func with(b Buffer, f func(*Cache, blocks.Index)) error {
	return b.With(func(c *Cache, i blocks.Index) error {
		if c.Kind != snapshot.Managed {
			return fmt.Errorf("%w: the buffer is not of a managed pool", fault.ErrInvalid)
		}
		f(c, i)
		return nil
	})
}

// Prefetch queues a move of b's pages to the host or the device.
func Prefetch(b Buffer, s Stream, toHost bool) error {
	if err := cmp.Or(s.Running("prefetch"), with(b, func(*Cache, blocks.Index) {})); err != nil {
		return err
	}
	addr, err := b.On(s)
	if err != nil || b.Size() == 0 {
		return err
	}
	d := s.Heap().Device
	if onDemand, err := has(d, cuda.AttrConcurrentManagedAccess); !onDemand {
		return err
	}
	place := d.Ordinal
	if toHost {
		place = cuda.DeviceCPU
	}
	return s.Do(func(raw cuda.Stream) error { return d.Driver.MemPrefetchAsync(addr, b.Size(), place, raw) })
}

// HostBytes waits for the streams and the graphs that use b, and returns its memory.
func HostBytes(ctx context.Context, b Buffer) ([]byte, error) {
	var work timeline.Fences
	err := fault.RequireContext(ctx)
	if h := b.Heap(); h != nil && err == nil {
		err = h.Exclusive(func(st *State) error { // locked, so that no graph closes and moves its fences to the block between these two reads
			work = st.LaunchesOver(b)
			return with(b, func(c *Cache, i blocks.Index) { c.WorkOn(i, &work) })
		})
	}
	if err == nil {
		work.Sort()
		err = work.Wait(ctx)
	}
	if err != nil {
		return nil, err
	}
	return b.HostView(), nil
}
