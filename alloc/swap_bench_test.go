package alloc_test

import (
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

const swappedBytes = 16 << 30

// BenchmarkSwap times each sleep after the first, and each wake, of 16 GiB of weights.
func BenchmarkSwap(b *testing.B) {
	b.Run("sleepable", func(b *testing.B) { benchmarkSwap(b, alloc.Sleepable()) })
	b.Run("read-only", func(b *testing.B) { benchmarkSwap(b, alloc.ReadOnly()) })
	b.Run("one-pinned-copy", benchmarkOneCopy)
}

func benchmarkSwap(b *testing.B, option alloc.PoolOption) {
	f := testalloc.Open(b, testdevice.GPU(b), alloc.Config{})
	s := f.Lease()
	pool, err := f.NewPool("weights", option)
	f.Must(err)
	// The tensors of a layer of a model with 8 billion weights of two bytes.
	layer := []int64{32 * MiB, 8 * MiB, 8 * MiB, 32 * MiB, 112 * MiB, 112 * MiB, 112 * MiB, 8 * KiB, 8 * KiB}
	var tensors []alloc.Buffer
	for left := int64(swappedBytes); left > 0; {
		tensor, err := pool.Alloc(s, min(left, layer[len(tensors)%len(layer)]))
		f.Must(err)
		f.Fill(s, tensor, uint32(len(tensors)))
		tensors, left = append(tensors, tensor), left-tensor.Size()
	}
	f.Must(pool.Sleep(b.Context(), alloc.KeepContents))
	f.Must(pool.Wake())
	var sleeping, waking time.Duration
	for b.Loop() {
		f.Must(errOf(f.TrimPinned(0))) // as the cache's cap would, but not during the sleep
		began := time.Now()
		f.Must(pool.Sleep(b.Context(), alloc.KeepContents))
		asleep := time.Now()
		f.Must(pool.Wake())
		sleeping, waking = sleeping+asleep.Sub(began), waking+time.Since(asleep)
	}
	b.ReportMetric(sleeping.Seconds()*1000/float64(b.N), "ms/sleep")
	b.ReportMetric(waking.Seconds()*1000/float64(b.N), "ms/wake")
	for i, tensor := range tensors {
		f.Check(s, tensor, uint32(i))
	}
	f.Free(tensors...)
}

func benchmarkOneCopy(b *testing.B) {
	f := testalloc.Open(b, testdevice.GPU(b), alloc.Config{})
	s := f.Lease()
	device := f.Alloc(s, swappedBytes)
	host, err := f.AllocPinned(swappedBytes)
	f.Must(err)
	src, err := host.On(s)
	f.Must(err)
	dst := f.On(s, device)
	upload := func() {
		f.Must(s.Do(func(raw cuda.Stream) error { return f.Driver().MemcpyAsync(dst, src, swappedBytes, raw) }))
		f.Sync(s)
	}
	upload()
	for b.Loop() {
		upload()
	}
	f.Free(device)
	f.Must(host.Free())
}
