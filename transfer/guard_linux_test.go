package transfer_test

import (
	"os"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/transfer"
)

// guarded gives the driver each array of a batch just before an unreadable page,
// and unmaps it on return. The process dies if the driver reads more or later.
type guarded struct {
	cuda.Driver
	mappings [][]byte
	batches  int
}

func guard[T any](g *guarded, array []T) []T {
	page, size := os.Getpagesize(), len(array)*int(unsafe.Sizeof(array[0]))
	end := (size/page + 1) * page
	mapping := must(unix.Mmap(-1, 0, end+page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	check(unix.Mprotect(mapping[end:], unix.PROT_NONE))
	g.mappings = append(g.mappings, mapping)
	return append(unsafe.Slice((*T)(unsafe.Pointer(&mapping[end-size])), len(array))[:0], array...)
}

func (g *guarded) MemcpyBatchAsync(dsts, srcs []cuda.DevicePtr, sizes []int64, attrs []cuda.CopyAttributes, attrsIdxs []int64, s cuda.Stream) error {
	err := g.Driver.MemcpyBatchAsync(guard(g, dsts), guard(g, srcs), guard(g, sizes), guard(g, attrs), guard(g, attrsIdxs), s)
	for _, mapping := range g.mappings {
		check(unix.Munmap(mapping))
	}
	if g.mappings = nil; err == nil {
		g.batches++
	}
	return err
}

func TestBatchArraysAgainstAnUnreadablePage(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		if must(d.Driver.DriverGetVersion()) < 12080 {
			t.Skip("the driver has no batch call")
		}
		g := &guarded{Driver: d.Driver}
		r := newRig(t, d, alloc.Config{Driver: g})
		r.tenCopies(transfer.DriverBatch, 1000)
		data, spans := noise(MiB, 1), scattered(4096, 64, MiB)
		dst := r.device(zeros(MiB))
		r.queued(transfer.DriverBatch.Batch(r.s, transfer.Parts(dst, r.pinned(data), spans)))
		r.holds("many copies with one attribute", dst, apply(zeros(MiB), data, spans))
		if g.batches != 2 {
			t.Errorf("the driver ran %d batches, want 2", g.batches)
		}
	})
}
