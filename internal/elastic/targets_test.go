package elastic_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

// Each workload here has a test of its counts on the simulated device, and a benchmark on the GPU.

func TestBackingMakesOnlyTheBareCalls(t *testing.T) {
	r := simRig(t, alloc.Config{})
	r.Must(r.e.Grow(r.s, 8*unit))
	d := r.Device.Sim
	counts := func() [4]int {
		waits := d.Calls("EventSynchronize", "StreamSynchronize", "CtxSynchronize", "MemFree")
		return [4]int{d.Calls("MemCreate"), d.Calls("MemMap"), d.Calls("MemSetAccess"), waits}
	}
	testalloc.Equal(t, "creates, maps, grants and waits", counts(), [4]int{8, 8, 1, 0})
	r.Must(errors.Join(r.e.GiveBack(0, 8*unit), r.e.Back(r.s, 100*unit, 8*unit)))
	testalloc.Equal(t, "the same, after moving those pages", counts(), [4]int{8, 16, 2, 0})
}

func median(times []time.Duration) float64 {
	slices.Sort(times)
	return float64(times[len(times)/2]) / float64(time.Microsecond)
}

func timed(f func()) time.Duration {
	start := time.Now()
	f()
	return time.Since(start)
}

// BenchmarkBack compares Back with the driver's own calls, for pages like the allocator's
// (exportable and fit for RDMA) and for pages with no options. All make new pages, in an order
// that rotates, while a kernel is stuck on the stream.
func BenchmarkBack(b *testing.B) {
	for _, size := range []int64{unit, 32 * mib, 512 * mib} {
		b.Run(fmt.Sprintf("%dMiB", size/mib), func(b *testing.B) {
			r := newRig(b, testdevice.GPU(b), alloc.Config{})
			r.Must(r.e.Back(r.s, gib-unit, unit)) // every side keeps a neighbour, and with it its page tables
			same, simplest := newBareRange(r, (*core.Allocator)(r.Allocator).Heap().Device.PageOptions), newBareRange(r, cuda.MemOptions{})
			sides := [...]func(){func() { r.Must(r.e.Grow(r.s, size)) }, func() { same.back(0, size) }, func() { simplest.back(0, size) }}
			var times [len(sides)][]time.Duration
			var givingBack []time.Duration
			for round := 0; b.Loop(); round++ {
				resume := r.Hold(r.s)
				for turn := range sides {
					i := (round + turn) % len(sides)
					times[i] = append(times[i], timed(sides[i]))
				}
				givingBack = append(givingBack, timed(func() { r.Must(r.e.GiveBack(0, size)) }))
				resume()
				r.Sync(r.s)
				r.trim()
				same.release(0, size)
				simplest.release(0, size)
			}
			b.ReportMetric(median(times[0]), "Back-µs")
			b.ReportMetric(median(times[1]), "bare-µs")
			b.ReportMetric(median(times[2]), "bare-no-options-µs")
			b.ReportMetric(median(givingBack), "GiveBack-µs")
		})
	}
}

// A bareRange is 1 GiB of addresses that the driver's calls back directly.
type bareRange struct {
	rig
	options cuda.MemOptions
	base    cuda.DevicePtr
	handles [gib / unit]cuda.MemHandle
}

func newBareRange(r rig, options cuda.MemOptions) *bareRange {
	b := &bareRange{rig: r, options: options}
	r.Must(r.Do(func() (err error) {
		b.base, err = r.Driver().MemAddressReserve(gib, unit)
		return err
	}))
	b.back(gib-unit, unit)
	r.tb.Cleanup(func() {
		b.release(gib-unit, unit)
		r.Must(r.Do(func() error { return r.Driver().MemAddressFree(b.base, gib) }))
	})
	return b
}

func (b *bareRange) back(offset, size int64) {
	d := b.Driver()
	b.Must(b.Do(func() (err error) {
		for at := offset; at < offset+size; at += unit {
			b.handles[at/unit], err = d.MemCreateWithOptions(unit, 0, b.options)
			b.Must(err)
			b.Must(d.MemMap(b.base.Add(at), unit, b.handles[at/unit]))
		}
		return d.MemSetAccess(b.base.Add(offset), size, []cuda.Device{0})
	}))
}

