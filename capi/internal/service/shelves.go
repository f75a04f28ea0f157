//go:build linux

package service

import (
	"errors"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/capi/internal/shelf"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
)

// This file decides which buffers C may free and reuse by itself. Package shelf has the means.

// stock lets C free a new buffer, unless the time of its free matters, as it does to a capture, a history or a budget.
// Whoever begins one of those, or changes a pool's flags or limit, then shuts the shelves, which voids the ticket.
func (d *device) stock(ticket shelf.Ticket, b heap.Buffer, on Stream, st *stream, named *pool) {
	if d.shelves == nil || d.service.captures.Load() > 0 || d.service.history.Load() > 0 || d.budgeting.Load() || !b.Ordinary() {
		return
	}
	key := shelf.Key{Handle: on.Handle, Device: on.Device, Flags: uint32(on.Flags), StreamID: st.id}
	reusable := !st.lease.Entry().Line.Exposed
	// C asks the driver only about a stream that the call says is fleeting. Such a stream with declared uses
	// must keep entering Go, since only those calls record the events that let its memory move to other streams.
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

// withdrawAll empties the device's table, if that may have buffers of the pool. It follows the pool's close,
// a checkpoint or a new limit, after which C must not reuse them.
func (p *pool) withdrawAll() {
	if p.stocked.Swap(false) {
		p.device.shelves.Reset()
	}
}

// shelfRoom bounds the memory that a device takes for the sake of its shelves.
type shelfRoom struct {
	// wanted is set if the last small request that missed could be served from the shelves' memory.
	wanted atomic.Bool
	// granted counts the misses since the last trim that have left the shelves alone. Each may cost one unit.
	granted atomic.Int32
}

const mostGrants = 6

// withShelves serves a request. If its cache has no block, the shelves are taken back first, so they seldom make
// the heap grow, and a large buffer is placed as it would be without them. But if that alone served a small request,
// the cache is too small to keep each size on a shelf, and the next one that misses may take more memory instead.
func (d *device) withShelves(request arena.Request, named *pool, serve func(arena.Request) error) (err error) {
	allowed := request.Means
	within := func(means arena.Means) (settled bool) {
		request.Means = means
		err = serve(request)
		return !errors.Is(err, heap.ErrBeyondMeans)
	}
	// Requests for a chosen address, or for a scratch pool's lasting buffer, are not served by a plain hit.
	if d.shelves.Bytes() > 0 && request.At == 0 && (named == nil || named.kind != ScratchPool) {
		if within(arena.HitOnly) {
			return err
		}
		if request.N <= shelf.Largest {
			if d.room.wanted.Swap(false) && d.room.granted.Inc() <= mostGrants && within(arena.NoPressure) {
				return err
			}
			if d.shelves.Thin(); within(arena.HitOnly) || d.catchUp() && within(arena.HitOnly) {
				d.room.wanted.Store(d.room.granted.Load() < mostGrants)
				return err
			}
		}
	}
	d.catchUp()
	within(allowed)
	return err
}

// peers yields the other devices whose memory d's kernels can use.
func (d *device) peers(yield func(*device) bool) {
	for other := range d.service.inUse {
		if d.heap.Device.Reaches(other.heap.Device) && !yield(other) {
			return
		}
	}
}

// takeBackReachable catches up, and takes back the peers' shelves too. It does not wait for their backlogs.
func (d *device) takeBackReachable() {
	d.catchUp()
	for peer := range d.peers {
		peer.shelves.TakeBack()
	}
}

// countCapture counts a capture that is about to begin on the device. A capture must hear of each free,
// and may hold any buffer that it can reach. Any device may become a peer meanwhile.
func (d *device) countCapture() {
	d.service.captures.Inc()
	for _, other := range d.service.devices {
		other.shelves.Shut()
	}
	d.takeBackReachable()
}

// NoteError follows a call that has failed. C must give out no more buffers of a device that has failed for good.
func (s *Service) NoteError() {
	for d := range s.inUse {
		if d.heap.Device.Failure() != nil {
			d.shelves.Shut()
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

// shelved implements [shelf.Core]. What would have to wait for an arena goes to the device's backlog, and
// so does all that follows it. A call about another device can therefore take this one's shelves back.
type shelved struct{ *device }

func (d shelved) Release(p cuda.DevicePtr) {
	if d.behind.Load() || !d.service.finder.FreeFast(p, arena.Freeing{OnlyExternal: true, Counted: true, AtOnce: true}) {
		d.later(func() error { return d.service.free(p, arena.Freeing{OnlyExternal: true, Counted: true}) })
	}
}

func (d shelved) Reissue(p cuda.DevicePtr, requested int64) {
	var done bool
	if c := d.service.finder.Near(p); !d.behind.Load() {
		c.TryExclusive(func() { done = c.Reissue(p, requested) }) // it may be a neighbour's cache, as locate explains
	}
	if done {
		return
	}
	d.later(func() error {
		b, err := d.service.locate(p)
		if err != nil {
			return err
		}
		return b.With(func(c *heap.Cache, _ blocks.Index) error {
			c.Reissue(p, requested)
			return nil
		})
	})
}
