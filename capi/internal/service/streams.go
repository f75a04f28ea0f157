//go:build linux

package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/stream/lease"
)

// Stream is a gpumem_stream.
type Stream struct {
	Handle cuda.Stream
	Device cuda.Device
	Flags  StreamFlags
	// AsksBeforeSpill is kept apart from Flags, since it describes the call and not the stream.
	AsksBeforeSpill bool
}

// StreamFlags are the GPUMEM_STREAM constants.
type StreamFlags uint32

// The flags, as in gpumem.h.
const (
	Announced StreamFlags = 1 << iota
	Fleeting
	UndeclaredUses
	allFlags = Announced | Fleeting | UndeclaredUses
)

// raw returns the stream's handle. The legacy stream has two, 0 and cuda.StreamLegacy, and raw returns the
// second for both.
func (s Stream) raw() cuda.Stream { return max(s.Handle, cuda.StreamLegacy) }

func (s Stream) undeclared() bool { return s.Flags&UndeclaredUses != 0 }

func (s Stream) fleeting() bool {
	return s.Flags&Fleeting != 0 && s.raw() != cuda.StreamLegacy || s.Handle == cuda.StreamPerThread
}

// A stream is a CUDA stream that the device's allocator has leased or adopted.
type stream struct {
	raw        cuda.Stream
	lease      heap.Stream
	undeclared bool
	// lent is set if a Go program holds the lease. The program releases the lease, and the service must not.
	lent bool

	// The fields below are for fleeting streams. An anonymous stream was first seen while it was capturing, when
	// the driver would not give its id. It lasts only as long as that capture.
	fleeting, anonymous bool
	id                  uint64 // the driver's id of the stream
	lastVisit           uint64
	visitors            atomic.Int32
}

// is reports whether st is the stream that a call names. st is either nil or a stream that is not fleeting.
func (st *stream) is(on Stream) bool {
	return st != nil && st.raw == on.raw() && st.undeclared == on.undeclared() && on.Flags&^allFlags == 0 && !on.fleeting()
}

// onStream finds the stream that a call names, and runs f on it with no lock held.
//
// A stream with undeclared uses may turn out to be in a capture that nobody announced. If mayJoin is set,
// onStream then runs f with that capture as its second argument.
func (d *device) onStream(on Stream, mayJoin bool, f func(*stream, *unannounced) error) (err error) {
	st := d.recent.Load()
	if !st.is(on) {
		err = d.locked(func() (err error) {
			st, err = d.visit(on)
			return err
		})
	}
	if err == nil {
		err = f(st, nil)
		st.leave()
	}
	if !mayJoin || !on.undeclared() || !errors.Is(err, alloc.ErrForeignCapture) {
		return err
	}
	var u *unannounced
	err = d.locked(func() (err error) {
		st, u, err = d.joinUnannounced(on)
		return err
	})
	if err != nil {
		return err
	}
	return f(st, u)
}

// visit returns the stream that a call names, and adopts it if it is new. The caller holds d.mu, and must call
// [stream.leave] when it is done with the stream.
func (d *device) visit(on Stream) (*stream, error) {
	switch {
	case on.Flags&^allFlags != 0:
		return nil, fmt.Errorf("%w: unknown stream flags %#x", alloc.ErrInvalid, on.Flags)
	case on.Handle == cuda.StreamPerThread && !on.undeclared():
		return nil, fmt.Errorf("%w: the per-thread default stream, whose handle means another stream on each thread", alloc.ErrUnsupported)
	case on.fleeting():
		return d.visitFleeting(on)
	}
	st, err := d.adopt(on)
	if err != nil {
		return nil, err
	}
	// Two libraries disagree on whether this stream has undeclared uses. They must not share a cache, so the
	// second library's calls treat the stream as fleeting.
	if st.undeclared != on.undeclared() {
		return d.visitFleeting(on)
	}
	d.recent.Store(st)
	return st, nil
}

const unseen = "a stream whose work gpumem cannot follow: one that is fleeting, is of another device, or has undeclared uses only in some calls"

// lasting returns the lease of a stream that the allocator may use at any time, as elastic buffers and scratch
// pools need. If the stream is fleeting or belongs to another device, it returns the error unfit.
func (d *device) lasting(on Stream, unfit error) (lease heap.Stream, err error) {
	if on.Device != d.ordinal {
		return lease, unfit
	}
	err = d.locked(func() error {
		st := d.streams[on.raw()]
		// A library may name PyTorch's stream without PyTorch's flag for undeclared uses. It then gets PyTorch's
		// lease, where visit would treat the stream as fleeting.
		if st == nil || !st.undeclared || on.Flags&^Announced != 0 {
			if st, err = d.visit(on); err != nil {
				return err
			}
			st.leave()
		}
		if lease = st.lease; st.fleeting {
			return unfit
		}
		return nil
	})
	return lease, err
}

