package fuzz

import (
	"flag"
	"math/rand/v2"
	"runtime"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

var steadyCalls = flag.Int64("calls", 300_000, "how many allocations and frees the steady-state test makes")

// A footprint is the most that was held of each resource over some time.
type footprint struct {
	HostBytes, DeviceBytes, PinnedBytes, AddressBytes int64
	Handles, Mappings, Streams, Events, Graphs        int
}

func (f *footprint) include(u sim.Usage) {
	f.DeviceBytes, f.PinnedBytes = max(f.DeviceBytes, u.PhysicalBytes), max(f.PinnedBytes, u.HostBytes)
	f.AddressBytes, f.Mappings = max(f.AddressBytes, u.AddressBytes), max(f.Mappings, u.Mappings)
	f.Handles, f.Streams = max(f.Handles, u.Handles+u.PlainAllocs), max(f.Streams, u.Streams)
	f.Events, f.Graphs = max(f.Events, u.Events), max(f.Graphs, u.Graphs+u.Execs)
}

// TestSteadyState repeats a round of a server's life. Whatever is held in the first
// fifth of the run must be enough for the rest.
func TestSteadyState(t *testing.T) {
	if testing.Short() {
		t.Skip("it makes a long run of calls on one goroutine")
	}
	d := testdevice.Sim(t, sim.Config{Memory: 4096 * miB})
	f := testalloc.Open(t, d, alloc.Config{History: 1024, Stacks: alloc.SampledStacks})
	d.Enter()
	streams := []alloc.Stream{f.Lease(), f.Lease()}
	runUntil := func(calls int64) (most footprint) {
		for stats := f.Stats(); stats.Allocs+stats.Frees < calls; stats = f.Stats() {
			churn(f, streams)
			most.include(d.Sim.Usage())
			visit(f)
		}
		var host runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&host)
		most.HostBytes = int64(host.HeapAlloc)
		return most
	}
	early := runUntil(*steadyCalls / 5)
	late := runUntil(*steadyCalls)
	t.Logf("in the first fifth of %d calls: %+v", *steadyCalls, early)
	t.Logf("in the rest: %+v", late)
	const noise = 64 * kiB // the runtime's own
	if late.HostBytes > early.HostBytes+noise || late.DeviceBytes > early.DeviceBytes || late.PinnedBytes > early.PinnedBytes ||
		late.AddressBytes > early.AddressBytes || late.Handles > early.Handles || late.Mappings > early.Mappings ||
		late.Streams > early.Streams || late.Events > early.Events || late.Graphs > early.Graphs {
		t.Error("something grew")
	}
}

var churnSizes = func() (all []int64) {
	for i := range sizes.names {
		all = append(all, sizes.bytes(i))
	}
	return all
}()

// churn makes the same few thousand allocations each time, some used across streams.
func churn(f *testalloc.Fixture, streams []alloc.Stream) {
	r := rand.New(rand.NewPCG(1, 0))
	var live [32]alloc.Buffer
	for range 2000 {
		i := r.IntN(len(live))
		f.Free(live[i])
		live[i] = f.Alloc(streams[i%2], churnSizes[r.IntN(len(churnSizes))])
		if r.IntN(64) == 0 {
			f.On(streams[1-i%2], live[i])
		}
	}
	f.Free(live[:]...)
}

// visit is all that comes and goes in a round: a lease, pools, a graph, pinned
// memory, a trim and an adopted stream.
func visit(f *testalloc.Fixture) {
	f.Must(useEverything(f.Allocator))
	raw, err := f.Driver().StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
	f.Must(err)
	s, err := f.Adopt(raw)
	f.Must(err)
	f.Free(f.Alloc(s, 3*miB))
	f.Must(s.Release())
	f.Must(f.Driver().StreamDestroy(raw))
}
