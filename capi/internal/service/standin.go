//go:build linux

package service

import (
	"errors"
	"sync"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
)

// A standIn is an empty stream that takes the place, in an allocator's books, of
// one that the allocator must not touch: a fleeting stream, or another device's.
// Before a buffer is freed, the stand-in is made to wait for the real stream. Until
// that can be done, the buffer is parked.
type standIn struct {
	streamKey // the real stream
	home      *device
	lease     alloc.Stream
	raw       cuda.Stream // of lease
	fleeting  bool
	retired   bool // the real stream's last work has been followed
	buffers   int  // live or parked ones that refer to it
	parked    []*parkedBuffer

	eventsMu sync.Mutex // keeps a record and its wait together
	// An event must be of the context whose stream records it.
	realEvent, ownEvent cuda.Event
}

type streamKey struct {
	owner  *device
	handle cuda.Stream
}

// A parkedBuffer has been freed by C, and is still live to its allocator.
type parkedBuffer struct {
	buffer
	address cuda.DevicePtr
	tag     Tag
	waits   int // the stand-ins, and the wait for the device, that are still to come
}

// meet returns a stream's stand-in on a device. The caller has named the stream,
// so it exists now, and the buffers that were parked for it can go.
func (s *Service) meet(home *device, on Stream) (*standIn, error) {
	key := streamKey{s.devices[on.Device], on.raw()}
	in := home.standIns[key]
	if in == nil {
		lease, raw, err := home.lease()
		if err != nil {
			return nil, err
		}
		in = &standIn{streamKey: key, home: home, lease: lease, raw: raw}
		if err := errors.Join(key.owner.newEvent(&in.realEvent), home.newEvent(&in.ownEvent)); err != nil {
			return nil, errors.Join(err, in.close())
		}
		home.standIns[key] = in
	}
	in.fleeting = in.fleeting || on.Flags&Fleeting != 0
	return in, s.unpark(in)
}

func (d *device) newEvent(event *cuda.Event) error {
	return d.Do(func() (err error) {
		*event, err = d.Driver().EventCreate(cuda.EventDisableTiming)
		return err
	})
}

func (d *device) destroyEvent(event cuda.Event) error {
	if event == 0 {
		return nil
	}
	return d.Do(func() error { return d.Driver().EventDestroy(event) })
}

func (in *standIn) close() error {
	return errors.Join(in.owner.destroyEvent(in.realEvent), in.home.destroyEvent(in.ownEvent), in.lease.Release())
}

// order makes the later work of one stream wait for the earlier work of another.
func (in *standIn) order(event cuda.Event, first, then streamKey) error {
	in.eventsMu.Lock()
	defer in.eventsMu.Unlock()
	driver := in.home.Driver()
	if err := first.owner.Do(func() error { return driver.EventRecord(event, first.handle) }); err != nil {
		return err
	}
	return then.owner.Do(func() error { return driver.StreamWaitEvent(then.handle, event) })
}

// follow makes the stand-in wait for the real stream.
func (in *standIn) follow() error {
	return in.order(in.realEvent, in.streamKey, streamKey{in.home, in.raw})
}

// lead passes on to the real stream the waits that the allocator gave the stand-in,
// for the previous users of a buffer's memory.
func (in *standIn) lead() error {
	// A capture cannot wait for outside work.
	if capturing, err := in.owner.capturing(in.handle); capturing || err != nil {
		return err
	}
	return in.order(in.ownEvent, streamKey{in.home, in.raw}, in.streamKey)
}

// park keeps a freed buffer from its allocator for as long as a stream that the
// allocator cannot see may use it.
func (s *Service) park(p cuda.DevicePtr, b buffer, tag Tag) error {
	parked := &parkedBuffer{buffer: b, address: p, tag: tag, waits: 1}
	s.parked[p] = parked
	b.device.parkedBytes += b.Size()
	if r := parked.makeRare(); r.afterWait || b.pool.outlived() {
		parked.waits++
		b.device.afterWait = append(b.device.afterWait, func() error { return s.waitEnded(parked) })
	}
	var errs []error
	for _, in := range parked.rare.standIns {
		if !in.retired {
			parked.waits++
			in.parked = append(in.parked, parked)
			if !in.fleeting {
				errs = append(errs, s.unpark(in))
			}
		}
	}
	return errors.Join(append(errs, s.waitEnded(parked))...)
}

// unpark follows the real stream, which must exist, for the buffers that wait for that.
func (s *Service) unpark(in *standIn) error {
	if len(in.parked) == 0 {
		return nil
	}
	// An event that a capture records says nothing of the work before the capture.
	if capturing, err := in.owner.capturing(in.handle); capturing || err != nil {
		return err
	}
	if err := in.follow(); err != nil {
		return err
	}
	parked := in.parked
	in.parked = nil
	return s.waitsEnded(parked)
}

func (s *Service) waitsEnded(parked []*parkedBuffer) (err error) {
	for _, b := range parked {
		err = errors.Join(err, s.waitEnded(b))
	}
	return err
}

func (s *Service) waitEnded(b *parkedBuffer) error {
	b.waits--
	if b.waits > 0 {
		return nil
	}
	delete(s.parked, b.address)
	b.device.parkedBytes -= b.Size()
	err := s.release(b.address, &b.buffer, b.tag)
	for _, in := range b.rare.standIns {
		in.buffers--
		if in.retired && in.buffers == 0 {
			err = errors.Join(err, in.close())
		}
	}
	return err
}

// retireStandIn follows the real stream for the last time.
func (s *Service) retireStandIn(in *standIn) error {
	if capturing, err := in.owner.capturing(in.handle); capturing {
		return alloc.ErrCapturing
	} else if err != nil {
		return err
	}
	if err := in.follow(); err != nil {
		return err
	}
	delete(in.home.standIns, in.streamKey)
	parked := in.parked
	in.retired, in.parked = true, nil
	if in.buffers == 0 {
		return in.close()
	}
	return s.waitsEnded(parked)
}

func (d *device) dropUnusedStandIns() (err error) {
	for key, in := range d.standIns {
		if in.buffers == 0 {
			delete(d.standIns, key)
			err = errors.Join(err, in.close())
		}
	}
	return err
}
