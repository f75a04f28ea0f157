package heap_test

import (
	"context"
	"errors"
	"runtime"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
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
	if err := srv.kv.Grow(srv.s, kvBytes+1); !errors.Is(err, alloc.ErrOutOfMemory) || !strings.Contains(err.Error(), "74MiB that the budget keeps for other work. It failed because the budget keeps 74MiB") {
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

// Each warm-up has a step of 64 MiB, and something that keeps 32 MiB.
func TestABudgetIsTheSameInEitherOrder(t *testing.T) {
	graph := func(srv server, body func()) {
		pool, err := capture.NewPool(srv.Allocator, "graphs")
		srv.Must(err)
		_, err = capture.Run(context.Background(), srv.s, pool, func(*capture.Scope) error { body(); return nil })
		srv.Must(err)
	}
	for name, keep := range map[string]func(server) alloc.Buffer{
		"weights":                   func(srv server) alloc.Buffer { return srv.Alloc(srv.s, 32*mib) },
		"weights on another stream": func(srv server) alloc.Buffer { return srv.Alloc(srv.Lease(), 32*mib) },
		"a graph's scratch": func(srv server) (none alloc.Buffer) {
			graph(srv, func() { srv.Churn(srv.s, 32*mib) })
			return none
		},
		"a freed input of a graph": func(srv server) (none alloc.Buffer) {
			input := srv.Alloc(srv.s, 32*mib)
			graph(srv, func() { srv.Fill(srv.s, input, 1) })
			srv.Free(input)
			return none
		},
	} {
		for _, order := range []string{"step first", "step last"} {
			t.Run(name+", "+order, func(t *testing.T) {
				srv := newServer(t)
				step := func() { srv.Churn(srv.s, 64*mib); srv.Sync(srv.s) }
				var kept alloc.Buffer
				bytes, err := srv.Budget(t.Context(), func() error {
					if order == "step last" {
						defer step()
					} else {
						step()
					}
					kept = keep(srv)
					return nil
				})
				srv.Must(errors.Join(err, srv.kv.Grow(srv.s, bytes)))
				testalloc.Equal(t, "the budget", bytes, kvBytes-32*mib)
				step()
				srv.Free(kept)
			})
		}
	}
}

// The device is large, since pages are small anyway where there is little room.
func TestABudgetOutlastsATrim(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{Memory: 50 * testalloc.GiB}, alloc.Config{})
	s := f.Lease()
	kv, err := s.AllocElastic(50 * testalloc.GiB)
	f.Must(err)
	step := func() (kept []alloc.Buffer) { // small buffers stay, scattered over what a large one had
		f.Churn(s, 512*mib)
		var gaps []alloc.Buffer
		for range 16 {
			kept, gaps = append(kept, f.Alloc(s, 2*mib)), append(gaps, f.Alloc(s, 14*mib))
		}
		f.Free(gaps...)
		return kept
	}
	bytes, err := f.Budget(t.Context(), func() error { f.Free(step()...); return nil })
	f.Must(err)
	_, err = f.Trim(0)
	f.Must(err)
	testalloc.Equal(t, "reserved after the trim", f.Stats().Reserved, 0)
	kept := step()
	f.Must(kv.Grow(s, bytes))
	f.Churn(s, (512-32)*mib)
	f.Free(append(kept, kv.Buffer())...)
}

// A list of the idle pages would take 16 bytes for each.
func TestBackingAUnitListsNoIdlePages(t *testing.T) {
	const size, idlePages, rounds = 16 * testalloc.GiB, 4096, 64
	for _, after := range []string{"Budget", "Reserve"} {
		f := testalloc.OpenParts(t, sim.Config{Memory: 2 * size}, alloc.Config{Limit: size})
		s := f.Lease()
		kv, err := s.AllocElastic(size)
		f.Must(err)
		if after == "Budget" {
			_, err = f.Budget(t.Context(), func() error { f.Churn(s, idlePages*alloc.ElasticUnit); return nil })
			f.Must(err)
		}
		f.Must(f.Reserve(size))
		var before, now runtime.MemStats
		runtime.ReadMemStats(&before)
		for i := range int64(rounds) {
			f.Must(kv.Back(s, i*alloc.ElasticUnit, alloc.ElasticUnit))
		}
		runtime.ReadMemStats(&now)
		if each := (now.TotalAlloc - before.TotalAlloc) / rounds; each > 4*idlePages {
			t.Errorf("after %s, each Back takes %d bytes of host memory", after, each)
		}
		testalloc.Equal(t, "reserved", f.Stats().Reserved, size)
		f.Must(kv.Free())
	}
}
