//go:build linux

package service

import (
	"errors"

	"github.com/gpumem/gpumem/capi/internal/shelf"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
)

// This file decides which buffers C may free and reuse by itself. Package shelf has the means.

// stock lets C free a new buffer, unless the time of its free matters, as it does to a capture or a history.
// Whoever changes what it looks at shuts the shelves afterwards, which voids the ticket.
func (d *device) stock(ticket shelf.Ticket, b heap.Buffer, on Stream, st *stream, named *pool) {
	if d.shelves == nil || d.service.captures.Load() > 0 || d.service.history.Load() > 0 || !b.Ordinary() {
		return
	}
	key := shelf.Key{Handle: on.Handle, Device: on.Device, Flags: uint32(on.Flags), StreamID: st.id}
	reusable := !st.lease.Entry().Line.Exposed
	// C asks the driver only about a stream that the call says is fleeting. If that has declared uses,
	// others get its memory only after a call has entered Go.
	if st.fleeting {
		reusable = on.fleeting() && on.undeclared()
	}
	if named != nil {
		if !named.stocked.Load() {
			named.stocked.Store(true)
		}
		if named.unshelved.Load() {
			return
		}
		key.Pool, reusable = uint64(named.id), reusable && named.liveLimit.Load() == 0
	}
	if reusable {
		d.shelves.Add(ticket, b.Addr(), b.Size(), &key)
	} else {
		d.shelves.Add(ticket, b.Addr(), b.Size(), nil)
	}
}

// withdrawAll follows a change to the pool that its racks do not allow for.
func (p *pool) withdrawAll() {
	if p.stocked.Swap(false) {
		p.device.shelves.Reset()
	}
}

// withShelves serves a request, and takes back as much of the shelves as that needs. They may keep memory that the
// caches have anyway, but little more. A large request that misses must see all the holes, or it would be placed worse.
func (d *device) withShelves(request arena.Request, named *pool, serve func(arena.Request) error) error {
	const (
		// A small request may take more memory while the shelves hold less than this, or they could never fill.
		allowance = 2 << 20
		// The buffers above this size go first, since they save the fewest calls for their bytes.
		cheap = 64 << 10
	)
	small, gentle := request.N <= shelf.Largest, request.At == 0 && (named == nil || named.kind != ScratchPool)
	for first := true; gentle && d.shelves.Bytes() > 0; first = false {
		if request.Means = arena.HitOnly; small && d.shelves.Bytes() < allowance {
			request.Means = arena.NoPressure
		}
		if err := serve(request); !errors.Is(err, heap.ErrBeyondMeans) {
			return err
		}
		if !small || !first || !d.shelves.TakeAbove(cheap) {
			break
		}
	}
	d.shelves.TakeBack()
	request.Means = arena.AnyMeans
	return serve(request)
}

// countCapture counts a capture that is about to begin on a device. A capture must hear of each free,
// and may hold any buffer that it can reach.
func (s *Service) countCapture(ordinal cuda.Device) {
	s.captures.Inc()
	for _, d := range s.devices {
		d.shelves.Shut()
	}
	for user := range s.inUse {
		for owner := range s.inUse { // a device that it cannot reach must not keep it waiting
			if user.ordinal == ordinal && (owner == user || user.heap.Device.Reaches(owner.heap.Device)) {
				owner.shelves.TakeBack()
			}
		}
	}
}

// Identify returns the driver's id of a stream that is not capturing.
func (s *Service) Identify(on Stream) (id uint64, ok bool) {
	if int(on.Device) >= len(s.devices) || !s.devices[on.Device].opened.Load() {
		return 0, false
	}
	id, capturing, err := s.devices[on.Device].heap.Device.Identify(on.raw())
	return id, err == nil && !capturing
}

// shelved implements [shelf.Core].
type shelved struct{ *Service }

func (s shelved) Release(p cuda.DevicePtr) {
	report(s.free(p, arena.Freeing{OnlyExternal: true, Counted: true}))
}

func (s shelved) Reissue(p cuda.DevicePtr, requested int64) {
	report(s.finder.Find(p).With(func(c *heap.Cache, i blocks.Index) error {
		c.Reissue(i, requested)
		return nil
	}))
}
