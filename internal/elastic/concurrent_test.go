package elastic_test

import (
	"errors"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

// Workers together never want more than the limit, so none may fail, though each one's memory
// must come from what the others have given back under work that has not run.
func TestWorkersTradeMemoryAtTheLimit(t *testing.T) {
	const workers, most = 4, 8 * unit
	r := newRig(t, testdevice.Sim(t, sim.Config{Lazy: true}), alloc.Config{Limit: workers * most})
	r.Device.Sim.SetHook(func(method string) {
		if method == "MemSetAccess" || method == "EventQuery" {
			runtime.Gosched()
		}
	})
	var group sync.WaitGroup
	for worker := range int64(workers) {
		s, random := r.Lease(), rand.New(rand.NewPCG(uint64(worker), 0))
		use := func(b alloc.Buffer, offset, size int64) error {
			p, err := b.On(s)
			return errors.Join(err, s.Do(func(raw cuda.Stream) error { return r.Device.Fill(raw, p.Add(offset), size, 1) }))
		}
		group.Go(func() {
			for range 150 {
				offset, size := (worker*64+random.Int64N(32))*unit, (1+random.Int64N(most/unit))*unit
				var err error
				switch random.IntN(3) {
				case 0:
					err = errors.Join(r.e.Back(s, offset, size), use(r.e.Buffer(), offset, size), r.e.GiveBack(offset, size))
				case 1:
					own, failure := s.AllocElastic(gib)
					err = errors.Join(failure, own.Back(s, offset, size), use(own.Buffer(), offset, size), own.Free())
				default:
					b, failure := s.Alloc(size)
					err = errors.Join(failure, use(b, 0, size), b.Free())
				}
				if err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	group.Wait()
	testalloc.Equal(t, "live bytes", r.Stats().Live, 0)
}

func TestAFreeInTheMiddleOfBackLeaksNothing(t *testing.T) {
	for _, method := range []string{"MemGetInfo", "MemCreate", "MemSetAccess"} {
		r := simRig(t, alloc.Config{})
		r.Must(r.e.Grow(r.s, unit))
		free := sync.OnceFunc(func() { r.Must(r.e.Free()) })
		r.Device.Sim.SetHook(func(called string) {
			if called == method {
				free()
			}
		})
		testalloc.WantError(t, "backing, with a free during "+method, r.e.Grow(r.s, 4*unit), alloc.ErrFreed)
		r.trim()
		r.wantMemory("afterwards", 0, 0)
		testalloc.Equal(t, "reserved", r.Stats().Reserved, 0)
	}
}
