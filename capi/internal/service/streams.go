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
	// AsksBeforeSpill is the one flag that is about the call, and not the stream.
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

// raw gives the legacy stream, which has two handles, one.
func (s Stream) raw() cuda.Stream { return max(s.Handle, cuda.StreamLegacy) }

func (s Stream) undeclared() bool { return s.Flags&UndeclaredUses != 0 }

func (s Stream) fleeting() bool {
	return s.Flags&Fleeting != 0 && s.raw() != cuda.StreamLegacy || s.Handle == cuda.StreamPerThread
}

// A stream is one that its device's allocator knows.
type stream struct {
	raw        cuda.Stream
	lease      heap.Stream
	undeclared bool
	// lent marks a Go program's lease, which that releases.
	lent bool

	// The rest is for a fleeting stream. An anonymous one was first named while it was
	// capturing, and lasts only as long as that capture.
	fleeting, anonymous bool
	id                  uint64 // the driver's
	lastVisit           uint64
	visitors            atomic.Int32
}

// is reports whether a lasting stream, which may be nil, is the one that a call names.
func (st *stream) is(on Stream) bool {
	return st != nil && st.raw == on.raw() && st.undeclared == on.undeclared() && on.Flags&^allFlags == 0 && !on.fleeting()
}

// onStream runs f, with no lock, on the allocator's stream for a call. If mayJoin, and a stream with
// undeclared uses turns out to be in a capture that nobody announced, f is given that capture too.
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

// visit returns the allocator's stream for a call, which must end with [stream.leave].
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
	if st.undeclared != on.undeclared() { // two libraries with different rules must not share a cache
		return d.visitFleeting(on)
	}
	d.recent.Store(st)
	return st, nil
}

const unseen = "a stream whose work gpumem cannot follow: one that is fleeting, is of another device, or has undeclared uses only in some calls"

// lasting returns a stream that the allocator can follow at any time, as elastic buffers and
// scratch pools need. Otherwise it returns unfit.
func (d *device) lasting(on Stream, unfit error) (lease heap.Stream, err error) {
	if on.Device != d.ordinal {
		return lease, unfit
	}
	err = d.locked(func() error {
		st := d.streams[on.raw()]
		if st == nil || !st.undeclared || on.Flags&^Announced != 0 { // a library may share PyTorch's stream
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
	// A Go program's Config.MaxStreams could make this wait, and C has no context to end that.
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

// RetireStream forgets a stream. One that was never named is ignored.
func (s *Service) RetireStream(on Stream) error {
	return s.ifInUse(on.Device, func(d *device) error {
		st := d.streams[on.raw()]
		if on.fleeting() || d.fleeting[fleetingKey{raw: on.raw()}] != nil { // a visit seals its work so far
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
	d.shelves.Reset() // its handle may come to mean another stream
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

// Synchronize waits for a device at the caller's wish.
func (s *Service) Synchronize(ordinal cuda.Device) error {
	d, err := s.open(ordinal)
	if err != nil {
		return err
	}
	d.takeBackReachable() // the wait counts only for what the core has been told of
	return d.heap.Device.Synchronize()
}
