//go:build linux

package service

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/snapshot"
)

const (
	// sizeStep keeps buffers at the alignment that cudaMalloc's callers rely on.
	sizeStep = 512
	// maxSize is the largest buffer that package alloc serves.
	maxSize = 1 << 40
)

// A buffer is what C has allocated and not freed.
type buffer struct {
	alloc.Buffer
	requested int64
	device    *device
	pool      *pool // nil for the default pool
	rare      *rare // nil for most buffers
}

type rare struct {
	multiStream bool
	elastic     bool
	token       string // by which other processes ask for it
}

func (b *buffer) makeRare() *rare {
	if b.rare == nil {
		b.rare = &rare{}
	}
	return b.rare
}

// A request is an allocation with its numbers looked up.
type request struct {
	buffer
	stream *stream
	work   *work // set if the buffer is a part of that
	// source is the pool that serves it in place of the one that was named, or nil.
	source *capture.Pool
}

// Alloc returns the address of a new buffer.
func (s *Service) Alloc(on Stream, size uint64, from ID, tag Tag) (cuda.DevicePtr, error) {
	if from == 0 {
		if p := s.AllocCached(on, size, tag); p != 0 {
			return p, nil
		}
	}
	var r request
	if err := s.prepare(&r, on, size, from); err != nil {
		return 0, err
	}
	defer func() { r.stream.leave() }()
	if size == 0 {
		return 0, nil
	}
	p, err := r.serve()
	if err != nil {
		p, err = s.retry(&r, on, err)
	}
	return s.finish(&r, p, tag, err)
}

// AllocCached serves the usual request in one turn of mu: from the default pool, on the device's
// latest stream, with a cached block. Otherwise it returns 0.
func (s *Service) AllocCached(on Stream, size uint64, tag Tag) cuda.DevicePtr {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.catchUp() != nil || size-1 >= maxSize || uint(on.Device) >= uint(len(s.devices)) || s.devices[on.Device] == nil {
		return 0
	}
	d := s.devices[on.Device]
	if !d.isRecent(on) || len(d.works) > 0 {
		return 0
	}
	cached, p, ok := d.recent.lease.TryAlloc(roundSize(int64(size)))
	if ok {
		s.add(p, &buffer{Buffer: cached, requested: int64(size), device: d}, tag)
	}
	return p
}

func roundSize(size int64) int64 { return (size + sizeStep - 1) &^ (sizeStep - 1) }

func (s *Service) prepare(r *request, on Stream, size uint64, from ID) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.catchUp(); err != nil {
		return err
	}
	if r.device, err = s.device(on.Device); err != nil || size == 0 && !on.undeclared() {
		return err
	}
	d := r.device
	if size > maxSize {
		d.counts.Failures++
		return fmt.Errorf("%w: requested %d bytes, but no buffer can have over 1 TiB", alloc.ErrOutOfMemory, size)
	}
	r.requested = int64(size)
	if from != 0 {
		if r.pool, err = s.poolOn(d, from); err != nil {
			return err
		}
	}
	if r.stream, err = d.visit(on); errors.Is(err, alloc.ErrForeignCapture) && on.undeclared() {
		r.source, r.stream, err = s.joinUnannounced(d, on)
	}
	if err != nil {
		return err
	}
	if len(d.works) > 0 && r.source == nil {
		r.work = d.workFor(r.stream.lease, r.pool)
	}
	if err = r.pool.admit(roundSize(r.requested)); err != nil {
		d.counts.Failures++
		r.stream.leave()
	}
	return err
}

// serve may wait for the device, so it runs without mu.
func (r *request) serve() (p cuda.DevicePtr, err error) {
	size, lease := roundSize(r.requested), r.stream.lease
	switch {
	case r.source != nil:
		r.Buffer, err = r.source.Alloc(lease, size)
	case r.pool != nil && r.work != nil:
		r.Buffer, err = r.work.AllocLasting(size)
	case r.pool != nil && r.pool.kind == ScratchPool:
		err = fmt.Errorf("%w: pool %q serves only the work of graph_record and lend, on their stream", alloc.ErrInvalid, r.pool.name)
	case r.pool != nil:
		r.Buffer, err = r.pool.Alloc(lease, size)
	default:
		r.Buffer, err = lease.Alloc(size)
	}
	if err != nil {
		return 0, err
	}
	if p, err = r.On(lease); err != nil {
		return 0, errors.Join(err, r.Free())
	}
	return p, nil
}

