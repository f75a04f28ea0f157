package heap

import (
	"errors"

	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// relieve tries a demand's job until it succeeds or no step is left. The steps to make room
// are, cheapest first:
//
//  1. It gives up at once if the request would not fit even after all work has finished.
//  2. It releases idle memory whose work has finished, to map it again in another shape.
//  3. It borrows freed memory, and makes the requesting stream wait on the device.
//  4. It waits on the host for freed memory.
//  5. It lets buffers share the intact pages that it could not wait for (see splitIntact).
//  6. It releases idle plain segments.
//  7. It gives open captures a moment to let go of what other streams have freed.
//  8. It calls the user's hook, and starts again if that freed something.
func relieve(st *State, d Demand, job Job) error {
	st.regrowth.until = 0 // stop growing in large pages, since fitting matters more than speed
	hook := st.heap.config.OnOutOfMemory
	hookHelps, waits, captures := hook != nil, horizon{}, grace{}
	for {
		if err := st.heap.Err(); err != nil {
			return err
		}
		err := st.try(d, job, true)
		shortage, short := errors.AsType[pages.Shortage](err)
		if !short {
			return err
		}
		var only *Pool // whose memory can help, or nil for anyone's
		if shortage == pages.OverPoolLimit {
			only = d.Pool
		}
		held := heldDuringCapture(st) // counted first, since a capture can let go at any moment
		progress, err := makeRoom(st, d, only, &waits)
		if !progress && err == nil {
			progress, err = captures.await(st, d, only, held)
		}
		switch {
		case err != nil:
			return err
		case progress:
		case hookHelps:
			before := committed(st)
			st.inUserCode(func() { hook(d.Size) })
			hookHelps, waits = committed(st) < before, horizon{}
		default:
			return shortage
		}
	}
}

// makeRoom takes the cheapest step that may help a demand, and reports whether there was one.
func makeRoom(st *State, d Demand, only *Pool, waits *horizon) (progress bool, err error) {
	all, busy := withinReach(st, d, only)
	if d.Size > all { // a hopeless request must neither stall nor empty the cache
		return false, nil
	}
	need := d.Size - (all - busy) // how much must come from memory that unfinished work may still use
	if need <= 0 && reshapeIdle(st, only) {
		return true, nil
	}
	if d.Borrower != (Stream{}) {
		if took, err := st.borrow(d, need, only); took || err != nil {
			return took, err
		}
	}
	if reshapeIdle(st, only) {
		return true, nil
	}
	if waited, err := st.awaitClaim(d); waited {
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
	// Another goroutine may have learnt that work has finished since the last sweep.
	if reshaped := reshapeIdle(st, only) || d.Cache != nil && st.splitIntact(d.Cache); reshaped || only != nil {
		return reshaped, nil
	}
	// This comes last, since cuMemFree waits for every stream.
	if st.freeIdlePlain(st.store.Reserved()-max(d.Size, 1), 0) > 0 {
		return true, nil
	}
	if st.leavingPlain == 0 {
		return false, nil
	}
	return true, st.pause(d, nil, 0) // another call is in cuMemFree, so wait for that memory
}

// A horizon limits a demand's waits on the host to the work that was queued when it first
// looked. Busy streams go on freeing memory, so a demand that always seems about to fit could
// otherwise wait for ever.
type horizon struct {
	epochs   map[*timeline.Timeline]uint64 // each stream's open epoch when it was first asked about
	hidWork  bool
	advanced int
}

func (h *horizon) beyond(f timeline.Fence) bool {
	if h.epochs == nil {
		h.epochs = map[*timeline.Timeline]uint64{}
	}
	if _, ok := h.epochs[f.Line]; !ok {
		h.epochs[f.Line] = f.Line.Now().Epoch
	}
	beyond := f.Epoch > h.epochs[f.Line]
	h.hidWork = h.hidWork || beyond
	return beyond
}

// advance moves the horizon up to the present if it has hidden some work, and reports whether
// it did. It does so only a few times for each demand.
func (h *horizon) advance() bool {
	const most = 8
	if !h.hidWork || h.advanced == most {
		return false
	}
	*h = horizon{advanced: h.advanced + 1}
	return true
}

// committed returns a measure of the memory that only the user can release, to tell whether
// the user's hook helped. It falls whenever the user frees a buffer, closes a graph, lowers a
// reservation or puts a pool to sleep.
func committed(st *State) (measure int64) {
	for _, p := range st.pools {
		measure += int64(p.Counts()[pools.Graph])
		if p.account.Suspended() {
			continue
		}
		if p.Kind == snapshot.GraphPool {
			measure += p.account.Bytes() + p.account.Owed()
		}
		p.EachCache(func(c *Cache) {
			_, held := c.Parked()
			measure += c.Counts().Live + held
		})
	}
	return measure
}

// reshapeIdle makes room out of idle memory that the request cannot use as it is, such as idle
// pages and the requester's own holes. It reports whether it released any.
func reshapeIdle(st *State, only *Pool) bool {
	if only != nil {
		before := only.account.Bytes()
		st.SweepAll()
		return only.account.Bytes() < before
	}
	before := st.store.Reserved() + ownedBytes(st)
	st.SweepAll()
	st.Evict(st.store.Reserved())
	st.store.Trim(0)
	return st.store.Reserved()+ownedBytes(st) < before
}

func ownedBytes(st *State) (bytes int64) {
	for _, p := range st.pools {
		bytes += p.account.Bytes()
	}
	return bytes
}
