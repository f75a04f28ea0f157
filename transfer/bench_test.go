package transfer_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/transfer"
)

// A rival is one way to do a benchmark's job.
type rival struct {
	name string
	run  func()
}

// compare runs the rivals in shuffled turns, since each leaves the caches in its own
// state. After a warm-up, it reports for each the rate of its median time from the
// call until the stream is idle.
func (r *rig) compare(b *testing.B, bytes int64, rivals ...rival) {
	synchronize := r.Driver().StreamSynchronize
	times := make([][]time.Duration, len(rivals))
	random := rand.New(rand.NewPCG(1, 1))
	round := func() {
		for _, i := range random.Perm(len(rivals)) {
			start := time.Now()
			rivals[i].run()
			r.Must(r.s.Do(synchronize))
			times[i] = append(times[i], time.Since(start))
		}
	}
	round()
	for b.Loop() {
		round()
	}
	b.ReportMetric(0, "ns/op")
	for i, rival := range rivals {
		b.ReportMetric(float64(bytes)/float64(median(times[i][1:])), rival.name+"-GB/s")
	}
}

func median(times []time.Duration) time.Duration {
	return slices.Sorted(slices.Values(times))[len(times)/2]
}

// benchSpan is the size of the buffers that copies are scattered over.
const benchSpan = 512 * MiB

// A direction is two buffers of benchSpan bytes.
type direction struct {
	name     string
	dst, src cuda.DevicePtr
	parts    func([]transfer.Span) transfer.Group
}

func between[D, S transfer.Memory](r *rig, name string, dst D, src S) direction {
	return direction{name, r.On(r.s, testalloc.AsBuffer(dst)), r.On(r.s, testalloc.AsBuffer(src)),
		func(spans []transfer.Span) transfer.Group { return transfer.Parts(dst, src, spans) }}
}

func (r *rig) directions() []direction {
	data := noise(benchSpan, 1)
	x, y, host := r.device(data), r.device(data), r.pinned(data)
	return []direction{between(r, "to-device", x, host), between(r, "to-host", host, x), between(r, "on-device", y, x)}
}

// compareBatches sets each of our methods, checks included, against the driver's
// own call on arrays that are made beforehand, and against one contiguous copy.
func (r *rig) compareBatches(b *testing.B, d direction, spans []transfer.Span) {
	var dsts, srcs []cuda.DevicePtr
	var sizes []int64
	var total int64
	for _, c := range spans {
		dsts, srcs, sizes, total = append(dsts, d.dst.Add(c.Dst)), append(srcs, d.src.Add(c.Src)), append(sizes, c.Size), total+c.Size
	}
	attrs, firsts := []cuda.CopyAttributes{{SourceOrder: cuda.SourceInStreamOrder}}, []int64{0}
	direct := func(f func(cuda.Stream) error) func() { return func() { r.Must(r.s.Do(f)) } }
	rivals := []rival{
		{"contiguous", direct(func(raw cuda.Stream) error { return r.Driver().MemcpyAsync(d.dst, d.src, total, raw) })},
		{"cuMemcpyBatchAsync", direct(func(raw cuda.Stream) error { return r.Driver().MemcpyBatchAsync(dsts, srcs, sizes, attrs, firsts, raw) })},
	}
	for _, m := range methods {
		rivals = append(rivals, rival{m.String(), func() { r.Must(second(m.Batch(r.s, d.parts(spans)))) }})
	}
	r.compare(b, total, rivals...)
}

func second(_ alloc.Event, err error) error { return err }

// BenchmarkScattered moves 128 MiB in shuffled blocks of one size.
func BenchmarkScattered(b *testing.B) {
	const total = 128 * MiB
	r := gpuRig(b)
	for _, d := range r.directions() {
		for _, size := range []int64{4, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 16384} {
			b.Run(fmt.Sprintf("%s/%dKiB", d.name, size), func(b *testing.B) {
				r.compareBatches(b, d, scattered(int(total/KiB/size), size*KiB, benchSpan))
			})
		}
		b.Run(d.name+"/unaligned", func(b *testing.B) { r.compareBatches(b, d, scattered(total/16381, 16381, benchSpan)) })
	}
}

// BenchmarkShortLists shows the fixed cost of each method.
func BenchmarkShortLists(b *testing.B) {
	r := gpuRig(b)
	for _, d := range r.directions() {
		for _, size := range []int64{4, 64, 1024} {
			for _, count := range []int{1, 2, 4, 16, 64} {
				b.Run(fmt.Sprintf("%s/%dx%dKiB", d.name, count, size), func(b *testing.B) {
					r.compareBatches(b, d, scattered(count, size*KiB, benchSpan))
				})
			}
		}
	}
}

func BenchmarkGoSlice(b *testing.B) {
	r, all := gpuRig(b), noise(GiB, 1)
	whole := r.device(all)
	for _, size := range []int64{4 * KiB, 256 * KiB, MiB, 4 * MiB, 32 * MiB, GiB} {
		data, x, p := all[:size], must(whole.Slice(0, size)), r.On(r.s, whole)
		b.Run(fmt.Sprintf("%dKiB", size/KiB), func(b *testing.B) {
			r.compare(b, size,
				rival{"Upload", func() { r.Must(second(transfer.Upload(r.ctx, r.s, x, data))) }},
				rival{"cuMemcpyHtoD", func() {
					r.Must(r.s.Do(func(raw cuda.Stream) error { return r.Driver().MemcpyHtoDAsync(p, data, raw) }))
				}},
				rival{"Download", func() { r.Must(transfer.Download(r.ctx, r.s, data, x)) }},
				rival{"cuMemcpyDtoH", func() {
					r.Must(r.s.Do(func(raw cuda.Stream) error { return r.Driver().MemcpyDtoHAsync(data, p, raw) }))
				}})
		})
	}
}