// retry serves a request again if we can remove the cause of its failure.
func (s *Service) retry(r *request, on Stream, failure error) (cuda.DevicePtr, error) {
	switch {
	case errors.Is(failure, alloc.ErrForeignCapture) && on.undeclared():
		err := s.locked(func() (err error) {
			r.stream.leave()
			r.source, r.stream, err = s.joinUnannounced(r.device, on)
			if err == nil && !on.fleeting() { // the allocator can ask this stream itself
				r.device.endUnannounced(on.raw())
			}
			return err
		})
		if err != nil {
			return 0, err
		}
	case !errors.Is(failure, alloc.ErrOutOfMemory):
		return 0, failure
	case r.pool != nil && r.pool.liveLimit.Load() > 0:
		// Its live bytes are within their limit, so the pool may have the pages that they need.
		s.caughtUp()
		report(r.pool.SetLimit(0))
		defer func() { report(r.pool.boundGrowth()) }()
	case !s.caughtUp():
		return 0, failure
	}
	return r.serve()
}

func (s *Service) finish(r *request, p cuda.DevicePtr, tag Tag, failure error) (cuda.DevicePtr, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	d := r.device
	r.pool.count(-roundSize(r.requested)) // add counts it again
	if failure == nil && s.closed {
		failure = errors.Join(alloc.ErrClosed, r.Free())
	}
	if failure != nil {
		if errors.Is(failure, alloc.ErrOutOfMemory) {
			d.counts.Failures++
			s.note(d, note{snapshot.OutOfMemory, 0, r.requested, tag})
		}
		return 0, failure
	}
	if r.work != nil {
		r.work.add(p, &r.buffer)
	}
	if r.pool == nil && r.source == nil && len(d.captures) > 0 {
		r.pool = d.capturePool(r.stream.lease)
	}
	s.add(p, &r.buffer, tag)
	return p, nil
}

func (s *Service) add(p cuda.DevicePtr, b *buffer, tag Tag) {
	s.buffers[p] = *b
	if b.pool != nil {
		b.pool.live[p] = struct{}{}
		b.pool.count(b.Size())
	}
	b.device.counts.add(b.Size(), b.requested)
	s.note(b.device, note{snapshot.Alloc, p, b.requested, tag})
}

// Free frees the buffer that starts at p.
func (s *Service) Free(p cuda.DevicePtr, tag Tag) error {
	return s.locked(func() error {
		if p == 0 {
			return nil
		}
		defer s.updateQueue()
		return s.free(p, tag)
	})
}

// FreeOrLog is Free for a caller that takes no error.
func (s *Service) FreeOrLog(p cuda.DevicePtr) { report(s.Free(p, 0)) }

func errNoBuffer(p cuda.DevicePtr) error {
	return fmt.Errorf("%w: %#x was not returned by alloc, or has been freed", alloc.ErrUnknownAddress, p)
}

func (s *Service) free(p cuda.DevicePtr, tag Tag) error {
	b, live := s.buffers[p]
	if !live {
		return errNoBuffer(p)
	}
	delete(s.buffers, p)
	for _, w := range b.device.works {
		delete(w.buffers, p)
	}
	if !b.isElastic() {
		b.device.counts.remove(b.Size(), b.requested)
		b.pool.count(-b.Size())
	}
	if b.pool != nil {
		delete(b.pool.live, p)
		b.pool.forgetIfDone()
	}
	if b.rare != nil {
		if b.rare.multiStream {
			s.multiStream--
		}
		s.exports.withdraw(b.rare.token)
	}
	s.note(b.device, note{snapshot.Free, p, b.requested, tag})
	return b.Free()
}

// Lookup returns the size and the device of the buffer that starts at p.
func (s *Service) Lookup(p cuda.DevicePtr) (size int64, ordinal cuda.Device, err error) {
	err = s.locked(func() error {
		b, live := s.buffers[p]
		if !live {
			return errNoBuffer(p)
		}
		size, ordinal = b.Size(), b.device.ordinal
		return nil
	})
	return size, ordinal, err
}

// Use notes that a stream uses the buffer that starts at p.
func (s *Service) Use(p cuda.DevicePtr, on Stream) error {
	return s.onDevice(on.Device, func(d *device) (err error) {
		b, live := s.buffers[p]
		if !live && s.driver != nil {
			return errNoBuffer(p)
		}
		if !live { // it may be the Go program's
			if b.Buffer, err = d.Lookup(p); err != nil {
				return err
			}
		}
		st, err := d.visit(on)
		if errors.Is(err, alloc.ErrForeignCapture) && on.undeclared() && heap.Buffer(b.Buffer).Undeclared() {
			_, st, err = s.joinUnannounced(d, on)
		}
		if err != nil {
			return err
		}
		defer st.leave()
		if b.pool != nil && b.pool.kind == ScratchPool && (st.fleeting || d != b.device) { // the next launch could not wait for it
			return errUnseenByLaunches
		}
		if err := heap.Buffer(b.Buffer).Use(heap.Stream(st.lease)); err != nil || !live {
			return err
		}
		if r := b.makeRare(); !r.multiStream {
			r.multiStream = true
			s.multiStream++
		}
		s.buffers[p] = b
		s.updateQueue()
		return nil
	})
}
