package cuda_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

var deviceZero = []cuda.Device{0}

// reserve returns addresses for some pages.
func (r *rig) reserve(pages int64) cuda.DevicePtr {
	p, err := r.MemAddressReserve(pages*page, 0)
	r.must(err)
	r.later("MemAddressFree", func() error { return r.MemAddressFree(p, pages*page) })
	return p
}

func (r *rig) handle(pages int64) cuda.MemHandle {
	h, err := r.MemCreate(pages*page, 0)
	r.must(err)
	r.later("MemRelease", func() error { return r.MemRelease(h) })
	return h
}

// mapPages maps one-page handles side by side, and opens them in one call.
func (r *rig) mapPages(p cuda.DevicePtr, handles ...cuda.MemHandle) {
	r.t.Helper()
	for i, h := range handles {
		r.must(r.MemMap(p.Add(int64(i)*page), page, h))
	}
	r.must(r.MemSetAccess(p, int64(len(handles))*page, deviceZero))
}

// window maps one-page handles at fresh addresses until the case ends.
func (r *rig) window(handles ...cuda.MemHandle) cuda.DevicePtr {
	p := r.reserve(int64(len(handles)))
	r.mapPages(p, handles...)
	r.later("MemUnmap", func() (err error) {
		for i := range handles {
			err = errors.Join(err, r.MemUnmap(p.Add(int64(i)*page), page))
		}
		return err
	})
	return p
}

func (r *rig) freeBytes() int64 {
	free, _, err := r.MemGetInfo()
	r.must(err)
	return free
}

func TestConformancePlainMemory(t *testing.T) {
	conform(t, "freeing waits for every stream and allocating does not", func(r *rig) {
		s := r.stream()
		resume := r.kernels.Hold(s)
		p, err := r.MemAlloc(page)
		host, hostErr := r.MemHostAlloc(page)
		resume()
		r.must(err, hostErr)
		r.waitsForHeldWork("MemFree", s, func() error { return r.MemFree(p) })
		r.waitsForHeldWork("MemFreeHost", s, func() error { return r.MemFreeHost(host) })
	})
	conform(t, "more than the device has is refused", func(r *rig) {
		total, err := r.DeviceTotalMem(0)
		r.must(err)
		size := (total/page + 512) * page
		r.want("MemAlloc", errorOf(r.MemAlloc(size)), cuda.ErrOutOfMemory)
		r.want("MemCreate", errorOf(r.MemCreate(size, 0)), cuda.ErrOutOfMemory)
	})
	conform(t, "IPC exports plain memory only, to other processes only", func(r *rig) {
		r.want("exporting mapped memory", errorOf(r.IpcGetMemHandle(r.window(r.handle(1)))), cuda.ErrInvalidValue)
		h, err := r.IpcGetMemHandle(r.memory())
		r.must(err)
		r.want("opening our own handle", errorOf(r.IpcOpenMemHandle(h)), cuda.ErrInvalidContext)
	})
}