func (b *bareRange) release(offset, size int64) {
	b.Must(b.Do(func() error {
		err := b.Driver().MemUnmap(b.base.Add(offset), size)
		for _, handle := range b.handles[offset/unit:][:size/unit] {
			err = errors.Join(err, b.Driver().MemRelease(handle))
		}
		return err
	}))
}

// growTo60GiB grows a cache in uneven steps, and writes the end of each. It returns the peak
// of reserved bytes, and how far the device's free memory fell, over the cache's size.
func growTo60GiB(r rig) (reserved, onDevice float64) {
	const size = 60 * gib
	r.Must(r.e.Grow(r.s, unit))
	r.Fill(r.s, r.view(r.e, 0, 1), 1) // the kernel's own memory is not the cache's
	r.Sync(r.s)
	r.Must(r.e.Free())
	r.trim()
	r.ResetPeaks()
	cache, free := r.elastic(r.s.AllocElastic(size)), r.Snapshot().Device.Free
	random := rand.New(rand.NewPCG(1, 2))
	for backed := int64(0); backed < size; {
		backed = min(size, backed+1+random.Int64N(100*mib))
		r.Must(cache.Grow(r.s, backed))
		end, err := cache.Buffer().Slice(cache.Backed()-256, 256)
		r.Must(err)
		r.Fill(r.s, end, 1)
	}
	r.Sync(r.s)
	return float64(r.Stats().PeakReserved) / size, float64(free-r.Snapshot().Device.Free) / size
}

func TestACacheOf60GiBPeaksAtItsSize(t *testing.T) {
	reserved, onDevice := growTo60GiB(newRig(t, testdevice.Sim(t, sim.Config{Memory: 80 * gib}), alloc.Config{}))
	testalloc.Equal(t, "the peak over the size, by the allocator and by the device", [2]float64{reserved, onDevice}, [2]float64{1, 1})
}

// once skips a benchmark that fills the device, unless it is to run a single time.
func once(b *testing.B) {
	if b.N > 1 {
		b.Skip("run it with -benchtime 1x")
	}
}

func BenchmarkGrowTo60GiB(b *testing.B) {
	once(b)
	r := newRig(b, testdevice.GPU(b), alloc.Config{})
	b.ResetTimer()
	reserved, onDevice := growTo60GiB(r)
	b.StopTimer()
	b.ReportMetric(reserved, "peak/size")
	b.ReportMetric(onDevice, "device/size")
}

// An engine allocates as a language model's server does: two prefills at once on two streams,
// and decode steps in graphs. Its kernels touch only the ends of each buffer.
type engine struct {
	rig
	streams    [2]alloc.Stream
	width      int64
	pool       *capture.Pool
	lends      bool // the prefills take turns, in the graphs' scratch
	graphs     []*capture.Graph
	live, peak int64 // the bytes of the prefills' buffers
}

const mostTokens = 8192

func (e *engine) touch(s alloc.Stream, b alloc.Buffer) {
	end, err := b.Slice((b.Size()-4)&^3, 4)
	e.Must(err)
	e.Fill(s, end, 1)
}

// layer runs a layer for each of some streams, a buffer of each in turn.
func (e *engine) layer(streams []alloc.Stream, tokens ...int64) error {
	// Each buffer has so many eighths of the width for a token, and one may go once it is made.
	steps := []struct{ eighths, frees int64 }{{16, -1}, {16, -1}, {24, 1}, {1, -1}, {16, 2}, {112, 4}, {56, 5}, {16, 6}}
	buffers := make([][8]alloc.Buffer, len(streams))
	free := func(b *alloc.Buffer) {
		e.live -= b.Size()
		e.Free(*b)
		*b = alloc.Buffer{}
	}
	defer func() {
		for i := range len(streams) * 8 {
			free(&buffers[i/8][i%8])
		}
	}()
	for n, step := range steps {
		for i, s := range streams {
			b, err := s.Alloc(tokens[i] * e.width * step.eighths / 8)
			if err != nil {
				return err
			}
			buffers[i][n], e.live = b, e.live+b.Size()
			e.peak = max(e.peak, e.live)
			e.touch(s, b)
		}
		for i := range streams {
			if step.frees >= 0 {
				free(&buffers[i][step.frees])
			}
		}
	}
	return nil
}

func (e *engine) prefill(tokens ...int64) (err error) {
	if !e.lends {
		return e.layer(e.streams[:], tokens...)
	}
	for i, s := range e.streams {
		err = errors.Join(err, e.pool.Lend(s, func(*capture.Lent) error { return e.layer([]alloc.Stream{s}, tokens[i]) }))
	}
	return err
}

