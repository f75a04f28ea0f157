package sleep

import (
	"sort"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/segments"
)

// A transfer is device memory, and where its bytes are on the host.
type transfer struct {
	device segments.Span
	host   cuda.DevicePtr
}

// transfers are in order of device address.
type transfers []transfer

// add appends a transfer, or merges it into the last one if the two are adjacent. A single copy
// cannot cross from one pinned region to another, so they merge only if sameBuffer says that both
// are in the same host buffer.
func (ts transfers) add(t transfer, sameBuffer bool) transfers {
	if n := len(ts); n > 0 && sameBuffer {
		if last := &ts[n-1]; last.device.End() == t.device.Addr && last.host.Add(last.device.Size) == t.host {
			last.device.Size += t.device.Size
			return ts
		}
	}
	return append(ts, t)
}

// appendWithin appends the parts of the transfers that lie in a span.
func (ts transfers) appendWithin(parts transfers, span segments.Span) transfers {
	first := sort.Search(len(ts), func(i int) bool { return ts[i].device.End() > span.Addr })
	for _, t := range ts[first:] {
		start, end := max(t.device.Addr, span.Addr), min(t.device.End(), span.End())
		if start >= end {
			break
		}
		parts = append(parts, transfer{segments.Span{Addr: start, Size: int64(end - start)}, t.host.Add(int64(start - t.device.Addr))})
	}
	return parts
}

// A copier runs transfers on its own stream, which it creates at first use. Its methods drop the
// heap's lock.
type copier struct {
	st       *heap.State
	toDevice bool
	stream   cuda.Stream
}

func (c *copier) queue(ts transfers) error {
	if len(ts) == 0 {
		return nil
	}
	return c.run(func(d cuda.Driver) (err error) {
		for i := 0; i < len(ts) && err == nil; i++ {
			dst, src := ts[i].host, ts[i].device.Addr
			if c.toDevice {
				dst, src = src, dst
			}
			err = d.MemcpyAsync(dst, src, ts[i].device.Size, c.stream)
		}
		return err
	})
}

// run calls a function that queues work on c.stream.
func (c *copier) run(calls func(cuda.Driver) error) (err error) {
	d := c.st.Heap().Device
	c.st.Unlocked(func() { // the driver waits if its queue is full
		err = d.Do(func() (err error) {
			if c.stream == 0 {
				if c.stream, err = d.Driver.StreamCreateWithPriority(cuda.StreamNonBlocking, 0); err != nil {
					return err
				}
			}
			return calls(d.Driver)
		})
	})
	return err
}

// finish waits for all queued work, and destroys the stream. It must be called even after an error.
func (c *copier) finish() error {
	d := c.st.Heap().Device
	if c.stream != 0 {
		c.st.Unlocked(func() {
			d.Undo(func() error { return d.Driver.StreamSynchronize(c.stream) })
			d.Undo(func() error { return d.Driver.StreamDestroy(c.stream) })
		})
	}
	return d.Failure()
}
