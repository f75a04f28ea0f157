package heap

import (
	"context"
	"errors"

	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/internal/streams"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// A Demand is anything that needs device memory.
type Demand struct {
	// Size is the least memory that the job takes.
	Size   int64
	Pool   *Pool
	Stream snapshot.StreamID
	// Context, if set, ends a wait on the host.
	Context context.Context
	// Try does the job, or returns a [pages.Shortage] having changed nothing. If tight,
	// it uses as little memory as it can.
	Try func(tight bool) error

	cache    *Cache // if it is an allocation
	borrower Stream // set if the cache's stream may be made to wait for memory
}

func (d Demand) context() context.Context {
	if d.Context == nil {
		return context.Background()
	}
	return d.Context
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
	hookHelps, waits := hook != nil, horizon{}
	for {
		if err := st.heap.Err(); err != nil {
			return err
		}
		err := st.try(d, true)
		shortage, short := errors.AsType[pages.Shortage](err)
		if !short {
			return err
		}
		switch progress, err := st.makeRoom(d, shortage, &waits); {
		case err != nil:
			return err
		case progress:
		case hookHelps:
			before := st.committed()
			st.InUserCode(func() { hook(d.Size) })
			hookHelps, waits = st.committed() < before, horizon{}
		default:
			return shortage
		}
	}
}

// makeRoom takes the cheapest step that may help a demand, and reports whether there was one.
func (st *State) makeRoom(d Demand, shortage pages.Shortage, waits *horizon) (progress bool, err error) {
	var only *Pool // whose memory can help, or nil for anyone's
	if shortage == pages.OverPoolLimit {
		only = d.Pool
	}
	all, busy := st.withinReach(d, only)
	if d.Size > all { // a hopeless request must neither stall nor empty the cache
		return false, nil
	}
	need := d.Size - (all - busy) // of the memory that unfinished work may still use
	if need <= 0 && st.reshapeIdle(only) {
		return true, nil
	}
	if d.borrower != (Stream{}) {
		if took, err := st.borrow(d, need, only); took || err != nil {
			return took, err
		}
	}
	if st.reshapeIdle(only) {
		return true, nil
	}
	if waited, err := st.awaitClaim(d.context()); waited {
		return true, err
	}
	for {
		if waited, err := st.awaitFreed(d, need, only, waits.beyond); waited {
			return true, err
		}
		if !waits.advance() {
			break
		}
	}
	// This comes last, since cuMemFree waits for every stream.
	return only == nil && st.FreeIdlePlain(st.Store.Reserved-max(d.Size, 1), 0) > 0, nil
}

// A horizon bounds a demand's waits on the host. Busy streams go on freeing memory, so a
// demand that seems to fit and never does could otherwise wait for ever.
type horizon struct {
	epochs   map[*streams.Timeline]uint64 // each stream's open epoch when it was first asked about
	hidWork  bool
	advanced int
}

func (h *horizon) beyond(f streams.Fence) bool {
	if h.epochs == nil {
		h.epochs = map[*streams.Timeline]uint64{}
	}
	if _, ok := h.epochs[f.Line]; !ok {
		h.epochs[f.Line] = f.Line.Epoch.Load()
	}
	beyond := f.Epoch > h.epochs[f.Line]
	h.hidWork = h.hidWork || beyond
	return beyond
}

// advance moves the horizon up to the present a few times, and reports whether it did.
func (h *horizon) advance() bool {
	const most = 8
	if !h.hidWork || h.advanced == most {
		return false
	}
	*h = horizon{advanced: h.advanced + 1}
	return true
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

// reshapeIdle makes room out of idle memory that is in the wrong shape: pages in partly
// backed slots, and the requester's own holes.
func (st *State) reshapeIdle(only *Pool) bool {
	if only != nil {
		before := only.Account.Bytes
		st.SweepAll()
		return only.Account.Bytes < before
	}
	before := st.Store.Reserved + st.ownedBytes()
	st.SweepAll()
	st.Evict(st.Store.Reserved)
	st.Store.Trim(0)
	return st.Store.Reserved+st.ownedBytes() < before
}

func (st *State) ownedBytes() (bytes int64) {
	for _, p := range st.Pools {
		bytes += p.Account.Bytes
	}
	return bytes
}
