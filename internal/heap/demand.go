package heap

import (
	"context"
	"errors"
	"time"

	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/snapshot"
)

// A Demand describes a need for device memory, such as an allocation, a reservation or a wake.
type Demand struct {
	// Size is the least memory that the job takes.
	Size   int64
	Pool   *Pool
	Stream snapshot.StreamID
	Tag    uint64
	// Context, if set, ends a wait on the host.
	Context context.Context

	// Elastic means that the memory is for an elastic buffer, and so must leave room for a
	// budget's working set.
	Elastic bool

	// Cache is set if the demand is an allocation. Borrower is set if the cache's stream may
	// be made to wait, on the device, for other streams' freed memory.
	Cache    *Cache
	Borrower Stream
}

// A Job does what needs the memory, or returns a [pages.Shortage] having changed nothing. If
// tight, it uses as little memory as it can.
type Job func(tight bool) error

// Satisfy runs a demand's job. If memory is short, it takes ever costlier steps to make room,
// until the job succeeds or no step is left. It drops the heap's lock at times.
func (st *State) Satisfy(d Demand, job Job) error {
	return st.satisfy(d, job, func(_ Demand, shortage error) error { return shortage })
}

// satisfy is Satisfy, but calls lastResort if every other step has left the demand short.
func (st *State) satisfy(d Demand, job Job, lastResort func(d Demand, shortage error) error) error {
	if d.Context == nil {
		d.Context = context.Background()
	}
	err := st.try(d, job, false)
	if err == nil {
		return nil
	}
	if isShortage(err) {
		err = st.unanchored(d, []*Pool{d.Pool, st.library(d.Pool)}, func() error {
			err := relieve(st, d, job)
			if isShortage(err) {
				return lastResort(d, err)
			}
			return err
		})
	}
	h := st.heap
	shortage, short := errors.AsType[pages.Shortage](err)
	if !short || h.Err() != nil {
		return err
	}
	st.failures++
	st.failedRequest.record(d)
	if st.log != nil {
		h.Events.Add(snapshot.Event{Action: snapshot.OutOfMemory, Size: d.Size, Stream: d.Stream, Tag: d.Tag, Pool: d.Pool.account.Pool, Site: h.Sites.Here(false)})
	}
	return st.explain(d, shortage)
}

func isShortage(err error) bool {
	_, short := errors.AsType[pages.Shortage](err)
	return short
}

// try tries a demand once, and releases the pages of a growth that failed halfway.
func (st *State) try(d Demand, job Job, tight bool) error {
	reserved, peak := st.store.Reserved(), st.store.Peak()
	err := job(tight)
	if st.store.Peak() > peak {
		st.peakRequest.record(d)
	}
	if err != nil {
		st.store.Trim(reserved)
	}
	st.store.KeepFloors()
	return err
}

// Request records a demand and its call stack for snapshots: the latest to fail, or the one
// that set the peak. Taking a stack costs little beside a failure or a growth, so it is done
// even when stacks are off.
type Request struct {
	snapshot.Request
	stack history.Stack
}

func (r *Request) record(d Demand) {
	r.Request = snapshot.Request{Time: time.Now(), Size: d.Size, Pool: d.Pool.account.Pool, Stream: d.Stream}
	r.stack = history.Take(r.stack)
}

// Describe returns the request with its stack resolved to frames.
func (r *Request) Describe() snapshot.Request {
	described := r.Request
	described.Site.Frames = r.stack.Frames()
	return described
}
