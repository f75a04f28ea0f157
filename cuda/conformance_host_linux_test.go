package cuda_test

import (
	"bytes"
	"os"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

func (r *rig) hostPages(size int) []byte {
	data, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	r.must(err)
	r.later("munmap", func() error { return unix.Munmap(data) })
	return data
}

func TestConformanceHostPages(t *testing.T) {
	conform(t, "copies reach registered memory at its host address", func(r *rig) {
		s, p, data := r.stream(), r.memory(), r.hostPages(page)
		base := unsafe.Pointer(&data[0])
		r.must(r.MemHostRegister(base, page))
		r.later("MemHostUnregister", func() error { return r.MemHostUnregister(base) })
		r.must(r.kernels.Fill(s, p, page, 3), r.MemcpyAsync(hostPtr(base), p, page, s), r.StreamSynchronize(s))
		same(r, "the bytes arrived", bytes.Equal(data, testdevice.Pattern(page, 3)), true)
	})
	conform(t, "unregistering waits for every stream", func(r *rig) {
		s, base := r.stream(), unsafe.Pointer(&r.hostPages(page)[0])
		r.must(r.MemHostRegister(base, page))
		r.waitsForHeldWork("MemHostUnregister", s, func() error { return r.MemHostUnregister(base) })
	})
	conform(t, "a batch reads one index for each attribute", func(r *rig) {
		r.needBatches()
		s, dst, src := r.stream(), r.memory(), r.memory()
		size := os.Getpagesize()
		data := r.hostPages(2 * size)
		r.must(unix.Mprotect(data[size:], unix.PROT_NONE))
		lastWord := unsafe.Slice((*int64)(unsafe.Pointer(&data[size-8])), 1)
		dsts, srcs, sizes := slicedCopy(dst, src, 4096, page/4096)
		r.must(r.kernels.Fill(s, src, page, 1), r.MemcpyBatchAsync(dsts, srcs, sizes, inStreamOrder, lastWord, s))
		r.holds("from the batch", s, dst, page, 1)
	})
}