func TestConformanceVirtualMemory(t *testing.T) {
	conform(t, "handles and mappings are whole pages", func(r *rig) {
		granularity, err := r.MemGetAllocationGranularity(0)
		r.must(err)
		same(r, "granularity", granularity, page)
		r.want("creating half a page", errorOf(r.MemCreate(page/2, 0)), cuda.ErrInvalidValue)
		p, h := r.reserve(2), r.handle(2)
		r.want("mapping part of a handle", r.MemMap(p, page, h), cuda.ErrNotSupported)
		r.must(r.MemMap(p, 2*page, h))
		r.want("mapping over a mapping", r.MemMap(p, 2*page, h), cuda.ErrInvalidValue)
		r.want("unmapping part of a mapping", r.MemUnmap(p, page), cuda.ErrInvalidValue)
		r.must(r.MemUnmap(p, 2*page))
	})
	conform(t, "a run of mappings is unmapped in one call", func(r *rig) {
		s, p, handles := r.stream(), r.reserve(3), []cuda.MemHandle{r.handle(1), r.handle(1), r.handle(1)}
		for seed := range uint32(2) { // mapping again shows that all three went
			r.mapPages(p, handles...)
			r.must(r.kernels.Fill(s, p, 3*page, seed))
			r.holds("in the run", s, p, 3*page, seed)
			r.must(r.MemUnmap(p, 3*page))
		}
	})
	conform(t, "one page is unmapped out of a run", func(r *rig) {
		s, middle := r.stream(), r.handle(1)
		p := r.window(r.handle(1), middle, r.handle(1))
		r.must(r.kernels.Fill(s, p, 3*page, 1), r.StreamSynchronize(s), r.MemUnmap(p.Add(page), page))
		r.holds("beside the hole", s, p, page, 1)
		r.mapPages(p.Add(page), middle)
		r.holds("with the page back", s, p, 3*page, 1)
	})
	conform(t, "no call waits for running work", func(r *rig) {
		s, p := r.stream(), r.reserve(1)
		r.kernels.Hold(s)
		r.must(r.cycleAPage(p))
		done, err := r.StreamQuery(s)
		r.must(err)
		same(r, "the held stream is done", done, false)
	})
	conform(t, "a released handle lasts while it is mapped", func(r *rig) {
		s, p := r.stream(), r.reserve(1)
		h, err := r.MemCreate(page, 0)
		r.must(err)
		r.mapPages(p, h)
		r.must(r.MemRelease(h), r.kernels.Fill(s, p, page, 4))
		r.holds("in the released page", s, p, page, 4)
		r.must(r.MemUnmap(p, page))
	})
	conform(t, "two addresses of a page agree in stream order", func(r *rig) {
		s, h := r.stream(), r.handle(1)
		a, b := r.window(h), r.window(h)
		work := func() {
			r.must(r.kernels.Fill(s, a, page, 1), r.kernels.Add(s, b, b, page, 1), r.kernels.Check(s, a, page, 2))
		}
		work()
		r.must(r.GraphLaunch(r.instantiate(r.capture(s, work)), s))
		r.holds("through either address", s, b, page, 2)
	})
	conform(t, "further mappings of a page cost no memory", func(r *rig) {
		const windows = 64
		h, before := r.handle(1), r.freeBytes()
		for range windows {
			r.window(h)
		}
		if cost := before - r.freeBytes(); cost > windows*page/8 {
			r.t.Errorf("%d mappings took %d bytes", windows, cost)
		}
	})
	conform(t, "a graph holds addresses, not pages", func(r *rig) {
		s, out, old := r.stream(), r.memory(), r.handle(1)
		p, alias := r.window(old), r.window(old)
		g := r.capture(s, func() {
			r.must(r.MemsetD32Async(p, 0, page/4, s), r.kernels.Fill(s, p, page, 5), r.MemcpyAsync(out, p, page, s))
		})
		execs := []cuda.GraphExec{r.instantiate(g)}
		r.must(r.kernels.Fill(s, p, page, 9), r.StreamSynchronize(s), r.MemUnmap(p, page))
		r.mapPages(p, r.handle(1))
		execs = append(execs, r.instantiate(g))
		for _, x := range execs {
			r.must(r.kernels.Fill(s, out, page, 0), r.GraphLaunch(x, s))
			r.holds("in the output", s, out, page, 5)
			r.holds("in the new page", s, p, page, 5)
			r.holds("in the old page", s, alias, page, 9)
		}
	})
	conform(t, "address space runs out near 128 TiB", func(r *rig) {
		const size, most = 128 << 30, 1024
		var ranges []cuda.DevicePtr
		p, err := r.MemAddressReserve(size, 0)
		for ; err == nil && len(ranges) <= most; p, err = r.MemAddressReserve(size, 0) {
			ranges = append(ranges, p)
		}
		if err == nil {
			ranges = append(ranges, p)
		}
		for _, p := range ranges {
			r.want("MemAddressFree", r.MemAddressFree(p, size), nil)
		}
		r.want("the last reservation", err, cuda.ErrOutOfMemory)
		if len(ranges) < most/2 {
			r.t.Errorf("only %d reservations of 128 GiB", len(ranges))
		}
	})
}

// cycleAPage makes every virtual memory call that growth and trimming need.
func (r *rig) cycleAPage(p cuda.DevicePtr) error {
	h, err := r.MemCreate(page, 0)
	if err != nil {
		return err
	}
	return errors.Join(r.MemMap(p, page, h), r.MemSetAccess(p, page, deviceZero), r.MemUnmap(p, page), r.MemRelease(h))
}

var inStreamOrder = []cuda.CopyAttributes{{SourceOrder: cuda.SourceInStreamOrder}}

