package capture_test

import (
	"context"
	"runtime"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
)

func (r *rig) orderedPool(options ...alloc.PoolOption) *capture.Pool {
	r.tb.Helper()
	p, err := capture.NewPool(r.Allocator, "ordered", append(append(options, r.poolOptions()...), capture.CallerOrdered())...)
	r.Must(err)
	remember(r, &r.closers, p.Close)
	return p
}

// announced captures body as other code does.
func (r *rig) announced(s alloc.Stream, pool *capture.Pool, body func()) (*capture.Foreign, rawGraph) {
	r.tb.Helper()
	f, err := capture.Announce(s, pool)
	r.Must(err)
	remember(r, &r.closers, f.Close)
	g := r.rawCapture(s, body)
	r.Must(f.End(g.graph))
	return f, g
}

func (r *rig) allocIn(pool *capture.Pool, s alloc.Stream, size int64) alloc.Buffer {
	r.tb.Helper()
	b, err := pool.Alloc(s, size)
	r.Must(err)
	return b
}

// stitched leaves two holes in the pool, and returns a buffer that needs both.
func (r *rig) stitched(pool *capture.Pool, s alloc.Stream) (b, between alloc.Buffer) {
	r.tb.Helper()
	first, between, last := r.allocIn(pool, s, 64*MiB), r.allocIn(pool, s, 32*MiB), r.allocIn(pool, s, 64*MiB)
	r.Free(first, last)
	return r.allocIn(pool, s, 112*MiB), between
}

func TestOrderedGraphsShareInAnyOrder(t *testing.T) {
	for _, sizes := range [][]int64{{64, 128, 256, 512}, {512, 256, 128, 64}, {128, 512, 64, 256}} {
		each(t, paged, func(r *rig) {
			pool := r.orderedPool()
			var graphs []rawGraph
			for _, size := range sizes {
				r.trim()
				_, g := r.announced(r.s, pool, func() {
					r.scratch(r.s, size*MiB, junk)
					r.filled(r.s, 2*MiB, 1)
				})
				graphs = append(graphs, g)
			}
			r.wantCost(pool, 512*MiB, 538*MiB)
			r.trample(r.s, 512*MiB)
			for _, g := range graphs {
				r.rawLaunch(r.s, g)
			}
		})
	}
}

func TestOrderedPoolReusesAtOnceOnItsStream(t *testing.T) {
	eachForeign(t, anywhere, func(r *rig, s alloc.Stream) {
		pool, other := r.orderedPool(), r.stream()
		b := r.allocIn(pool, s, 8*MiB)
		at := r.On(s, b)
		again := func(when string) {
			r.Free(b)
			elsewhere := r.allocIn(pool, other, 8*MiB)
			if r.On(other, elsewhere) == at {
				r.tb.Errorf("%s, the block went to another stream", when)
			}
			r.Free(elsewhere)
			b = r.allocIn(pool, s, 8*MiB)
			equal(r, "the address "+when, r.On(s, b), at)
			r.Fill(s, b, 1)
		}
		again("before any capture")
		r.announced(s, pool, func() { again("in the first capture") })
		_, g := r.announced(s, pool, func() { again("in the second") })
		again("after both")
		r.rawLaunch(s, g)
		r.expect(s, b, 1)
	})
}

// Servers free a graph's output, and go on reading it by address.
func TestOrderedPoolKeepsFreedAddresses(t *testing.T) {
	each(t, anywhere, func(r *rig) {
		pool, in := r.orderedPool(), r.filled(r.s, MiB, 5)
		var at cuda.DevicePtr
		f, g := r.announced(r.s, pool, func() {
			out, between := r.stitched(pool, r.s)
			at = r.On(r.s, out).Add(out.Size() - MiB)
			r.addAt(r.s, at, r.On(r.s, in), MiB, 1)
			r.Free(out, between)
		})
		r.rawLaunch(r.s, g)
		r.close(f)
		r.settle()
		r.Must(r.SetLimit(r.Stats().Reserved))
		r.wantError("asking for the pool's memory", errorOf(r.s.Alloc(100*MiB)), alloc.ErrOutOfMemory)
		r.addAt(r.s, r.On(r.s, in), at, MiB, 1)
		r.expect(r.s, in, 7)
	})
}

func TestOrderedPoolGoesAfterItsLaunches(t *testing.T) {
	each(t, paged, func(r *rig) {
		pool, other := r.orderedPool(), r.stream()
		survivor, between := r.stitched(pool, r.s)
		f, g := r.announced(r.s, pool, func() {
			r.scratch(r.s, 256*MiB, junk)
			r.Fill(r.s, survivor, 3)
		})
		resume := r.stall(other)
		r.rawLaunch(other, g)
		r.Free(between)
		r.close(f, pool)
		r.trample(r.s, 256*MiB)
		resume()
		r.settle()
		within(r, "the bytes left", r.Snapshot().Pool(pool.ID()).Reserved(), 112*MiB, 114*MiB)
		r.expect(r.s, survivor, 3)
	})
}

