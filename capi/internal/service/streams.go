//go:build linux

package service

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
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
)

// raw gives the legacy stream, which has two handles, one.
func (s Stream) raw() cuda.Stream { return max(s.Handle, cuda.StreamLegacy) }

// A stream is one that its device's allocator knows.
type stream struct {
	raw   cuda.Stream
	lease alloc.Stream
	// lent marks a Go program's lease, which that releases.
	lent bool
	// forCapture marks a fleeting stream, which is adopted only during captures.
	forCapture bool
}

func (d *device) isRecent(on Stream) bool {
	return d.recent != nil && d.recent.raw == on.raw() && on.Flags <= Announced
}

// reach returns the allocator's stream, or nil if it takes a stand-in.
func (d *device) reach(on Stream) (*stream, error) {
	if d.isRecent(on) {
		return d.recent, nil
	}
	raw := on.raw()
	switch {
	case on.Flags > Announced|Fleeting:
		return nil, fmt.Errorf("%w: unknown stream flags %#x", alloc.ErrInvalid, on.Flags)
	case raw == cuda.StreamPerThread:
		return nil, fmt.Errorf("%w: the per-thread default stream, whose handle means another stream on each thread", alloc.ErrUnsupported)
	case on.Flags&Fleeting == 0 || raw == cuda.StreamLegacy:
		st, err := d.adopt(on)
		if err == nil {
			st.forCapture, d.recent = false, st
		}
		return st, err
	}
	// A stream cannot be destroyed in the middle of a capture.
	switch capturing, err := d.capturing(raw); {
	case !capturing:
		return nil, err
	case len(d.captures) == 0:
		return nil, alloc.ErrForeignCapture
	}
	return d.adopt(on)
}

func (d *device) capturing(raw cuda.Stream) (bool, error) {
	var status cuda.CaptureStatus
	err := d.Do(func() (err error) {
		status, err = d.Driver().StreamIsCapturing(raw)
		return err
	})
	return status != cuda.CaptureNone, err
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
	lease, err := d.Adopt(raw, options...)
	if errors.Is(err, alloc.ErrBusy) {
		return nil, fmt.Errorf("%w; if Go has leased it, pass the lease to Interface.Lend", err)
	} else if err != nil {
		return nil, err
	}
	d.streams[raw] = &stream{raw: raw, lease: lease, forCapture: on.Flags&Fleeting != 0 && raw != cuda.StreamLegacy}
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
		d.streams[on.Handle], d.recent = &stream{raw: on.Handle, lease: lease, lent: true}, nil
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
		// Others may go on using a fleeting stream.
		forget := s.retireStandIn
		if on.Flags&Fleeting != 0 {
			forget = s.unpark
		} else if st := d.streams[on.raw()]; st != nil {
			if err := d.retire(st); err != nil {
				return err
			}
		}
		var errs []error
		for _, home := range s.devicesInUse() {
			if in := home.standIns[streamKey{d, on.raw()}]; in != nil {
				errs = append(errs, forget(in))
			}
		}
		return errors.Join(errs...)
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
