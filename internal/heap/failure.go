package heap

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/blame"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// Failure has the fields of alloc.OutOfMemoryError.
type Failure struct {
	Requested           int64
	Pool                pools.ID
	Reason              string
	DeviceFree, Outside int64
	Stranded            int64
	Stats               snapshot.Stats
	Cause, Advice       string
	Processes           []snapshot.Process
}

// explain makes the error for a demand that could not be met. It drops the heap's lock.
func (st *State) explain(d Demand, shortage pages.Shortage) (err error) {
	f := Failure{Requested: d.Size, Pool: d.Pool.account.Pool, Reason: shortage.Error(), Stats: st.Stats()}
	var forWork, forGraphs int64 // free memory that the request could not have
	if kept := st.keptForWork(); d.Elastic && kept > 0 && shortage != pages.OverPoolLimit {
		forWork = kept
		f.Reason += fmt.Sprintf(", counting %dMiB that the budget keeps for other work", kept>>20)
	}
	if !d.Pool.account.SharesLimit(&st.defaultPool.account) { // the default limit (see SetDefaultLimit) does not apply to this pool
		f.Stats.Limit = st.store.Limit()
	}
	countsAllPools := shortage == pages.DeviceFull || shortage == pages.OverLimit && f.Stats.Limit == st.store.Limit()
	if kept := st.anchoredFrom(d.Pool); kept > 0 && countsAllPools {
		forGraphs = kept
		f.Reason += fmt.Sprintf(", counting %dMiB that other pools have freed and a graph may still use (delete the graph, or empty those pools' caches)", kept>>20)
	}
	f.DeviceFree, f.Outside, _ = st.DeviceUse()
	f.Stranded = st.stranded(f.Stats.Cached)
	st.keepFailure(f, shortage, forWork, forGraphs)
	verdict := blame.Of(*st.latestFailure)
	f.Cause, f.Advice = verdict.Because(blame.Mebibytes), verdict.Cause.Remedy()+st.spillAdvice(d)
	st.inUserCode(func() { err = st.heap.Owner.Explain(f) })
	return err
}

// keepFailure stores the figures of a failure for later snapshots. It takes them from the counters,
// since listing every block would be slow for a caller that catches the error and tries again.
func (st *State) keepFailure(f Failure, shortage pages.Shortage, forWork, forGraphs int64) {
	kept, stats := &snapshot.Failure{Request: snapshot.Request{Size: f.Requested}, DeviceFree: f.DeviceFree, Outside: f.Outside, Count: st.failures, Budget: forWork}, f.Stats
	switch shortage {
	case pages.DeviceFull:
		kept.Bound, kept.Limit = snapshot.DeviceSize, max(0, st.heap.Device.Total-st.store.Headroom)
	case pages.OverLimit:
		kept.Bound, kept.Limit = snapshot.AllocatorLimit, stats.Limit
	case pages.OverPoolLimit:
		kept.Bound = snapshot.PoolLimit
	}
	for _, p := range stats.Pools {
		if kept.Bound != snapshot.PoolLimit {
			kept.Usage = kept.Usage.Plus(usageOf(p))
		} else if p.ID == f.Pool {
			kept.Usage, kept.Limit = usageOf(p), p.Limit
		}
	}
	kept.Usage.Stranded = f.Stranded
	if kept.Bound == snapshot.PoolLimit {
		kept.Usage.Stranded = max(0, kept.Usage.Idle-st.releasable(st.pools[f.Pool]))
	}
	kept.Usage.Idle = max(0, kept.Usage.Idle-kept.Usage.Stranded)
	held := min(forGraphs, kept.Usage.Idle)
	kept.Usage.Held, kept.Usage.Idle = kept.Usage.Held+held, kept.Usage.Idle-held
	st.latestFailure = kept
}

func usageOf(p snapshot.PoolStats) snapshot.Usage {
	if p.Asleep {
		return snapshot.Usage{Asleep: p.Live}
	}
	spilled := min(p.Spilled, p.Live)
	return snapshot.Usage{Reserved: p.Reserved, Live: p.Live - spilled, Spilled: spilled, Pending: p.Pending, Held: p.Held, Scratch: p.Scratch, Idle: max(0, p.Cached)}
}

// describeRequests adds the latest failure and the peak to a snapshot.
func (st *State) describeRequests(s *snapshot.Snapshot) {
	if st.latestFailure != nil {
		s.Failure = new(*st.latestFailure)
		s.Failure.Request = st.failedRequest.Describe()
	}
	s.Peak = snapshot.Peak{Request: st.peakRequest.Describe(), Reserved: st.store.Peak(), Live: st.Stats().PeakLive, Host: st.store.HostBytes().Peak}
}
