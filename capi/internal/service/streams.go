//go:build linux

package service

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
)

// Stream is a gpumem_stream.
type Stream struct {
	Handle cuda.Stream
	Device cuda.Device
	Flags  StreamFlags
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
	lease      alloc.Stream
	undeclared bool
	// lent marks a Go program's lease, which that releases.
	lent bool

	// The rest is for a fleeting stream. An anonymous one was first named while it was
	// capturing, and lasts only as long as captures are open.
	fleeting, anonymous bool
	id                  uint64 // the driver's
	lastVisit           uint64
	visitors            atomic.Int32
}

func (d *device) isRecent(on Stream) bool {
	return d.recent != nil && d.recent.raw == on.raw() && on.Flags&^Announced == d.recentFlags
}

// visit returns the allocator's stream for a call, which must end with [stream.leave].
func (d *device) visit(on Stream) (*stream, error) {
	switch {
	case d.isRecent(on):
		return d.recent, nil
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
	d.recent, d.recentFlags = st, on.Flags&^Announced
	return st, nil
}

// lasting returns a stream that the allocator can follow at any time, as elastic buffers and
// scratch pools need. Otherwise it returns unfit.
func (d *device) lasting(on Stream, unfit error) (alloc.Stream, error) {
	if on.Device != d.ordinal {
		return alloc.Stream{}, unfit
	}
	st, err := d.visit(on)
	if err != nil {
		return alloc.Stream{}, err
	}
	if st.leave(); st.fleeting {
		return alloc.Stream{}, unfit
	}
	return st.lease, nil
}

func (d *device) adopt(on Stream) (*stream, error) {
	raw := on.raw()
	if st := d.streams[raw]; st != nil {
		return st, nil
	}
	var options []alloc.StreamOption
	if on.Flags&Announced != 0 || raw == cuda.StreamLegacy {
		options = append(options, alloc.NeverCaptured())
	}
	if on.undeclared() {
		options = append(options, alloc.UndeclaredUses())
	}
	lease, err := d.Adopt(raw, options...)
	if errors.Is(err, alloc.ErrBusy) {
		return nil, fmt.Errorf("%w; if Go has leased it, pass the lease to Interface.Lend", err)
	} else if err != nil {
		return nil, err
	}
	d.streams[raw] = &stream{raw: raw, lease: lease, undeclared: on.undeclared()}
	return d.streams[raw], nil
}

// lease returns one of the allocator's own streams.
func (d *device) lease() (lease alloc.Stream, raw cuda.Stream, err error) {
	// A Go program's Config.MaxStreams could make this wait, with mu held.
	ctx, cancel := context.WithTimeoutCause(context.Background(), time.Second, fmt.Errorf("%w: Config.MaxStreams are leased", alloc.ErrBusy))
	defer cancel()
	if lease, err = d.Stream(ctx); err == nil {
		raw, err = handleOf(lease)
	}
	return lease, raw, err
}

func handleOf(lease alloc.Stream) (raw cuda.Stream, err error) {
	err = lease.Do(func(s cuda.Stream) error {
		raw = s
		return nil
	})
	return raw, err
}

// CreateStream makes a stream.
func (s *Service) CreateStream(ordinal cuda.Device) (made Stream, err error) {
	err = s.onDevice(ordinal, func(d *device) error {
		lease, raw, err := d.lease()
		if err == nil {
			d.streams[raw], made = &stream{raw: raw, lease: lease}, Stream{raw, ordinal, Announced}
		}
		return err
	})
	return made, err
}

// Lend lets C name a stream that Go has leased, and returns its handle.
func (s *Service) Lend(lease alloc.Stream) (cuda.Stream, error) {
	on, err := s.identify(lease)
	if err != nil {
		return 0, err
	}
	return on.Handle, s.onDevice(on.Device, func(d *device) error {
		d.streams[on.Handle], d.recent = &stream{raw: on.Handle, lease: lease, lent: true, undeclared: heap.Stream(lease).Entry().Line.Undeclared}, nil
		return nil
	})
}

// TakeBack undoes Lend.
func (s *Service) TakeBack(lease alloc.Stream) error {
	on, err := s.identify(lease)
	if err != nil {
		return err
	}
	return s.RetireStream(on)
}

func (s *Service) identify(lease alloc.Stream) (on Stream, err error) {
	if on.Handle, err = handleOf(lease); err != nil {
		return Stream{}, err
	}
	err = s.locked(func() error {
		for _, d := range s.devicesInUse() {
			if d.Allocator == lease.Allocator() {
				on.Device = d.ordinal
				return nil
			}
		}
		return alloc.ErrOtherAllocator
	})
	return on, err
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
	if !st.lent {
		if err := st.lease.Release(); err != nil {
			return err
		}
	}
	delete(d.streams, st.raw)
	d.recent = nil
	return nil
}

// AddPeer lets another device reach this one's buffers.
func (s *Service) AddPeer(ordinal, peer cuda.Device) error {
	return s.onDevice(ordinal, func(d *device) error { return d.AddPeer(peer) })
}

// Synchronize waits for a device at the caller's wish.
func (s *Service) Synchronize(ordinal cuda.Device) error {
	d, err := s.open(ordinal)
	if err != nil {
		return err
	}
	return d.heap.Device.Synchronize()
}