func TestOrderedPoolOrdersForks(t *testing.T) {
	each(t, anywhere, func(r *rig) {
		pool, fork := r.orderedPool(), r.stream()
		old, forks := r.allocIn(pool, r.s, 8*MiB), r.allocIn(pool, fork, 8*MiB)
		_, g := r.announced(r.s, pool, func() {
			r.follow(fork, r.s)
			for _, b := range []alloc.Buffer{old, forks} {
				r.Fill(r.s, b, 1)
				r.Check(r.s, b, 1)
			}
			r.Free(old, forks)
			r.scratch(fork, 8*MiB, 2) // not in the block that the origin still reads
			b := r.Alloc(r.s, 8*MiB)
			r.Fill(fork, b, 3) // after the origin's work in that block
			r.Free(b)
			r.scratch(r.s, 8*MiB, 4)
			r.follow(r.s, fork)
		})
		r.rawLaunch(r.s, g)
	})
}

func TestOrderedBuffersWorkOutsideAnOpenCapture(t *testing.T) {
	each(t, paged, func(r *rig) {
		pool, other := r.orderedPool(), r.stream()
		resume := r.stall(r.s)
		earlier := r.allocIn(pool, r.s, MiB)
		r.Fill(r.s, earlier, junk)
		r.Free(earlier)
		b := r.allocIn(pool, r.s, MiB)
		r.announced(r.s, pool, func() {
			r.On(other, r.Alloc(r.s, MiB))
			r.Fill(other, b, 1)
		})
		resume()
		r.expect(other, b, 1)
	})
}

func TestOrderedPoolSurvivesFailedCaptures(t *testing.T) {
	each(t, anywhere, func(r *rig) {
		pool := r.orderedPool()
		for _, begins := range []bool{false, true} {
			f, err := capture.Announce(r.s, pool)
			r.Must(err)
			var b alloc.Buffer
			if begins {
				r.do(r.s, func(raw cuda.Stream) error {
					r.Must(r.Driver().StreamBeginCapture(raw, cuda.CaptureRelaxed))
					b = r.filled(r.s, MiB, junk)
					_ = r.Driver().StreamSynchronize(raw)
					r.wantError("ending", errorOf(r.Driver().StreamEndCapture(raw)), cuda.ErrCaptureInvalidated)
					return nil
				})
			}
			r.Must(f.End(0))
			r.close(f)
			if begins {
				r.Fill(r.s, b, 1)
				r.expect(r.s, b, 1)
			}
		}
	})
}

func TestManyOrderedPools(t *testing.T) {
	each(t, simAndGPU, func(r *rig) {
		n := r.repeats(2000)
		for range n {
			r.announced(r.s, r.orderedPool(), func() { r.filled(r.s, KiB, 1) })
			r.trim()
		}
		within(r, "the reserved bytes", r.Stats().Reserved, 0, int64(n)*2*MiB+16*MiB)
	})
}

func TestAllocAt(t *testing.T) {
	each(t, anywhere, func(r *rig) {
		pool, other := r.orderedPool(), r.stream()
		large, between := r.stitched(pool, r.s)
		buffers := []alloc.Buffer{large, between}
		for _, size := range []int64{300, KiB, 100 * KiB, 5 * MiB} {
			buffers = append(buffers, r.allocIn(pool, r.s, size))
		}
		var places []capture.Place
		var addresses []cuda.DevicePtr
		for _, b := range buffers {
			place, err := pool.PlaceOf(b)
			r.Must(err)
			places, addresses = append(places, place), append(addresses, r.On(r.s, b))
			r.wantError("AllocAt on a live buffer", errorOf(pool.AllocAt(place)), alloc.ErrBusy)
		}
		restore := func() {
			for i, place := range places {
				b, err := pool.AllocAt(place)
				r.Must(err)
				equal(r, "the size", b.Size(), buffers[i].Size())
				equal(r, "the address", r.On(r.s, b), addresses[i])
				buffers[i] = b
			}
			r.CheckBooks()
		}

		// Small buffers take over units that large ones had.
		r.Free(buffers...)
		var small []alloc.Buffer
		for range 1000 {
			small = append(small, r.allocIn(pool, r.s, 64*KiB))
		}
		r.Free(small...)
		restore()

		for i, b := range buffers {
			r.Fill(other, b, uint32(i))
		}
		r.Free(buffers...)
		restore()
		for i, b := range buffers {
			r.expect(r.s, b, uint32(i))
		}
	})
}

