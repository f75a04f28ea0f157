package cuda_test

import (
	"errors"
	"testing"
	"time"

	"github.com/gpumem/gpumem/cuda"
)

// These are the ways to wait for all of a context's streams.
func TestConformanceWholeContext(t *testing.T) {
	conform(t, "a context event covers the work so far, and no later work", func(r *rig) {
		early, late, e := r.stream(), r.stream(), r.event()
		resume := r.kernels.Hold(early)
		r.must(r.CtxRecordEvent(r.ctx, e))
		r.kernels.Hold(late)
		r.wantDone("behind a held stream", e, false)
		resume()
		r.must(r.EventSynchronize(e))
	})
	conform(t, "a context event covers a destroyed stream", func(r *rig) {
		s, err := r.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
		r.must(err)
		e, resume := r.event(), r.kernels.Hold(s)
		r.must(r.StreamDestroy(s), r.CtxRecordEvent(r.ctx, e))
		r.wantDone("behind its work", e, false)
		resume()
		r.must(r.EventSynchronize(e))
	})
	conform(t, "a context's wait holds back old, new and legacy streams, and not the host", func(r *rig) {
		held, old, e, p := r.stream(), r.stream(), r.event(), r.memory()
		r.must(r.kernels.Fill(old, p, page, 0), r.StreamSynchronize(old))
		resume := r.kernels.Hold(held)
		r.must(r.kernels.Fill(held, p, page, 1), r.CtxRecordEvent(r.ctx, e), r.CtxWaitEvent(r.ctx, e))
		for _, s := range []cuda.Stream{old, r.stream(), cuda.StreamLegacy} {
			after := r.event()
			r.must(r.kernels.Check(s, p, page, 1), r.EventRecord(after, s))
			time.Sleep(time.Millisecond)
			r.wantDone("work after the wait", after, false)
		}
		resume()
		r.must(r.CtxSynchronize())
		same(r, "wrong words", r.kernels.WrongWords(), 0)
	})
	conform(t, "context events break every capture", func(r *rig) {
		for _, c := range situations() {
			e := r.event()
			r.must(r.CtxRecordEvent(r.ctx, e))
			c.try(r, func() error { return r.CtxWaitEvent(r.ctx, e) }, true)
			c.try(r, func() error { return r.CtxRecordEvent(r.ctx, e) }, true)
		}
	})
	conform(t, "freeing the smallest allocation waits for every stream", func(r *rig) {
		s := r.stream()
		r.waitsForHeldWork("MemFree", s, func() error {
			p, err := r.MemAlloc(256)
			return errors.Join(err, r.MemFree(p))
		})
		r.waitsForHeldWork("MemFreeHost", s, func() error {
			p, err := r.MemHostAlloc(256)
			return errors.Join(err, r.MemFreeHost(p))
		})
	})
	conform(t, "a new stream with a destroyed one's handle has another id", func(r *rig) {
		ids := map[uint64]bool{}
		for range 3 {
			s, err := r.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
			r.must(err)
			id, err := r.StreamGetID(s)
			r.must(err, r.StreamDestroy(s))
			ids[id] = true
		}
		same(r, "distinct ids", len(ids), 3)
	})
}