// slicedCopy cuts a copy from src to dst into count pieces, in a shuffled order.
func slicedCopy(dst, src cuda.DevicePtr, count int, size int64) (dsts, srcs []cuda.DevicePtr, sizes []int64) {
	for _, i := range rand.New(rand.NewPCG(1, 2)).Perm(count) {
		offset := int64(i) * size
		dsts, srcs, sizes = append(dsts, dst.Add(offset)), append(srcs, src.Add(offset)), append(sizes, size)
	}
	return dsts, srcs, sizes
}

func (r *rig) needBatches() {
	version, err := r.DriverGetVersion()
	r.must(err)
	if version < 12080 {
		r.t.Skipf("driver %d has no batched copies", version)
	}
}

func TestConformanceCopies(t *testing.T) {
	conform(t, "copies and fills span pages", func(r *rig) {
		s, p := r.stream(), r.window(r.handle(1), r.handle(1))
		src, host := r.pinned()
		copy(host, testdevice.Pattern(page, 6))
		r.must(r.MemcpyAsync(p.Add(page/2), src, page, s))
		r.holds("across the boundary", s, p.Add(page/2), page, 6)
		at := p.Add(page - 4)
		r.must(r.MemsetD32Async(at, 0x04030201, 3, s), r.MemsetD16Async(at.Add(2), 0x0605, 2, s), r.MemsetD8Async(at.Add(9), 7, 2, s))
		got, err := r.kernels.Read(s, at, 12)
		r.must(err)
		if want := []byte{1, 2, 5, 6, 5, 6, 3, 4, 1, 7, 7, 4}; !bytes.Equal(got, want) {
			r.t.Errorf("got %v, want %v", got, want)
		}
	})
	conform(t, "a copy from pageable memory waits for its stream", func(r *rig) {
		s, p, data := r.stream(), r.memory(), testdevice.Pattern(1024, 8)
		r.must(r.MemcpyHtoDAsync(p, make([]byte, 1024), s), r.StreamSynchronize(s))
		resume, copied := r.kernels.Hold(s), make(chan struct{})
		go func() {
			defer resume()
			select {
			case <-copied:
				r.t.Error("the copy returned while its stream was held")
			case <-time.After(20 * time.Millisecond):
			}
		}()
		r.must(r.MemcpyHtoDAsync(p, data, s))
		close(copied)
		clear(data)
		r.holds("from the slice", s, p, 1024, 8)
	})
	conform(t, "a peer copy may stay in one context", func(r *rig) {
		s, dst, src := r.stream(), r.memory(), r.memory()
		ctx, err := r.CtxGetCurrent()
		r.must(err, r.kernels.Fill(s, src, 4096, 9), r.MemcpyPeerAsync(dst, ctx, src, ctx, 4096, s))
		r.holds("after the copy", s, dst, 4096, 9)
	})
	conform(t, "a batch reads its source in stream order", func(r *rig) {
		r.needBatches()
		s, dst, src := r.stream(), r.memory(), r.memory()
		dsts, srcs, sizes := slicedCopy(dst, src, 10, 4096)
		attrs := []cuda.CopyAttributes{inStreamOrder[0], inStreamOrder[0]}
		r.must(r.MemcpyBatchAsync(dsts, srcs, sizes, attrs, []int64{0, 6}, s), r.StreamSynchronize(s))
		resume := r.kernels.Hold(s)
		r.must(r.kernels.Fill(s, src, page, 2), r.MemcpyBatchAsync(dsts, srcs, sizes, attrs, []int64{0, 6}, s))
		resume()
		r.holds("from the batch", s, dst, 10*4096, 2)
	})
	conform(t, "a batch refuses bad indices and the legacy stream", func(r *rig) {
		r.needBatches()
		s := r.stream()
		dsts, srcs, sizes := slicedCopy(r.memory(), r.memory(), 10, 4096)
		attrs := []cuda.CopyAttributes{inStreamOrder[0], inStreamOrder[0]}
		for what, indices := range map[string][]int64{"start past 0": {1, 6}, "do not rise": {0, 0}, "reach count": {0, 10}} {
			r.want("indices that "+what, r.MemcpyBatchAsync(dsts, srcs, sizes, attrs, indices, s), cuda.ErrInvalidValue)
		}
		r.want("the legacy stream", r.MemcpyBatchAsync(dsts, srcs, sizes, inStreamOrder, []int64{0}, cuda.StreamLegacy), cuda.ErrInvalidValue)
	})
}
