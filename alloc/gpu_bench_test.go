package alloc_test

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

// A lane is one stream's source and destination.
type lane struct {
	stream   alloc.Stream
	dst, src cuda.DevicePtr
}

const laneSize = 512 * MiB

// scatteredLanes returns lanes whose buffers are all stitched from single pages
// that another stream freed, with its work still queued.
func (f fixture) scatteredLanes(donor alloc.Stream, streams []alloc.Stream) (lanes []lane, buffers []alloc.Buffer) {
	const page = 16 * MiB
	n := 2 * len(streams)
	f.Must(f.SetLimit(2 * int64(n) * laneSize))
	resume := f.Hold(donor)
	defer resume()
	buffers = f.scatter(donor, n*laneSize/page, page)
	for _, s := range streams {
		dst, src := f.Alloc(s, laneSize), f.Alloc(s, laneSize)
		lanes, buffers = append(lanes, lane{s, f.On(s, dst), f.On(s, src)}), append(buffers, dst, src)
	}
	equal(f.tb, "stitches", f.Stats().Stitches, int64(n))
	return lanes, buffers
}

// onLanes queues work on every lane and waits for all of it.
func (f fixture) onLanes(lanes []lane, work func(raw cuda.Stream, l lane, seed uint32) error) time.Duration {
	start := time.Now()
	for i, l := range lanes {
		f.Must(l.stream.Do(func(raw cuda.Stream) error { return work(raw, l, uint32(1000+i)) }))
	}
	for _, l := range lanes {
		f.Sync(l.stream)
	}
	return time.Since(start)
}

// copyAndCheck checks that a kernel's copy arrives on every lane.
func (f fixture) copyAndCheck(lanes []lane) {
	d := f.Device
	f.onLanes(lanes, func(raw cuda.Stream, l lane, seed uint32) error {
		return errors.Join(d.Fill(raw, l.src, laneSize, seed), d.Bandwidth(raw, l.dst, l.src, laneSize))
	})
	f.onLanes(lanes, func(raw cuda.Stream, l lane, seed uint32) error { return d.Check(raw, l.dst, laneSize, seed) })
	equal(f.tb, "wrong words", d.WrongWords(), 0)
}

func TestKernelsOverStitchedAndHandedOverMemory(t *testing.T) {
	each(t, alloc.Config{}, func(_ *testing.T, f fixture) {
		donor := f.Lease()
		lanes, buffers := f.scatteredLanes(donor, []alloc.Stream{f.Lease(), f.Lease(), f.Lease()})
		f.copyAndCheck(lanes)
		theirs := len(buffers) - 2*len(lanes)
		f.checkAndFree(donor, buffers[:theirs]...)
		f.Free(buffers[theirs:]...)
	})
}

// BenchmarkKernelSpeed runs a copy kernel on four streams, in turn over our
// most scattered memory and over cuMemAlloc's, and reports the medians.
func BenchmarkKernelSpeed(b *testing.B) {
	const repeats = 10
	f := open(b, testdevice.GPU(b), alloc.Config{})
	ours, buffers := f.scatteredLanes(f.Lease(), []alloc.Stream{f.Lease(), f.Lease(), f.Lease(), f.Lease()})
	defer f.Free(buffers...)
	plain := slices.Clone(ours)
	for i := range plain {
		for _, p := range []*cuda.DevicePtr{&plain[i].dst, &plain[i].src} {
			f.inContext(func(d cuda.Driver) (err error) { *p, err = d.MemAlloc(laneSize); return err })
			defer f.inContext(func(d cuda.Driver) error { return d.MemFree(*p) })
		}
	}
	f.copyAndCheck(ours)
	f.copyAndCheck(plain)

	var times [2][]time.Duration
	for b.Loop() {
		for i, lanes := range [][]lane{ours, plain} {
			times[i] = append(times[i], f.onLanes(lanes, func(raw cuda.Stream, l lane, _ uint32) (err error) {
				for range repeats {
					err = errors.Join(err, f.Device.Bandwidth(raw, l.dst, l.src, laneSize))
				}
				return err
			}))
		}
	}
	moved := float64(2 * laneSize * repeats * len(ours))
	b.ReportMetric(moved/median(times[0])/1e9, "ours-GB/s")
	b.ReportMetric(moved/median(times[1])/1e9, "cuMemAlloc-GB/s")
	b.ReportMetric(100*median(times[1])/median(times[0]), "%-of-cuMemAlloc")
}

// median returns seconds.
func median(times []time.Duration) float64 {
	return slices.Sorted(slices.Values(times))[len(times)/2].Seconds()
}

// BenchmarkPin4GiB pins with an empty cache, in turn with cuMemHostAlloc, and
// reports the medians. Run it with -benchtime=3x.
func BenchmarkPin4GiB(b *testing.B) {
	f := open(b, testdevice.GPU(b), alloc.Config{PinnedCache: 8 * GiB})
	var ours, theirs []time.Duration
	for b.Loop() {
		start := time.Now()
		p := f.pin(4 * GiB)
		ours = append(ours, time.Since(start))
		f.Must(errors.Join(p.Free(), errOf(f.TrimPinned(0))))
		equal(b, "pinned between rounds", f.Stats().PinnedReserved, 0)

		f.inContext(func(d cuda.Driver) error {
			start := time.Now()
			p, err := d.MemHostAlloc(4 * GiB)
			if theirs = append(theirs, time.Since(start)); err != nil {
				return err
			}
			return d.MemFreeHost(p)
		})
	}
	b.ReportMetric(1e3*median(ours), "ours-ms")
	b.ReportMetric(1e3*median(theirs), "cuMemHostAlloc-ms")
	b.ReportMetric(median(theirs)/median(ours), "times-faster")
}
