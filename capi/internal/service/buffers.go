//go:build linux

package service

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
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
	standIns    []*standIn // of the streams that use it and that its allocator cannot see
	multiStream bool
	elastic     bool
	// afterWait is set if it may be in use on a stream that has no stand-in either.
	afterWait bool
	token     string // by which other processes ask for it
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
	lease   alloc.Stream
	standIn *standIn // set if lease is that stand-in's
	work    *work    // set if the buffer is a part of that
	retried bool
}

// Alloc returns the address of a new buffer.
func (s *Service) Alloc(on Stream, size uint64, from ID, tag Tag) (cuda.DevicePtr, error) {
	if from == 0 && size-1 < maxSize {
		if p := s.hit(on, int64(size), tag); p != 0 {
			return p, nil
		}
	}
	var r request
	if err := s.prepare(&r, on, size, from); err != nil || size == 0 {
		return 0, err
	}
	p, err := r.serve()
	if err != nil {
		p, err = s.retry(&r, err)
	}
	return s.finish(&r, p, tag, err)
}

// hit serves the usual request in one turn of mu: from the default pool, on the device's
// latest stream, with a cached block. Otherwise it returns 0.
func (s *Service) hit(on Stream, size int64, tag Tag) cuda.DevicePtr {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.catchUp() != nil || uint(on.Device) >= uint(len(s.devices)) || s.devices[on.Device] == nil {
		return 0
	}
	d := s.devices[on.Device]
	if !d.isRecent(on) || len(d.works) > 0 {
		return 0
	}
	cached, p, ok := d.recent.lease.TryAlloc(roundSize(size))
	if ok {
		s.add(p, &buffer{Buffer: cached, requested: size, device: d}, tag)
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
	if r.device, err = s.device(on.Device); err != nil || size == 0 {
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
	st, err := d.reach(on)
	switch {
	case err != nil:
		return err
	case st == nil:
		if r.standIn, err = s.meet(d, on); err != nil {
			return err
		}
		r.lease, r.makeRare().standIns = r.standIn.lease, []*standIn{r.standIn}
		r.standIn.buffers++
	default:
		r.lease = st.lease
		if len(d.works) > 0 {
			r.work = d.workFor(r.lease, r.pool)
		}
		if on.Flags&Fleeting != 0 && r.pool != nil && !r.pool.captured {
			r.makeRare().afterWait = true
		}
	}
	return nil
}

// serve may wait for the device, so it runs without mu.
func (r *request) serve() (p cuda.DevicePtr, err error) {
	size := roundSize(r.requested)
	switch {
	case r.pool != nil && r.work != nil:
		r.Buffer, err = r.work.AllocLasting(size)
	case r.pool != nil && r.pool.kind == ScratchPool:
		err = fmt.Errorf("%w: pool %q serves only the work of graph_record and lend, on their stream", alloc.ErrInvalid, r.pool.name)
	case r.pool != nil:
		r.Buffer, err = r.pool.Alloc(r.lease, size)
	default:
		r.Buffer, err = r.lease.Alloc(size)
	}
	if err != nil {
		return 0, err
	}
	if p, err = r.On(r.lease); err == nil && r.standIn != nil {
		err = r.standIn.lead()
	}
	if err != nil {
		return 0, errors.Join(err, r.Free())
	}
	return p, nil
}

// retry serves a request again if memory ran out while we kept some from the allocator.
func (s *Service) retry(r *request, failure error) (cuda.DevicePtr, error) {
	if !errors.Is(failure, alloc.ErrOutOfMemory) {
		return 0, failure
	}
	behind := s.queue.waiting() || s.anyFinished.Load()
	waited, err := s.settle(r.device)
	if err != nil || !behind && !waited {
		return 0, errors.Join(failure, err)
	}
	r.retried = true
	return r.serve()
}

func (s *Service) finish(r *request, p cuda.DevicePtr, tag Tag, failure error) (cuda.DevicePtr, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	d := r.device
	if r.retried {
		d.counts.Retries++
	}
	if failure == nil && s.closed {
		failure = errors.Join(alloc.ErrClosed, r.Free())
	}
	if failure != nil {
		if r.standIn != nil {
			r.standIn.buffers--
		}
		if errors.Is(failure, alloc.ErrOutOfMemory) {
			d.counts.Failures++
			s.note(d, note{snapshot.OutOfMemory, 0, r.requested, tag})
		}
		return 0, failure
	}
	if r.work != nil {
		r.work.add(p, &r.buffer)
	}
	if r.pool == nil && len(d.captures) > 0 {
		r.pool = d.capturePool(r.lease)
	}
	s.add(p, &r.buffer, tag)
	return p, nil
}

func (s *Service) add(p cuda.DevicePtr, b *buffer, tag Tag) {
	s.buffers[p] = *b
	if b.pool != nil {
		b.pool.live[p] = struct{}{}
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
	if b.rare != nil || b.pool.outlived() {
		return s.park(p, b, tag)
	}
	return s.release(p, &b, tag)
}

// release gives a freed buffer to its allocator.
func (s *Service) release(p cuda.DevicePtr, b *buffer, tag Tag) error {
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
		var st *stream
		if !live || d == b.device {
			if st, err = d.reach(on); err != nil {
				return err
			}
		}
		switch {
		case !live && (st == nil || s.driver != nil):
			return errNoBuffer(p)
		case !live: // it may be the Go program's
			if b.Buffer, err = d.Lookup(p); err == nil {
				_, err = b.On(st.lease)
			}
			return err
		case st != nil:
			_, err = b.On(st.lease)
		case b.pool != nil && b.pool.kind == ScratchPool: // the next launch could not wait for it
			return errUnseenByLaunches
		default:
			err = s.useThroughStandIn(&b, on)
		}
		if r := b.makeRare(); !r.multiStream {
			r.multiStream = true
			s.multiStream++
		}
		s.buffers[p] = b
		s.updateQueue()
		return err
	})
}

func (s *Service) useThroughStandIn(b *buffer, on Stream) error {
	in, err := s.meet(b.device, on)
	if err != nil || slices.Contains(b.makeRare().standIns, in) {
		return err
	}
	if _, err := b.On(in.lease); err != nil {
		return err
	}
	b.rare.standIns = append(b.rare.standIns, in)
	in.buffers++
	return in.lead()
}
