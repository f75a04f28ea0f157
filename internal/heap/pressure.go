package heap

import (
	"context"
	"errors"
	"slices"

	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/internal/streams"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// A demand is anything that needs device memory.
type demand struct {
	size   int64
	pool   *Pool
	stream snapshot.StreamID
	// borrower is the cache whose stream may be made to wait for memory, or nil.
	borrower *cache
	lease    Stream // of the borrower's stream
	// try does the job, or returns a pages.Shortage having changed nothing.
	try func(tight bool) error
}

// Failure has the fields of alloc.OutOfMemoryError.
type Failure struct {
	Requested           int64
	Pool                pools.ID
	Reason              string
	DeviceFree, Outside int64
	Stats               snapshot.Stats
}

// satisfy tries a demand, with ever dearer means until it succeeds. The caller
// holds mu, which is dropped at times.
func (h *Heap) satisfy(d demand) error {
	err := h.try(d, false)
	if err == nil {
		return nil
	}
	if _, short := errors.AsType[pages.Shortage](err); short {
		err = h.underPressure(d)
	}
	if err == nil || h.Err() != nil {
		return err
	}
	if _, short := errors.AsType[pages.Shortage](err); short {
		h.failures++
		h.logEvent(snapshot.Event{Action: snapshot.OutOfMemory, Size: d.size, Stream: d.stream, Pool: d.pool.account.Pool})
		failure := Failure{Requested: d.size, Pool: d.pool.account.Pool, Reason: err.Error(), Stats: h.stats()}
		failure.DeviceFree, failure.Outside, _ = h.deviceUse()
		h.inUserCode(func() { err = h.config.Failure(failure) })
	}
	return err
}

// try tries a demand once, and releases the pages of a growth that failed halfway.
func (h *Heap) try(d demand, tight bool) error {
	reserved := h.store.Reserved
	err := d.try(tight)
	if err != nil {
		h.store.Trim(reserved)
	}
	h.store.KeepFloors()
	return err
}

func (h *Heap) underPressure(d demand) error {
	waited, hookHelps := false, h.config.Relieve != nil
	for {
		if err := h.Err(); err != nil {
			return err
		}
		err := h.try(d, true)
		shortage, short := errors.AsType[pages.Shortage](err)
		if !short {
			return err
		}
		// A hopeless request must neither stall nor empty the cache.
		hopeful, progress := h.couldFit(d), false
		var only *Pool // whose memory can help, or nil for anyone's
		if shortage == pages.OverPoolLimit {
			only = d.pool
		}
		if hopeful && d.borrower != nil {
			if progress, err = h.borrow(d, only); err != nil {
				return err
			}
		}
		switch {
		case progress || hopeful && h.releaseIdle(d.size, only):
		case hopeful && !waited:
			waited = true
			if err := h.awaitFreed(only); err != nil {
				return err
			}
		case hookHelps:
			before := h.committed()
			h.inUserCode(func() { h.config.Relieve(d.size) })
			waited, hookHelps = false, h.committed() < before
		default:
			return shortage
		}
	}
}

// inUserCode runs f without mu. Unlike unlocked it lets f close the heap.
func (h *Heap) inUserCode(f func()) {
	h.mu.Unlock()
	defer h.mu.Lock()
	f()
}

// couldFit reports whether the demand would fit beside the live buffers alone.
func (h *Heap) couldFit(d demand) bool {
	var live, poolLive int64
	h.eachCache(func(c *cache) {
		if c.direct != nil && c.Account.Awake() {
			if live += c.Live; c.pool == d.pool {
				poolLive += c.Live
			}
		}
	})
	if limit := d.pool.account.Limit; limit > 0 && d.size > limit-poolLive {
		return false
	}
	underLimit, onDevice, err := h.store.Room()
	return err != nil || d.size <= h.store.Reserved-live+min(underLimit, onDevice)
}

// committed returns the bytes that only the user can give up.
func (h *Heap) committed() (bytes int64) {
	for _, p := range h.pools {
		switch t := p.tally(); {
		case p.account.Suspended():
		case p.kind == snapshot.GraphPool:
			bytes += t.Reserved + p.account.Owed() + t.Live
		default:
			bytes += t.Live + t.Held
		}
	}
	return bytes + int64(len(h.liveGraphs()))
}

// borrow gives the borrower freed memory whose work is unfinished, and has the
// device order the two uses.
func (h *Heap) borrow(d demand, only *Pool) (bool, error) {
	c, size := d.borrower, d.size
	// The lease may have ended while mu was dropped, and must not end now: a wait
	// on a released stream is in no epoch, and could break another holder's capture.
	if !c.stream.mu.TryLock() {
		return false, nil
	}
	defer c.stream.mu.Unlock()
	if err := d.lease.Check(); err != nil || c.stream.part.Load() != nil {
		return false, err
	}
	c.Lock()
	defer c.Unlock()
	if released, err := c.Hasten(size); released || err != nil {
		return released, err
	}
	for _, a := range h.donors {
		if donor := cacheOf(a); donor.canDonateTo(c) && (only == nil || donor.pool == only) {
			if took, err := c.absorb(donor, size, true); took || err != nil {
				return took, err
			}
		}
	}
	return false, nil
}

// releaseIdle makes room out of idle memory that is in the wrong shape: plain
// segments, pages in partly backed slots, and the requester's own holes.
func (h *Heap) releaseIdle(size int64, only *Pool) bool {
	if only != nil {
		before := only.account.Bytes
		h.sweep(nil, false)
		return only.account.Bytes < before
	}
	before := h.store.Reserved + h.ownedBytes()
	h.sweep(nil, false)
	h.evict(h.store.Reserved)
	h.store.Trim(0)
	progress := h.store.Reserved+h.ownedBytes() < before
	return h.freeIdlePlain(h.store.Reserved-max(size, 1)) > 0 || progress
}

func (h *Heap) ownedBytes() (bytes int64) {
	for _, p := range h.pools {
		bytes += p.account.Bytes
	}
	return bytes
}

// awaitFreed waits on the host for the work that keeps freed memory from moving,
// other than collectives. It is how pages get to a graph or a plain segment,
// since they cannot be unmapped under running work.
func (h *Heap) awaitFreed(only *Pool) (err error) {
	var fences streams.Fences
	caches := slices.Clone(h.landing.caches)
	for _, a := range h.donors {
		caches = append(caches, cacheOf(a))
	}
	for _, c := range caches {
		if c.stream == nil || only != nil && c.pool != only || c.graph != nil && c.graph.phase != closed {
			continue
		}
		c.locked(func() {
			obstacles := c.Obstacles(c.grain())
			if c.graph != nil {
				obstacles = append(obstacles, c.graph.lastLaunch())
			}
			fences.Merge(slices.DeleteFunc(obstacles, streams.Fence.Collective))
		})
	}
	h.unlocked(func() {
		for _, f := range fences {
			if waitErr := f.Wait(context.Background()); streams.Sticky(waitErr) {
				err = waitErr
			}
		}
	})
	return err
}
