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
	// Limit is the one that the replay ran under. It is 0 if none was given and the
	// snapshot does not tell the run's own, and then nothing was replayed.
	Limit  int64
	Served bool
}

// Retry replays a snapshot's history once, with the request of its latest failure. Unless
// the options set a limit, gpumem gets the room that the recorded run had. The result is
// nil if the history has no failure.
func Retry(ctx context.Context, s *snapshot.Snapshot, options Options) (*Retried, error) {
	failure := lastEvent(s, snapshot.OutOfMemory)
	if failure == 0 {
		return nil, nil
	}
	r := &Retried{Size: s.History[failure-1].Size, Limit: options.Config.Limit}
	if f := s.LatestFailure(); f.Bound != snapshot.PoolLimit { // a trace has no pool's limit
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
