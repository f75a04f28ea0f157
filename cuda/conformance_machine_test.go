package cuda_test

import (
	"bytes"
	"errors"
	"os"
	"testing"
	"unsafe"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

func (r *rig) has(attr cuda.Attribute) bool {
	value, err := r.DeviceGetAttribute(attr, 0)
	r.must(err)
	return value != 0
}

func (r *rig) handleWith(options cuda.MemOptions) cuda.MemHandle {
	h, err := r.MemCreateWithOptions(page, 0, options)
	r.must(err)
	r.later("MemRelease", func() error { return r.MemRelease(h) })
	return h
}

func (r *rig) supportedOptions() cuda.MemOptions {
	options, err := cuda.SupportedMemOptions(r, 0)
	r.must(err)
	r.t.Logf("supported: %+v", options)
	return options
}

func TestConformanceMachine(t *testing.T) {
	conform(t, "the driver is new enough and has memory free", func(r *rig) {
		free, total, err := cuda.FreeMemory(r, r.has(cuda.AttrIntegrated))
		r.must(err, cuda.CheckVersion(r))
		same(r, "some of the memory is free", 0 < free && free <= total, true)
	})
	conform(t, "memory has the options that it was created with", func(r *rig) {
		supported := r.supportedOptions()
		for _, want := range []cuda.MemOptions{{}, {RDMA: supported.RDMA}, {Exportable: supported.Exportable}, supported} {
			got, err := r.MemGetAllocationPropertiesFromHandle(r.handleWith(want))
			r.must(err)
			same(r, "options", got, want)
		}
	})
	conform(t, "kernels, copies and fills may cross between host pages and device pages", func(r *rig) {
		options, err := cuda.HostMemOptions(r, 0)
		if err != nil {
			r.t.Skip("this device has no host pages:", err)
		}
		onHost := r.handleWith(options)
		got, err := r.MemGetAllocationPropertiesFromHandle(onHost)
		r.must(err)
		same(r, "options", got, options)
		s, from, to := r.stream(), r.window(r.handle(1), onHost), r.window(r.handleWith(options), r.handle(1))
		r.must(r.MemsetD8Async(to, 0, 2*page, s), r.kernels.Fill(s, from, 2*page, 6), r.MemcpyAsync(to, from, 2*page, s))
		r.holds("after a copy over both seams", s, to, 2*page, 6)
	})
	conform(t, "only exportable memory is exported, and its import is the same memory", func(r *rig) {
		if !r.supportedOptions().Exportable {
			r.t.Skip("this device exports no file descriptors")
		}
		r.want("exporting other memory", errorOf(r.MemExportToShareableHandle(r.handle(1))), cuda.ErrInvalidValue)
		s, h := r.stream(), r.handleWith(cuda.MemOptions{Exportable: true})
		fd, err := r.MemExportToShareableHandle(h)
		r.must(err)
		imported, err := r.MemImportFromShareableHandle(fd)
		r.must(err, os.NewFile(uintptr(fd), "exported").Close())
		r.later("MemRelease", func() error { return r.MemRelease(imported) })
		r.must(r.kernels.Fill(s, r.window(h), page, 6))
		r.holds("through the import", s, r.window(imported), page, 6)
	})
	conform(t, "synchronizing with a blocking event waits", func(r *rig) {
		s := r.stream()
		e, err := r.EventCreate(cuda.EventDisableTiming | cuda.EventBlockingSync)
		r.must(err)
		r.waitsForHeldWork("EventSynchronize", s, func() error { return errors.Join(r.EventRecord(e, s), r.EventSynchronize(e)) })
		r.must(r.EventDestroy(e))
	})
}

// managed returns one page of managed memory.
func (r *rig) managed() (cuda.DevicePtr, []byte) {
	if !r.has(cuda.AttrManagedMemory) || !r.has(cuda.AttrConcurrentManagedAccess) {
		r.t.Skip("this device cannot move managed memory on demand")
	}
	p, err := r.MemAllocManaged(page)
	r.must(err)
	r.later("MemFree", func() error { return r.MemFree(p) })
	return p, unsafe.Slice(*(**byte)(unsafe.Pointer(&p)), page)
}

func (r *rig) wantRange(what string, attr cuda.RangeAttribute, p cuda.DevicePtr, size int64, want cuda.Device) {
	r.t.Helper()
	got, err := r.MemRangeGetAttribute(attr, p, size)
	r.want(what, err, nil)
	same(r, what, got, int(want))
}

func TestConformanceManagedMemory(t *testing.T) {
	conform(t, "the host and the device see the same bytes, wherever they were sent", func(r *rig) {
		s := r.stream()
		p, host := r.managed()
		copy(host, testdevice.Pattern(page, 1))
		r.wantRange("before a prefetch", cuda.RangeLastPrefetchLocation, p, page, cuda.DeviceInvalid)
		for _, dev := range []cuda.Device{0, cuda.DeviceCPU} {
			r.must(r.MemPrefetchAsync(p, page, dev, s), r.kernels.Add(s, p, p, page, 1), r.StreamSynchronize(s))
			r.wantRange("after a prefetch", cuda.RangeLastPrefetchLocation, p, page, dev)
		}
		same(r, "the host reads the sum", bytes.Equal(host, testdevice.Pattern(page, 3)), true)
	})
	conform(t, "advice holds for its range until it is taken back", func(r *rig) {
		p, _ := r.managed()
		for _, c := range []struct {
			set, unset   cuda.Advice
			attr         cuda.RangeAttribute
			dev, on, off cuda.Device
		}{
			{cuda.AdviseReadMostly, cuda.AdviseUnsetReadMostly, cuda.RangeReadMostly, 0, 1, 0},
			{cuda.AdvisePreferredLocation, cuda.AdviseUnsetPreferredLocation, cuda.RangePreferredLocation, cuda.DeviceCPU, cuda.DeviceCPU, cuda.DeviceInvalid},
			{cuda.AdviseAccessedBy, cuda.AdviseUnsetAccessedBy, cuda.RangeAccessedBy, 0, 0, cuda.DeviceInvalid},
		} {
			r.must(r.MemAdvise(p, page/2, c.set, c.dev))
			r.wantRange("the advised half", c.attr, p, page/2, c.on)
			r.wantRange("the whole", c.attr, p, page, c.off)
			r.must(r.MemAdvise(p, page, c.unset, c.dev))
			r.wantRange("the half afterwards", c.attr, p, page/2, c.off)
		}
	})
	conform(t, "freeing waits for every stream", func(r *rig) {
		r.managed()
		p, err := r.MemAllocManaged(page)
		r.must(err)
		r.waitsForHeldWork("MemFree", r.stream(), func() error { return r.MemFree(p) })
	})
	conform(t, "a prefetch cannot be captured", func(r *rig) {
		s := r.stream()
		p, _ := r.managed()
		r.begin(s, cuda.CaptureRelaxed)
		r.want("MemPrefetchAsync", r.MemPrefetchAsync(p, page, 0, s), cuda.ErrCaptureUnsupported)
		r.want("StreamEndCapture", r.discard(s), cuda.ErrCaptureInvalidated)
	})
}
