package heap

import (
	"time"

	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/snapshot"
)

// Request is a demand that snapshots tell of, with the calls that made it. Taking
// them costs little beside a failure or a growth, so it needs no setting.
type Request struct {
	snapshot.Request
	stack history.Stack
}

func (r *Request) record(d Demand) {
	r.Request = snapshot.Request{Time: time.Now(), Size: d.Size, Pool: d.Pool.Account.Pool, Stream: d.Stream}
	r.stack = history.Take(r.stack)
}

// Describe returns the request with its calls named.
func (r *Request) Describe() snapshot.Request {
	described := r.Request
	described.Site.Frames = r.stack.Frames()
	return described
}
