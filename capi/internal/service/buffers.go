//go:build linux

package service

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	graphs "github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/snapshot"
)

// Tag is a gpumem_tag.
type Tag = uint64

// Alloc returns the address of a new buffer.
func (s *Service) Alloc(on Stream, size uint64, from ID, tag Tag) (cuda.DevicePtr, error) {
	if from == 0 {
		if p := s.AllocCached(on, size, tag); p != 0 {
			return p, nil
		}
	}
	return s.AllocAt(on, size, from, tag, 0)
}

// AllocAt is Alloc without the fast path. If at is not 0, the buffer must start at that address.
func (s *Service) AllocAt(on Stream, size uint64, from ID, tag Tag, at cuda.DevicePtr) (cuda.DevicePtr, error) {
	// The first attempt never spills, even if the caller did not ask to be told. That gives the service a chance
	// to carry out its deferred frees before the buffer goes to host memory.
	p, err := s.allocate(on, size, from, arena.Request{At: at, Tag: tag, Spilling: arena.AskBeforeSpill})
	if err != nil && !on.AsksBeforeSpill && errors.Is(err, heap.ErrWouldSpill) {
		return s.AllocSpilling(on, size, from, tag, "")
	}
	return p, err
}

// allocate serves a request. It fills in the size, and the caller sets the request's other fields.
func (s *Service) allocate(on Stream, size uint64, from ID, request arena.Request) (cuda.DevicePtr, error) {
	d, err := s.open(on.Device)
	// An empty request on a stream with undeclared uses goes on, since looking at the stream may show that an
	// unannounced capture has ended.
	if err != nil || size == 0 && !on.undeclared() {
		return 0, err
	}
	if s.spillPauses.Load() > 0 {
		request.Spilling = arena.NoSpill
	}
	p, err := d.alloc(on, size, from, request)
	if errors.Is(err, alloc.ErrOutOfMemory) && !errors.Is(err, heap.ErrWouldSpill) {
		d.failures.Inc()
		if failure, ok := errors.AsType[*alloc.OutOfMemoryError](err); ok && s.Monitor != nil {
			failure.Processes = d.processes()
		}
	}
	return p, err
}

// AllocCached is the fast path, which takes none of the service's locks. It serves a request from the default
// pool if the stream is the one that the device used last and its cache has a block. Otherwise it returns 0.
func (s *Service) AllocCached(on Stream, size uint64, tag Tag) (p cuda.DevicePtr) {
	if d, err := s.device(on.Device); err == nil {
		d.keepUp()
		ticket := d.shelves.Ticket()
		if st := d.recent.Load(); st.is(on) {
			if b := st.lease.TryExternal(int64(size), tag); b.Size() > 0 {
				// If handOut fails, the service has closed, and the caller's next call reports that.
				if p, err = s.handOut(b); err == nil {
					d.stock(ticket, b, on, st, nil)
				}
			}
		}
	}
	return p
}

// handOut registers a new buffer so that C can refer to it by address, and returns the address.
func (s *Service) handOut(b heap.Buffer) (cuda.DevicePtr, error) {
	s.finder.Remember(b)
	if s.closed.Load() { // Close may have missed this buffer when it freed C's buffers
		b.Discard()
		return 0, alloc.ErrClosed
	}
	return b.Addr(), nil
}

func (d *device) alloc(on Stream, size uint64, from ID, request arena.Request) (p cuda.DevicePtr, err error) {
	ticket := d.shelves.Ticket()
	if size > blocks.MaxSize {
		return 0, fmt.Errorf("%w: requested %d bytes, but no buffer can have over 1 TiB", alloc.ErrOutOfMemory, size)
	}
	var named *pool
	if from != 0 {
		if named, err = d.pool(from); err != nil {
			return 0, err
		}
	}
	request.N, request.External = int64(size), true
	err = d.onStream(on, true, func(st *stream, u *unannounced) (err error) {
		var source *graphs.Pool // during an unannounced capture, the pool that serves in place of named
		if u != nil {
			if source, err = u.poolFor(named); err != nil {
				return err
			}
		}
		var b heap.Buffer
		err = named.withinLimit(request, func(request arena.Request) error {
			return d.withRetry(func() error {
				return d.withShelves(request, named, func(request arena.Request) (err error) {
					b, err = serve(st.lease, request, named, source)
					return err
				})
			})
		})
		if err != nil || size == 0 {
			return err
		}
		// A buffer at a chosen address stays out of the shelves' table, since a graph may hold it.
		if p, err = d.service.handOut(b); err == nil && u == nil && request.At == 0 && !b.Spilled() {
			d.stock(ticket, b, on, st, named)
		}
		return err
	})
	return p, err
}

