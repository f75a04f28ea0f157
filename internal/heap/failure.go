package inspect

import (
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/snapshot"
)

// KeepFailure stores the figures of a failure for all later snapshots, and returns how
// much is stranded in the whole allocator. It takes them from the counters, since listing every block would stall a caller that tries again.
func (v View) KeepFailure(f heap.Failure, stats snapshot.Stats, deviceFree, outside int64) (stranded int64) {
	kept := &snapshot.Failure{DeviceFree: deviceFree, Outside: outside, Count: v.Failures}
	switch f.Shortage {
	case pages.DeviceFull:
		kept.Bound, kept.Limit = snapshot.DeviceSize, max(0, v.Heap().Device.Total-v.Store.Headroom)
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
	stranded = max(0, stats.Cached-v.Releasable(nil))
	kept.Usage.Stranded = stranded
	if kept.Bound == snapshot.PoolLimit {
		kept.Usage.Stranded = max(0, kept.Usage.Idle-v.Releasable(v.Pools[f.Pool]))
	}
	kept.Usage.Idle = max(0, kept.Usage.Idle-kept.Usage.Stranded)
	v.LatestFailure = kept
	return stranded
}

func usageOf(p snapshot.PoolStats) snapshot.Usage {
	if p.Asleep {
		return snapshot.Usage{Asleep: p.Live}
	}
	return snapshot.Usage{Reserved: p.Reserved, Live: p.Live, Pending: p.Pending, Held: p.Held, Scratch: p.Scratch, Idle: max(0, p.Cached)}
}

// describeRequests adds the latest failure and the peak to a snapshot.
func (v View) describeRequests(s *snapshot.Snapshot) {
	if v.LatestFailure != nil {
		s.Failure = new(*v.LatestFailure)
		s.Failure.Request = v.FailedRequest.Describe()
	}
	s.Peak = snapshot.Peak{Request: v.PeakRequest.Describe(), Reserved: v.Store.Peak, Live: v.Stats().PeakLive}
}
