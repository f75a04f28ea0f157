package heap

import (
	"errors"

	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// A Demand is anything that needs device memory.
type Demand struct {
	Size   int64
	Pool   *Pool
	Stream snapshot.StreamID
	// Try does the job, or returns a [pages.Shortage] having changed nothing. If tight,
	// it uses as little memory as it can.
	Try func(tight bool) error

	// borrower is the cache whose stream may be made to wait for memory, or nil.
	borrower *Cache
	lease    Stream // of the borrower's stream
}

// Failure is a demand that could not be met, and the bound that it ran into.
type Failure struct {
	Requested int64
	Pool      pools.ID
	Shortage  pages.Shortage
}

// Satisfy tries a demand, with ever dearer means until it succeeds. It drops the
// heap's lock at times.
func (st *State) Satisfy(d Demand) error {
	err := st.try(d, false)
	if err == nil {
		return nil
	}
	if _, short := errors.AsType[pages.Shortage](err); short {
		err = st.underPressure(d)
	}
	h := st.heap
	shortage, short := errors.AsType[pages.Shortage](err)
	if !short || h.Err() != nil {
		return err
	}
	st.Failures++
	st.FailedRequest.record(d)
	if st.Log != nil {
		h.Events.Add(snapshot.Event{Action: snapshot.OutOfMemory, Size: d.Size, Stream: d.Stream, Pool: d.Pool.Account.Pool, Site: h.Sites.Here(false)})
	}
	return h.config.Explain(st, Failure{Requested: d.Size, Pool: d.Pool.Account.Pool, Shortage: shortage})
}

// try tries a demand once, and releases the pages of a growth that failed halfway.
func (st *State) try(d Demand, tight bool) error {
	reserved, peak := st.Store.Reserved, st.Store.Peak
	err := d.Try(tight)
	if st.Store.Peak > peak {
		st.PeakRequest.record(d)
	}
	if err != nil {
		st.Store.Trim(reserved)
	}
	st.Store.KeepFloors()
	return err
}

func (st *State) underPressure(d Demand) error {
	hook := st.heap.config.OnOutOfMemory
	waited, hookHelps := false, hook != nil
	for {
		if err := st.heap.Err(); err != nil {
			return err
		}
		err := st.try(d, true)
		shortage, short := errors.AsType[pages.Shortage](err)
		if !short {
			return err
		}
		// A hopeless request must neither stall nor empty the cache.
		hopeful, progress := st.couldFit(d), false
		var only *Pool // whose memory can help, or nil for anyone's
		if shortage == pages.OverPoolLimit {
			only = d.Pool
		}
		if hopeful && d.borrower != nil {
			if progress, err = st.borrow(d, only); err != nil {
				return err
			}
		}
		switch {
		case progress || hopeful && st.releaseIdle(d.Size, only):
		case hopeful && !waited:
			waited = true
			if err := st.awaitFreed(only); err != nil {
				return err
			}
		case hookHelps:
			before := st.committed()
			st.InUserCode(func() { hook(d.Size) })
			waited, hookHelps = false, st.committed() < before
		default:
			return shortage
		}
	}
}

// couldFit reports whether the demand would fit beside the live buffers alone.
func (st *State) couldFit(d Demand) bool {
	var live, poolLive int64
	for _, p := range st.Pools {
		p.EachCache(func(c *Cache) {
			if c.Graph == 0 && c.Account.Awake() {
				live += c.Live
				if p == d.Pool {
					poolLive += c.Live
				}
			}
		})
	}
	if limit := d.Pool.Account.Limit; limit > 0 && d.Size > limit-poolLive {
		return false
	}
	underLimit, onDevice, err := st.Store.Room()
	return err != nil || d.Size <= st.Store.Reserved-live+min(underLimit, onDevice)
}

// committed measures what only the user can give up. It falls whenever they free a
// buffer, close a graph, lower a reservation or put a pool to sleep.
func (st *State) committed() (measure int64) {
	for _, p := range st.Pools {
		measure += int64(p.Counts()[pools.Graph])
		if p.Account.Suspended() {
			continue
		}
		if p.Kind == snapshot.GraphPool {
			measure += p.Account.Bytes + p.Account.Owed()
		}
		p.EachCache(func(c *Cache) {
			_, held := c.Parked()
			measure += c.Live + held
		})
	}
	return measure
}

// releaseIdle makes room out of idle memory that is in the wrong shape: plain
// segments, pages in partly backed slots, and the requester's own holes.
func (st *State) releaseIdle(size int64, only *Pool) bool {
	if only != nil {
		before := only.Account.Bytes
		st.SweepAll()
		return only.Account.Bytes < before
	}
	before := st.Store.Reserved + st.ownedBytes()
	st.SweepAll()
	st.Evict(st.Store.Reserved)
	st.Store.Trim(0)
	progress := st.Store.Reserved+st.ownedBytes() < before
	return st.freeIdlePlain(st.Store.Reserved-max(size, 1)) > 0 || progress
}

func (st *State) ownedBytes() (bytes int64) {
	for _, p := range st.Pools {
		bytes += p.Account.Bytes
	}
	return bytes
}