func (d *device) adopt(on Stream) (*stream, error) {
	raw := on.raw()
	if st := d.streams[raw]; st != nil {
		return st, nil
	}
	adopted, err := d.heap.Adopt(raw, lease.Options{Undeclared: on.undeclared()}, on.Flags&Announced != 0 || raw == cuda.StreamLegacy)
	if errors.Is(err, alloc.ErrBusy) && !d.service.Standalone() {
		return nil, fmt.Errorf("%w; if Go has leased it, pass the lease to Interface.Lend", err)
	} else if err != nil {
		return nil, err
	}
	d.streams[raw] = &stream{raw: raw, lease: adopted, undeclared: on.undeclared()}
	return d.streams[raw], nil
}

// CreateStream makes a stream.
func (s *Service) CreateStream(ordinal cuda.Device) (Stream, error) {
	d, err := s.open(ordinal)
	if err != nil {
		return Stream{}, err
	}
	// If a Go program has set Config.MaxStreams, Lease may wait. C has no context to cancel that, hence the
	// timeout.
	ctx, cancel := context.WithTimeoutCause(context.Background(), time.Second, fmt.Errorf("%w: all the streams that the allocator may have are in use", alloc.ErrBusy))
	defer cancel()
	leased, err := d.heap.Lease(ctx, lease.Options{})
	if err != nil {
		return Stream{}, err
	}
	raw, err := d.enter(leased, false)
	if err != nil {
		return Stream{}, errors.Join(err, leased.Release())
	}
	return Stream{Handle: raw, Device: ordinal, Flags: Announced}, nil
}

// enter puts a leased stream in the table, and returns its handle.
func (d *device) enter(leased heap.Stream, lent bool) (cuda.Stream, error) {
	line := leased.Entry().Line
	return line.Raw, d.locked(func() error {
		d.streams[line.Raw] = &stream{raw: line.Raw, lease: leased, lent: lent, undeclared: line.Undeclared}
		d.recent.Store(nil)
		return nil
	})
}

// Lend lets C name a stream that Go has leased, and returns its handle.
func (s *Service) Lend(leased alloc.Stream) (cuda.Stream, error) {
	d, err := s.owner(heap.Stream(leased))
	if err != nil {
		return 0, err
	}
	return d.enter(heap.Stream(leased), true)
}

// TakeBack undoes Lend.
func (s *Service) TakeBack(leased alloc.Stream) error {
	d, err := s.owner(heap.Stream(leased))
	if err != nil {
		return err
	}
	return s.RetireStream(Stream{Handle: heap.Stream(leased).Entry().Line.Raw, Device: d.ordinal})
}

func (s *Service) owner(leased heap.Stream) (*device, error) {
	for d := range s.inUse {
		if d.heap == leased.Heap() {
			return d, leased.Check()
		}
	}
	return nil, cmp.Or(leased.Check(), alloc.ErrOtherAllocator)
}

// RetireStream forgets a stream. It ignores a stream that no call has named.
func (s *Service) RetireStream(on Stream) error {
	return s.ifInUse(on.Device, func(d *device) error {
		st := d.streams[on.raw()]
		// Visiting a fleeting stream records an event after its work so far, which lets other streams reuse its freed
		// memory.
		if on.fleeting() || d.fleeting[fleetingKey{raw: on.raw()}] != nil {
			visited, err := d.visitFleeting(on)
			if visited.leave(); err != nil && !errors.Is(err, alloc.ErrForeignCapture) {
				return err
			}
		}
		if st == nil || on.fleeting() { // others may go on using a fleeting stream
			return nil
		}
		return d.retire(st)
	})
}

func (d *device) retire(st *stream) error {
	d.shelves.Reset() // the driver may reuse the handle, which is part of a shelf's key
	if !st.lent {
		if err := st.lease.Release(); err != nil {
			return err
		}
	}
	delete(d.streams, st.raw)
	d.recent.Store(nil)
	return nil
}

// AddPeer lets another device reach this one's buffers.
func (s *Service) AddPeer(ordinal, peer cuda.Device) error {
	d, err := s.open(ordinal)
	if err != nil {
		return err
	}
	d.catchUp() // a capture that is open on the peer may now hold these buffers
	return d.AddPeer(peer)
}

// Synchronize waits for all of a device's work, because the caller has asked for that.
func (s *Service) Synchronize(ordinal cuda.Device) error {
	d, err := s.open(ordinal)
	if err != nil {
		return err
	}
	d.takeBackReachable() // the wait makes memory reusable only if the core already knows of its free
	return d.heap.Device.Synchronize()
}
