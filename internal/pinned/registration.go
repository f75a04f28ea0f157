package pinned

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// A Registration is memory of the user's that we have pinned in place. It is the only buffer in its
// own arena, so its uses by streams and graphs are tracked like those of any other buffer.
type Registration struct {
	owner *Cache
	start *byte
	// span is the memory, widened to whole granules as an arena needs.
	span     segments.Span
	unmoving *runtime.Pinner // keeps the memory in place, if it is on Go's heap
	whole    heap.Buffer
	view     Buffer // exactly the bytes that the user gave
}

// pinners holds every Pinner in use, which keeps Go memory alive while the driver has it
// registered, even if its allocator is dropped without Close. Go's runtime panics if it collects a
// Pinner that still pins memory.
var pinners sync.Map

// Register pins memory that stays the user's.
func (p *Cache) Register(memory []byte, readOnly bool) (*Registration, error) {
	size := int64(len(memory))
	if err := cmp.Or(p.heap.Err(), heap.CheckSize(size)); err != nil {
		return nil, err
	}
	if size == 0 {
		return nil, fmt.Errorf("%w: there is no memory to pin", fault.ErrInvalid)
	}
	if err := p.begin(); err != nil {
		return nil, err
	}
	defer p.inDriver.Done()
	r := &Registration{owner: p, start: &memory[0], unmoving: new(runtime.Pinner)}
	r.unmoving.Pin(r.start)
	pinners.Store(r.unmoving, nil)
	addr := cuda.DevicePtr(uintptr(unsafe.Pointer(r.start)))
	offset := int64(addr % blocks.Granule)
	r.span = segments.Span{Addr: addr.Add(-offset), Size: pages.RoundUp(offset+size, blocks.Granule)}
	err := p.enter(r)
	if err == nil {
		err = r.register(size, readOnly)
	}
	p.mu.Lock()
	if err != nil {
		delete(p.registered, r)
		p.mu.Unlock()
		r.letGo()
		return nil, err
	}
	request := arena.Request{N: offset + size, Thorough: true, Missed: true}
	c := p.heap.NewHostCache(p.index, arena.Traits{Kind: snapshot.Pinned, Grain: blocks.Granule, Whole: true}, nil)
	c.Exclusive(func() {
		c.Watch(nil, p.stackEvery)
		c.Adopt(r.span, request.Class(), 0)
		r.whole = c.Hit(request)
	})
	p.mu.Unlock()
	r.view, err = Buffer{r.whole, readOnly}.Slice(offset, size)
	return r, err
}

// enter lists a registration, unless some of its memory is pinned already.
func (p *Cache) enter(r *Registration) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	overlaps := func(other segments.Span) bool { return other.Addr < r.span.End() && r.span.Addr < other.End() }
	taken := false
	for other := range p.registered {
		taken = taken || overlaps(other.span)
	}
	for addr, region := range p.regions {
		taken = taken || overlaps(segments.Span{Addr: addr, Size: region.Size()})
	}
	if taken {
		return fmt.Errorf("%w: the memory is pinned already, or shares an aligned %d bytes with some that is", fault.ErrInvalid, blocks.Granule)
	}
	p.registered[r] = struct{}{}
	return nil
}

func (r *Registration) register(size int64, readOnly bool) error {
	d := r.owner.heap.Device
	err := d.Do(func() error {
		sameAddress, err := d.Driver.DeviceGetAttribute(cuda.AttrCanUseHostPointerForRegisteredMem, d.Ordinal)
		switch {
		case err != nil:
			return err
		case sameAddress == 0:
			return fmt.Errorf("the device would see it at another address: %w", cuda.ErrNotSupported)
		case readOnly:
			return d.Driver.MemHostRegisterReadOnly(unsafe.Pointer(r.start), size)
		}
		return d.Driver.MemHostRegister(unsafe.Pointer(r.start), size)
	})
	switch {
	case err == nil:
		return nil
	case errors.Is(err, cuda.ErrOutOfMemory):
		return fmt.Errorf("%w: cannot pin %d bytes of host memory: %w", fault.ErrOutOfMemory, size, err)
	case errors.Is(err, cuda.ErrNotSupported):
		return fmt.Errorf("%w: cannot pin this memory; copy it into a buffer from AllocPinned: %w", fault.ErrUnsupported, err)
	case errors.Is(err, cuda.ErrInvalidValue) && !readOnly:
		return fmt.Errorf("%w: cannot pin this memory; a read-only mapping needs PinReadOnly: %w", fault.ErrInvalid, err)
	}
	return fmt.Errorf("gpumem: pin %d bytes: %w", size, err)
}

func (r *Registration) unregister() {
	d := r.owner.heap.Device
	d.Undo(func() error { return d.Driver.MemHostUnregister(unsafe.Pointer(r.start)) })
	r.letGo()
}

func (r *Registration) letGo() {
	r.unmoving.Unpin()
	pinners.Delete(r.unmoving)
}

// Buffer returns a view of the memory, or the empty buffer if r is nil or zero.
func (r *Registration) Buffer() Buffer {
	if r == nil {
		return Buffer{}
	}
	return r.view
}

// Unpin waits for the work that uses the memory, and unpins it.
func (r *Registration) Unpin(ctx context.Context) error {
	if err := cmp.Or(fault.Require("the registration", r != nil && r.owner != nil), fault.RequireContext(ctx)); err != nil {
		return err
	}
	p := r.owner
	if err := p.begin(); err != nil {
		return err
	}
	defer p.inDriver.Done()
	work, err := r.users(false)
	if err == nil {
		err = work.Wait(ctx)
	}
	if err == nil {
		_, err = r.users(true) // unregistering waits for any work queued meanwhile
	}
	if err != nil {
		return err
	}
	r.unregister()
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.registered, r)
	return p.heap.Device.Failure()
}

// users returns fences after the work that uses the memory. If last is true, it also makes any
// later use fail.
func (r *Registration) users(last bool) (work timeline.Fences, err error) {
	p := r.owner
	p.mu.Lock()
	defer p.mu.Unlock()
	err = r.whole.With(func(c *heap.Cache, i blocks.Index) error {
		if c.Held(i) || p.heap.Device.Capturing() { // an open capture's nodes are unread, and may use it
			return fmt.Errorf("%w: a graph uses the memory, or a capture is open", fault.ErrBusy)
		}
		c.OtherWork(&work, nil)
		if last {
			p.index.Drop(c, r.span.Addr)
		}
		return nil
	})
	work.Sort()
	return work, err
}