// arithmetic keeps every multiprocessor's floating-point units busy.
const arithmetic = `.version 6.0
.target sm_50
.address_size 64
.visible .entry arithmetic(.param .u64 out)
{
	.reg .pred p;
	.reg .u32 n;
	.reg .f32 x, y;
	.reg .u64 at;
	mov.u32 n, %tid.x;
	cvt.rn.f32.u32 x, n;
	add.f32 y, x, 0.5;
	mov.u32 n, 0;
again:
	fma.rn.f32 x, x, 0.5, 1.0;
	fma.rn.f32 y, y, 0.25, 1.0;
	add.u32 n, n, 1;
	setp.lt.u32 p, n, 2048;
	@p bra again;
	add.f32 x, x, y;
	setp.lt.f32 p, x, 0.0; // never, but the compiler cannot know
	ld.param.u64 at, [out];
	@p st.global.f32 [at], x;
	ret;
}`

// copyUntil keeps two batches in flight on s until stop is closed, and returns
// how many it finished.
func (r *rig) copyUntil(stop <-chan struct{}, s alloc.Stream, m transfer.Method, g transfer.Group) (finished int) {
	for last := must(m.Batch(s, g)); ; finished++ {
		next := must(m.Batch(s, g))
		check(last.Wait(r.ctx))
		select {
		case <-stop:
			return finished
		default:
			last = next
		}
	}
}

// BenchmarkBesideCompute reports how much longer kernels that fill the GPU take
// while a more urgent stream copies blocks of 64 KiB without pause, and the copies' rate.
func BenchmarkBesideCompute(b *testing.B) {
	const launches, blocks, block = 50, 512, 64 * KiB
	r := gpuRig(b)
	d, directions, side := r.Driver(), r.directions(), r.Lease(alloc.Priority(-1))
	x := r.Alloc(r.s, 2*GiB)
	defer r.Free(x)
	p := r.On(r.s, x)
	var function cuda.Function
	r.Must(r.s.Do(func(cuda.Stream) (err error) {
		function, err = d.ModuleGetFunction(must(d.ModuleLoadData([]byte(arithmetic))), "arithmetic")
		return err
	}))
	shape := cuda.LaunchShape{Grid: [3]uint32{16384}, Block: [3]uint32{256}}
	for _, kernel := range []struct {
		name   string
		launch func(cuda.Stream) error
	}{
		{"arithmetic", func(raw cuda.Stream) error { return d.LaunchKernel(function, shape, raw, uint64(p)) }},
		{"memory-bound", func(raw cuda.Stream) error { return r.Device.Bandwidth(raw, p, p.Add(GiB), GiB) }},
	} {
		compute := func() time.Duration {
			start := time.Now()
			for range launches {
				check(r.s.Do(kernel.launch))
			}
			check(r.s.Sync(r.ctx))
			return time.Since(start)
		}
		for _, dir := range directions[:2] {
			group := dir.parts(scattered(blocks, block, benchSpan))
			for _, m := range []transfer.Method{transfer.Kernel, transfer.DriverBatch} {
				b.Run(fmt.Sprintf("%s/%s/%v", kernel.name, dir.name, m), func(b *testing.B) {
					check(must(m.Batch(side, group)).Wait(r.ctx))
					compute()
					var alone, beside time.Duration
					var batches int
					for b.Loop() {
						alone += compute()
						var copier sync.WaitGroup
						stop := make(chan struct{})
						copier.Go(func() { batches += r.copyUntil(stop, side, m, group) })
						beside += compute()
						close(stop)
						copier.Wait()
						check(side.Sync(r.ctx))
					}
					b.ReportMetric(0, "ns/op")
					b.ReportMetric(100*(float64(beside)/float64(alone)-1), "%-slower")
					b.ReportMetric(float64(batches*blocks*block)/float64(beside), "copy-GB/s")
				})
			}
		}
	}
}

// noLaunches is a driver on which the copy kernel takes no time.
type noLaunches struct{ cuda.Driver }

func (noLaunches) LaunchKernel(cuda.Function, cuda.LaunchShape, cuda.Stream, ...uint64) error {
	return nil
}

// BenchmarkPlanning is the host's share of a batch: checking, sorting and listing.
// It needs no GPU.
func BenchmarkPlanning(b *testing.B) {
	const span, size = 4 * GiB, 4 * KiB
	d := testdevice.Sim(b, sim.Config{})
	r := newRig(b, d, alloc.Config{Driver: noLaunches{d.Driver}})
	dst, src := r.Alloc(r.s, span), r.Alloc(r.s, span)
	defer r.Free(dst, src)
	for _, count := range []int{1 << 4, 1 << 8, 1 << 12, 1 << 15, 1 << 19} {
		spans := scattered(count, size, span)
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				must(transfer.Kernel.Batch(r.s, transfer.Parts(dst, src, spans)))
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*count), "ns/copy")
		})
	}
}