func TestOrderedPoolHoldsInputsUntilTold(t *testing.T) {
	each(t, anywhere, func(r *rig) {
		pool := r.orderedPool()
		reading := func() {
			outside, inside := r.filled(r.s, 4*MiB, 1), r.allocIn(pool, r.s, 8*MiB)
			r.announced(r.s, pool, func() { r.add(r.s, inside, outside, 1) })
			r.Free(outside, inside)
		}
		reading()
		equal(r, "the bytes held", r.Stats().Held, 4*MiB)
		r.Must(pool.ReleaseInputs())
		reading()
		equal(r, "the bytes held after ReleaseInputs", r.Stats().Held, 0)
	})
}

func TestOrderedPoolSleeps(t *testing.T) {
	each(t, paged, func(r *rig) {
		pool, other := r.orderedPool(alloc.Sleepable()), r.stream()
		out, _ := r.stitched(pool, r.s)
		f, g := r.announced(r.s, pool, func() { r.Fill(r.s, out, 1) })
		r.rawLaunch(other, g)
		r.close(f)
		r.Must(pool.Sleep(context.Background(), alloc.KeepContents))
		r.settle()
		equal(r, "the bytes reserved in sleep", r.Stats().Reserved, 0)
		r.Must(pool.Wake())
		r.expect(r.s, out, 1)
	})
}

func TestOrderedPoolMisuse(t *testing.T) {
	each(t, onSim, func(r *rig) {
		pool, second := r.orderedPool(), r.orderedPool()
		b := r.allocIn(pool, r.s, MiB)
		place, err := pool.PlaceOf(b)
		r.Must(err)
		r.wantError("Run", errorOf(r.try(r.s, pool, nothing)), alloc.ErrUnsupported)
		r.wantError("Sleep", pool.Sleep(context.Background(), alloc.KeepContents), alloc.ErrUnsupported)
		r.wantError("Alloc from an ordinary pool", errorOf(r.pool.Alloc(r.s, 1)), alloc.ErrUnsupported)
		r.wantError("ReleaseInputs of an ordinary pool", r.pool.ReleaseInputs(), alloc.ErrUnsupported)
		r.wantError("Alloc from no pool", errorOf((*capture.Pool)(nil).Alloc(r.s, 1)), alloc.ErrInvalid)
		r.wantError("Alloc from the zero pool", errorOf(new(capture.Pool).Alloc(r.s, 1)), alloc.ErrInvalid)
		r.wantError("PlaceOf in another pool", errorOf(second.PlaceOf(b)), alloc.ErrInvalid)
		r.wantError("AllocAt in another pool", errorOf(second.AllocAt(place)), alloc.ErrInvalid)
		r.Free(b)
		r.wantError("PlaceOf a freed buffer", errorOf(pool.PlaceOf(b)), alloc.ErrFreed)
		r.announced(r.s, pool, func() {
			r.scratch(r.s, MiB, junk)
			r.wantError("AllocAt in a capture", errorOf(pool.AllocAt(place)), alloc.ErrCapturing)
		})
		r.close(pool)
		r.wantError("AllocAt after Close", errorOf(pool.AllocAt(place)), alloc.ErrClosed)
	})
}

func TestBorrowingJoinsNoCapture(t *testing.T) {
	each(t, paged, func(r *rig) {
		pool, other := r.orderedPool(alloc.PoolLimit(64*MiB)), r.Lease()
		b := r.allocIn(pool, other, 64*MiB)
		r.announced(r.s, pool, func() {
			r.Fill(r.s, b, 1)
			r.Free(b)
			_, err := pool.Alloc(other, 64*MiB)
			testalloc.WantError(r.tb, "allocating what only the capture has freed", err, alloc.ErrOutOfMemory)
			capturing, err := other.Capturing()
			r.Must(err)
			testalloc.Equal(r.tb, "the other stream is capturing", capturing, false)
		})
	})
}

func TestManyOrderedPoolsTakeLittleHostMemory(t *testing.T) {
	each(t, onSim, func(r *rig) {
		large := r.Alloc(r.s, 64<<30)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		const pools = 100
		for range pools {
			r.Free(r.allocIn(r.orderedPool(), r.s, KiB))
		}
		runtime.ReadMemStats(&after)
		if each := (after.TotalAlloc - before.TotalAlloc) / pools; each > 64*KiB {
			r.tb.Errorf("a pool takes %d KiB of the host's memory", each/KiB)
		}
		r.Free(large)
	})
}

func TestOrderedCaptureWaitsForItsOwnPendingBlocks(t *testing.T) {
	each(t, paged, func(r *rig) {
		pool, other := r.orderedPool(alloc.PoolLimit(64*MiB)), r.Lease()
		b := r.allocIn(pool, r.s, 64*MiB)
		r.Fill(other, b, 1)
		r.Free(b)
		r.announced(r.s, pool, func() { r.Churn(r.s, 64*MiB) })
	})
}
