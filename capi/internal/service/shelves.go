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

// This file decides which buffers C may free and reuse without entering Go. Package shelf has the mechanism,
// and explains its terms.

// stock adds a new buffer to the shelves' table, so that C can free it without entering Go. It skips buffers
// whose free the core must see at once, as during a capture, a history or a budget's warm-up.
//
// The ticket closes a race with those checks. Whoever begins a capture, history or budget, or changes a pool's
// flags or limit, shuts the shelves afterwards, and Add ignores a ticket from before that.
func (d *device) stock(ticket shelf.Ticket, b heap.Buffer, on Stream, st *stream, named *pool) {
	if d.shelves == nil || d.service.captures.Load() > 0 || d.service.history.Load() > 0 || d.budgeting.Load() || !b.Ordinary() {
		return
	}
	key := shelf.Key{Handle: on.Handle, Device: on.Device, Flags: uint32(on.Flags), StreamID: st.id}
	reusable := !st.lease.Entry().Line.Exposed
	// C checks a stream's id with the driver only if the call flags the stream as fleeting. Even then, a fleeting
	// stream with declared uses must keep entering Go, since only those calls record the events that let its
	// memory move to other streams.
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

// withdrawAll empties the device's table if it may have buffers of this pool. It is called after the pool's
// close, a checkpoint or a new limit, when C must stop reusing the pool's buffers.
func (p *pool) withdrawAll() {
	if p.stocked.Swap(false) {
		p.device.shelves.Reset()
	}
}

// shelfRoom bounds the extra memory that a device takes in order to keep buffers on its shelves.
type shelfRoom struct {
	// wanted is set if the last small request that missed was served just by taking the shelves back.
	wanted atomic.Bool
	// granted counts the misses since the last trim that were allowed to take new memory and leave the shelves
	// alone. Each may cost one 2 MiB unit.
	granted atomic.Int32
}

const mostGrants = 6

// withShelves calls serve for a request, and takes shelved buffers back as needed.
//
// If the cache has no free block, the shelves are taken back before the cache may grow. So shelves seldom make
// the heap grow, and a large buffer is placed as it would be without them.
//
// If taking the shelves back was enough for a small request, the cache is too small to keep every size on a
// shelf. The next small request that misses may then take more memory instead, up to mostGrants times between
// trims.
func (d *device) withShelves(request arena.Request, named *pool, serve func(arena.Request) error) (err error) {
	allowed := request.Means
	within := func(means arena.Means) (settled bool) {
		request.Means = means
		err = serve(request)
		return !errors.Is(err, heap.ErrBeyondMeans)
	}
	// A request for a chosen address, or for a scratch pool's lasting buffer, is never a plain hit, so it skips
	// these steps.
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

// takeBackReachable calls catchUp, and also takes back the shelves of the devices whose memory d can use. It
// does not wait for those devices' backlogs.
func (d *device) takeBackReachable() {
	d.catchUp()
	for peer := range d.peers {
		peer.shelves.TakeBack()
	}
}

// countCapture counts a capture that is about to begin on the device, and shuts the shelves. A capture must see
// each free, since its graph may use any buffer that the device can reach. The shelves of all devices are shut,
// because any device may become a peer during the capture.
func (d *device) countCapture() {
	d.service.captures.Inc()
	for _, other := range d.service.devices {
		other.shelves.Shut()
	}
	d.takeBackReachable()
}

// NoteError is called after each failed call. It shuts the shelves of any device that has failed for good, so
// that C hands out no more of that device's buffers.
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

// shelved implements [shelf.Core] without ever waiting. If an arena is locked, the update goes to the device's
// backlog, and so do all later updates, to keep their order. A call about another device can therefore take
// back this device's shelves without blocking.
type shelved struct{ *device }

func (d shelved) Release(p cuda.DevicePtr) {
	if d.behind.Load() || !d.service.finder.FreeFast(p, arena.Freeing{OnlyExternal: true, Counted: true, AtOnce: true}) {
		d.later(func() error { return d.service.free(p, arena.Freeing{OnlyExternal: true, Counted: true}) })
	}
}

func (d shelved) Reissue(p cuda.DevicePtr, requested int64) {
	var done bool
	if c := d.service.finder.Near(p); !d.behind.Load() {
		c.TryExclusive(func() { done = c.Reissue(p, requested) }) // the finder may name the wrong cache: see locate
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
