package trace

import (
	"cmp"
	"context"
	"errors"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/snapshot"
)

// Retried says whether gpumem serves a request that failed in a recorded run.
type Retried struct {
	Size int64
	// Limit is the limit on reserved bytes that the replay ran under. If the options gave none and the snapshot
	// does not show the recorded run's, Limit is 0 and nothing was replayed.
	Limit  int64
	Served bool
}

// Retry replays a snapshot's history once, including the request that failed last, to see whether gpumem serves
// that request. Unless the options set a limit, gpumem gets as much memory as the recorded run had. The result
// is nil if the history has no failure.
func Retry(ctx context.Context, s *snapshot.Snapshot, options Options) (*Retried, error) {
	failure := lastEvent(s, snapshot.OutOfMemory)
	if failure == 0 {
		return nil, nil
	}
	r := &Retried{Size: s.History[failure-1].Size, Limit: options.Config.Limit}
	if f := s.LatestFailure(); f.Bound != snapshot.PoolLimit { // a trace cannot express a pool's limit
		r.Limit = cmp.Or(r.Limit, f.Room())
	}
	if r.Limit == 0 || r.Size > maxBuffer {
		return r, nil
	}
	t, _, err := convert(s, failure)
	if err != nil {
		return nil, err
	}
	options.Passes, options.Config.Limit = 1, r.Limit
	_, err = t.Replay(ctx, options)
	if at, located := errors.AsType[*LineError](err); located && errors.Is(err, alloc.ErrOutOfMemory) {
		r.Served = at.Line > failure
		return r, nil
	}
	r.Served = err == nil
	return r, err
}