func serve(s heap.Stream, request arena.Request, named *pool, source *graphs.Pool) (b heap.Buffer, err error) {
	if request.N == 0 {
		return b, nil
	}
	part, err := s.Route() // asked only once, since it can take a driver call
	switch {
	case err != nil:
	case source != nil:
		b, err = source.Alloc(s, part, request)
	case named == nil:
		b, err = s.AllocateIn(part, nil, request)
	case named.kind == GraphPool:
		b, err = named.graphs.Alloc(s, part, request)
	case named.kind == ScratchPool:
		b, err = named.graphs.AllocLasting(s, request)
	default:
		b, err = s.AllocateIn(part, named.handle.Pool(), request)
	}
	if err != nil {
		return heap.Buffer{}, err
	}
	if part != nil {
		err = part.Use(b)
	} else {
		_, err = b.On(s)
	}
	if err != nil {
		return heap.Buffer{}, errors.Join(err, b.Free())
	}
	return b, nil
}

// withdraw takes the buffer at p out of the shelves' table, so that C cannot free or reuse it without entering
// Go. It fails if C has already freed the buffer.
func (s *Service) withdraw(p cuda.DevicePtr) error {
	if c := s.finder.Near(p); c != nil {
		d := s.devices[c.Pool.Heap().Device.Ordinal]
		live := d.shelves.Withdraw(p)
		if d.keepUp(); !live {
			return errNoBuffer(p)
		}
	}
	return nil
}

func errNoBuffer(p cuda.DevicePtr) error {
	return fmt.Errorf("%w: %#x was never allocated, or has been freed", alloc.ErrUnknownAddress, p)
}

// find returns C's buffer that starts at p, and its device. It also withdraws the buffer from the shelves'
// table.
func (s *Service) find(p cuda.DevicePtr) (heap.Buffer, *device, error) {
	if err := s.withdraw(p); err != nil {
		return heap.Buffer{}, nil, err
	}
	b, err := s.locate(p)
	if err != nil {
		return b, nil, err
	}
	return b, s.devices[b.Heap().Device.Ordinal], nil
}

func (s *Service) locate(p cuda.DevicePtr) (heap.Buffer, error) {
	b := s.finder.Find(p)
	// The finder remembers one cache for each unit of addresses, but plain segments of two caches can share a
	// unit. If that may be why the buffer was not found, ask each heap.
	if c := s.finder.Near(p); b.Size() == 0 && c != nil && c.Whole {
		for d := range s.inUse {
			if found, _ := d.heap.Lookup(p); found.Addr() == p {
				b = found
			}
		}
	}
	if !b.External() {
		return b, errNoBuffer(p)
	}
	return b, nil
}

// Free frees the buffer that starts at p.
func (s *Service) Free(p cuda.DevicePtr, tag Tag) error {
	if p == 0 {
		return nil
	}
	if err := s.withdraw(p); err != nil {
		return err
	}
	return s.free(p, arena.Freeing{OnlyExternal: true, Tag: tag})
}

func (s *Service) free(p cuda.DevicePtr, how arena.Freeing) error {
	if s.finder.FreeFast(p, how) {
		return nil
	}
	b, err := s.locate(p)
	if err == nil && how.Counted {
		err = b.With(func(c *heap.Cache, i blocks.Index) error {
			c.MarkFreeCounted(i)
			return nil
		})
	}
	if err != nil {
		return err
	}
	return b.FreeTagged(how.Tag)
}

// FreeOrLog is Free for a caller that cannot handle an error, such as a destructor. It logs the error.
func (s *Service) FreeOrLog(p cuda.DevicePtr) { report(s.Free(p, 0)) }

// Lookup returns the size and the device of the buffer that starts at p.
func (s *Service) Lookup(p cuda.DevicePtr) (size int64, ordinal cuda.Device, err error) {
	b, d, err := s.find(p)
	if err != nil {
		return 0, 0, err
	}
	return pages.RoundUp(b.Size(), arena.ExternalStep), d.ordinal, nil
}

// Use notes that a stream uses the buffer that starts at p.
func (s *Service) Use(p cuda.DevicePtr, on Stream) error {
	d, err := s.open(on.Device)
	if err != nil {
		return err
	}
	b, _, err := s.find(p)
	if err != nil && !s.Standalone() { // the Go program may have allocated the buffer
		b, err = d.heap.Lookup(p)
	}
	if err != nil {
		return err
	}
	pool := b.Pool()
	return d.onStream(on, b.Undeclared(), func(st *stream, _ *unannounced) error {
		if pool.Kind == snapshot.GraphPool && pool.Role != heap.CallerOrdered && b.External() && (st.fleeting || pool.Heap() != d.heap) {
			return errUnseenByLaunches // the pool's next launch could not wait for this stream
		}
		return b.Use(st.lease)
	})
}
