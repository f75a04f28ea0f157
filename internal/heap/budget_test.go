package heap_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
)

// A server has 256 MiB, of which its weights take 32 and a step 64.
type server struct {
	testalloc.Parts
	s       alloc.Stream
	weights *alloc.Pool
	kv      alloc.Elastic
}

// kvBytes is the limit, less the weights, a step and the allowance.
const kvBytes = (256 - 32 - 64 - 10) * mib

func newServer(t *testing.T) (srv server) {
	srv.Parts = testalloc.OpenParts(t, sim.Config{Lazy: true}, alloc.Config{Limit: 256 * mib})
	srv.s = srv.Lease()
	var err error
	srv.weights, err = srv.NewPool("weights", alloc.Sleepable())
	srv.Must(err)
	b, err := srv.weights.Alloc(srv.s, 32*mib)
	srv.Must(err)
	srv.kv, err = srv.s.AllocElastic(testalloc.GiB)
	srv.Must(err)
	t.Cleanup(func() { srv.Free(b, srv.kv.Buffer()) })
	return srv
}

func (srv server) budget(t *testing.T) int64 {
	bytes, err := srv.Budget(t.Context(), func() error {
		srv.Churn(srv.s, 64*mib)
		return srv.kv.Grow(srv.s, 4*mib)
	})
	srv.Must(err)
	return bytes
}

func (srv server) available() int64 {
	bytes, err := srv.Available()
	srv.Must(err)
	return bytes
}

func TestABudgetKeepsAStepsMemoryFromTheCache(t *testing.T) {
	srv := newServer(t)
	srv.Churn(srv.s, 200*mib) // loading is no part of the working set
	testalloc.Equal(t, "the budget", srv.budget(t), kvBytes)
	testalloc.Equal(t, "available", srv.available(), kvBytes-4*mib)
	if err := srv.kv.Grow(srv.s, kvBytes+1); !errors.Is(err, alloc.ErrOutOfMemory) || !strings.Contains(err.Error(), "74MiB that the budget keeps") {
		t.Errorf("growing past the budget: got error %v", err)
	}
	srv.Must(srv.kv.Grow(srv.s, kvBytes))
	before := srv.Sim.Calls("MemCreate", "MemMap")
	srv.Churn(srv.s, 64*mib)
	testalloc.Equal(t, "pages made or mapped for the step", srv.Sim.Calls("MemCreate", "MemMap"), before)

	srv.Sync(srv.s)
	_, err := srv.Trim(0)
	srv.Must(err)
	testalloc.WantError(t, "growing past it after a trim", srv.kv.Grow(srv.s, kvBytes+1), alloc.ErrOutOfMemory)
	testalloc.Equal(t, "a second budget, with the cache full", srv.budget(t), kvBytes)
}

func TestACacheCanHaveWhatASleepingPoolLeaves(t *testing.T) {
	srv := newServer(t)
	srv.budget(t)
	srv.Must(errors.Join(srv.weights.Sleep(t.Context(), alloc.DiscardContents), srv.kv.Grow(srv.s, kvBytes+32*mib)))
	testalloc.Equal(t, "available", srv.available(), 0)
	srv.Must(errors.Join(srv.kv.GiveBack(kvBytes, 32*mib), srv.weights.Wake()))
	srv.Churn(srv.s, 64*mib)
}

func TestAFailedBudgetLeavesTheLastOne(t *testing.T) {
	srv, broken := newServer(t), errors.New("broken")
	srv.budget(t)
	try := func(ctx context.Context, warmUp func() error) error {
		_, err := srv.Budget(ctx, warmUp)
		return err
	}
	nothing := func() error { return nil }
	ctx, cancel := context.WithCancel(t.Context())
	testalloc.WantError(t, "a failed warm-up", try(ctx, func() error { return broken }), broken)
	testalloc.WantError(t, "a budget inside another", try(ctx, func() error { return try(ctx, nothing) }), alloc.ErrBusy)
	testalloc.WantError(t, "no warm-up", try(ctx, nil), alloc.ErrInvalid)
	testalloc.WantError(t, "a context that ends", try(ctx, func() error { cancel(); return nil }), context.Canceled)
	func() {
		defer func() { testalloc.Equal(t, "the panic", recover(), any(broken)) }()
		_ = try(t.Context(), func() error { panic(broken) })
	}()
	testalloc.Equal(t, "available", srv.available(), kvBytes-4*mib)
	srv.Must(try(t.Context(), nothing))
	testalloc.Equal(t, "available after an empty warm-up", srv.available(), (256-32-4)*mib)
}

func TestABudgetKeepsWhatWasReserved(t *testing.T) {
	srv := newServer(t)
	srv.Must(srv.Reserve(256 * mib))
	testalloc.Equal(t, "the budget", srv.budget(t), kvBytes)
	testalloc.Equal(t, "reserved", srv.Stats().Reserved, 256*mib)
}