func (e *engine) warmUp(cache alloc.Elastic) error {
	e.pool = e.graphPool()
	for batch := int64(1); batch <= 256; batch *= 2 {
		g, err := capture.Run(e.tb.Context(), e.s, e.pool, func(*capture.Scope) error {
			e.touch(e.s, e.view(cache, 0, 1))
			return e.layer([]alloc.Stream{e.s}, batch)
		})
		if err != nil {
			return err
		}
		e.graphs = append(e.graphs, g)
	}
	return errors.Join(cache.Grow(e.s, unit), e.graphs[0].Launch(e.s), e.prefill(mostTokens, mostTokens))
}

// serveOnABudget sizes a cache by the budget, fills it, and serves requests. It returns how many
// failed, and the share of the memory that held no buffer or scratch even at the busiest moment.
func serveOnABudget(r rig, width int64, requests int, lends bool) (failures int, unused float64) {
	e := &engine{rig: r, streams: [2]alloc.Stream{r.s, r.Lease()}, width: width, lends: lends}
	random := rand.New(rand.NewPCG(uint64(width), 3))
	for range 40 {
		weights := r.Alloc(r.s, 1+random.Int64N(width*width*4))
		defer r.Free(weights)
	}
	cache := r.elastic(r.s.AllocElastic(256 * gib))
	budget, err := r.Budget(r.tb.Context(), func() error { return e.warmUp(cache) })
	r.Must(err)
	r.Must(cache.Grow(r.s, budget))
	e.peak = 0
	tokens := func() int64 { // short, anything, or near the longest
		return [...]int64{1 + random.Int64N(300), 1 + random.Int64N(mostTokens), mostTokens - random.Int64N(1<<random.IntN(9))}[random.IntN(3)]
	}
	for range requests / 2 {
		if err := e.prefill(tokens(), tokens()); errors.Is(err, alloc.ErrOutOfMemory) {
			failures++
		} else {
			r.Must(err)
		}
		r.Must(e.graphs[random.IntN(len(e.graphs))].Launch(r.s))
		if random.IntN(4) == 0 {
			r.Sync(e.streams[random.IntN(2)])
		}
	}
	r.Sync(e.streams[:]...)
	stats := r.Stats()
	limit := stats.Limit
	if limit == 0 {
		limit = stats.Reserved + r.Snapshot().Device.Free
	}
	busiest := stats.Scratch + e.peak
	if lends {
		busiest = e.peak
	}
	return failures, float64(limit-stats.Live-busiest) / float64(limit)
}

func TestABudgetLeavesNoFailureAndLittleUnused(t *testing.T) {
	for name, c := range map[string]struct {
		device       sim.Config
		limit, width int64
		requests     int
		lends        bool
	}{
		"a limit":               {sim.Config{Memory: 80 * gib}, 12 * gib, 2560, 10_000, false},
		"work that lags behind": {sim.Config{Memory: 80 * gib, Lazy: true}, 6 * gib, 1000, 1000, false},
		"the whole device":      {sim.Config{Memory: 40 * gib}, 0, 5120, 1000, false},
		"lent scratch":          {sim.Config{Memory: 80 * gib, Lazy: true}, 8 * gib, 3000, 2000, true},
	} {
		t.Run(name, func(t *testing.T) {
			failures, unused := serveOnABudget(newRig(t, testdevice.Sim(t, c.device), alloc.Config{Limit: c.limit}), c.width, c.requests, c.lends)
			if t.Logf("%.2f%% unused", 100*unused); failures > 0 || unused >= 0.01 {
				t.Errorf("%d requests failed, with %.2f%% of the memory unused", failures, 100*unused)
			}
		})
	}
}

func BenchmarkBudget(b *testing.B) {
	for name, limit := range map[string]int64{"16GiB": 16 * gib, "16GiB-lent": 16 * gib, "device": 0} {
		b.Run(name, func(b *testing.B) {
			once(b)
			failures, unused := serveOnABudget(newRig(b, testdevice.GPU(b), alloc.Config{Limit: limit}), 4096, 10_000, name == "16GiB-lent")
			b.ReportMetric(float64(failures), "failures")
			b.ReportMetric(100*unused, "%unused")
		})
	}
}
