package fuzz

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
)

// A hider is a worker that follows PyTorch's rule, which hidden_test.go describes. Its buffers
// are written on one hidden stream and read on another.
type hider struct {
	*worker
	writer, reader cuda.Stream
	event          cuda.Event
}

// hide gives the worker a stream with undeclared uses in place of its own.
func (w *worker) hide(t *testing.T) *hider {
	w.Must(w.s.Release())
	w.s = w.Lease(alloc.UndeclaredUses())
	h, d := &hider{worker: w}, w.Driver()
	w.Must(w.Do(func() error {
		var errs [3]error
		h.writer, errs[0] = d.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
		h.reader, errs[1] = d.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
		h.event, errs[2] = d.EventCreate(cuda.EventDisableTiming)
		return errors.Join(errs[:]...)
	}))
	t.Cleanup(func() {
		w.Must(w.Do(func() error {
			return errors.Join(d.StreamDestroy(h.writer), d.StreamDestroy(h.reader), d.EventDestroy(h.event))
		}))
	})
	return h
}

func (h *hider) jobs() []func() error {
	churn := func() error { return h.churn(h.size()) }
	return []func() error{churn, churn, churn, churn, churn, churn, h.receive, h.launch, h.announce, h.sleep, h.look, h.Synchronize}
}

// follow makes later wait for the work so far of earlier. The caller has a current context.
func (h *hider) follow(later, earlier cuda.Stream) error {
	return errors.Join(h.Driver().EventRecord(h.event, earlier), h.Driver().StreamWaitEvent(later, h.event))
}

// churn allocates a buffer in the default pool, and frees it under a hidden reader.
func (h *hider) churn(size int64) error {
	err := h.s.Do(func(own cuda.Stream) error { return errors.Join(h.follow(own, h.reader), h.follow(h.writer, own)) })
	if err != nil {
		return err
	}
	b, err := h.s.Alloc(size)
	if err != nil {
		return err
	}
	p, err := b.On(h.s)
	if err != nil {
		return errors.Join(err, b.Free())
	}
	seed := h.Uint32()
	return errors.Join(h.Do(func() error {
		return errors.Join(h.Device.Fill(h.writer, p, size, seed), h.follow(h.reader, h.writer), h.Device.Check(h.reader, p, size, seed))
	}), b.Free())
}
