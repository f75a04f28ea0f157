package heap_test

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/snapshot"
)

const MiB = testalloc.MiB

func errorOf[T any](_ T, err error) error { return err }

func allocIn(f *testalloc.Fixture, s alloc.Stream, size int64, advice ...alloc.Advice) alloc.Buffer {
	pool, err := f.NewPool("managed", alloc.Managed(advice...))
	f.Must(err)
	b, err := pool.Alloc(s, size)
	f.Must(errors.Join(err, pool.Close()))
	return b
}

func attribute(f *testalloc.Fixture, s alloc.Stream, b alloc.Buffer, which cuda.RangeAttribute) (value int) {
	p := f.On(s, b)
	f.Must(f.Do(func() (err error) {
		value, err = f.Driver().MemRangeGetAttribute(which, p, b.Size())
		return err
	}))
	return value
}

func TestHostAndDeviceSeeEachOthersWrites(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		f := testalloc.Open(t, d, alloc.Config{})
		s, writer := f.Lease(), f.Lease()
		b := allocIn(f, s, 3*MiB)
		memory, err := b.HostBytes(t.Context())
		f.Must(err)
		copy(memory, testdevice.Pattern(b.Size(), 1))
		f.Must(b.Prefetch(writer, alloc.ToDevice))
		f.Check(writer, b, 1)
		f.Fill(writer, b, 2)
		f.Must(b.Prefetch(writer, alloc.ToHost))
		memory, err = b.HostBytes(t.Context())
		f.Must(err)
		testalloc.Equal(t, "the host sees the kernel's words", bytes.Equal(memory, testdevice.Pattern(b.Size(), 2)), true)
		testalloc.Equal(t, "the last prefetch", attribute(f, s, b, cuda.RangeLastPrefetchLocation), int(cuda.DeviceCPU))
		testalloc.Equal(t, "the segment's kind", f.Snapshot().Segments[0].Kind, snapshot.Managed)
		f.Free(b)
		f.CheckBooks()
	})
}

func TestReusedSegmentHasItsNewPoolsAdvice(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		f := testalloc.Open(t, d, alloc.Config{})
		s := f.Lease()
		advice := func(b alloc.Buffer) [3]int {
			return [...]int{attribute(f, s, b, cuda.RangeReadMostly), attribute(f, s, b, cuda.RangePreferredLocation), attribute(f, s, b, cuda.RangeAccessedBy)}
		}
		b := allocIn(f, s, 4*MiB, alloc.ReadMostly, alloc.PreferHost, alloc.AccessedByDevice)
		first := f.On(s, b)
		testalloc.Equal(t, "the first pool's advice", advice(b), [...]int{1, int(cuda.DeviceCPU), 0})
		f.Free(b)
		f.Sync(s)
		b = allocIn(f, s, 4*MiB, alloc.PreferDevice)
		testalloc.Equal(t, "the address", f.On(s, b), first)
		testalloc.Equal(t, "the second pool's advice", advice(b), [...]int{0, 0, int(cuda.DeviceInvalid)})
		f.Free(b)
	})
}

// The simulated device, like a real one, grants any amount and calls it free until it is touched.
func TestNeverMoreThanTheDeviceHasFree(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{Memory: 256 * MiB}, alloc.Config{})
	var outside cuda.DevicePtr
	f.Must(f.Do(func() (err error) { outside, err = f.Sim.MemAlloc(64 * MiB); return err }))
	s := f.Lease()
	pool, err := f.NewPool("managed", alloc.Managed())
	f.Must(err)
	ordinary, managed := f.Alloc(s, 64*MiB), allocIn(f.Fixture, s, 100*MiB)
	testalloc.WantError(t, "more managed memory", errorOf(pool.Alloc(s, 40*MiB)), alloc.ErrOutOfMemory)
	testalloc.WantError(t, "ordinary memory in its room", errorOf(s.Alloc(40*MiB)), alloc.ErrOutOfMemory)
	testalloc.Equal(t, "the driver's managed bytes", f.Sim.Usage().ManagedBytes, 100*MiB)

	f.Free(ordinary)
	more := allocIn(f.Fixture, s, 80*MiB)
	f.Free(managed, more)
	f.Free(f.Alloc(s, 180*MiB))
	testalloc.Equal(t, "managed bytes once others needed the room", f.Sim.Usage().ManagedBytes, 0)
	f.Must(f.Do(func() error { return f.Sim.MemFree(outside) }))
}

func TestPlainPoolsNeverGetManagedSegments(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{}, alloc.Config{})
	s := f.Lease()
	b := allocIn(f.Fixture, s, 4*MiB)
	testalloc.WantError(t, "sharing by IPC", errorOf(b.Export()), alloc.ErrUnsupported)
	f.Free(b)
	plain, err := f.NewPool("plain", alloc.PlainSegments())
	f.Must(err)
	b, err = plain.Alloc(s, 4*MiB)
	f.Must(err)
	testalloc.WantError(t, "a plain buffer on the host", errorOf(b.HostBytes(t.Context())), alloc.ErrInvalid)
	testalloc.WantError(t, "prefetching it", b.Prefetch(s, alloc.ToHost), alloc.ErrInvalid)
	f.Free(b)
	f.Must(errorOf(f.Trim(0)))
	testalloc.Equal(t, "reserved after a trim", f.Stats().Reserved, 0)
}

func TestHostWaitsForThePreviousLife(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{}, alloc.Config{})
	s := f.Lease()
	b := allocIn(f.Fixture, s, MiB)
	resume := f.Hold(s)
	f.Fill(s, b, 1)
	f.Free(b)
	b = allocIn(f.Fixture, s, MiB)
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	testalloc.WantError(t, "behind a kernel", errorOf(b.HostBytes(ctx)), context.DeadlineExceeded)
	resume()
	f.Free(b)
	testalloc.WantError(t, "after Free", errorOf(b.HostBytes(t.Context())), alloc.ErrFreed)
}

func TestDevicesAndOptionsThatRefuse(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{NoConcurrentManagedAccess: true}, alloc.Config{})
	s := f.Lease()
	b := allocIn(f.Fixture, s, MiB, alloc.PreferDevice)
	f.Must(b.Prefetch(s, alloc.ToDevice))
	testalloc.Equal(t, "hints to a device that takes none", f.Sim.Calls("MemAdvise", "MemPrefetchAsync"), 0)
	graphs, err := capture.NewPool(f.Allocator, "graphs")
	f.Must(err)
	f.Must(errorOf(capture.Run(t.Context(), s, graphs, func(*capture.Scope) error {
		testalloc.WantError(t, "a captured prefetch", b.Prefetch(s, alloc.ToDevice), alloc.ErrCapturing)
		return nil
	})))
	f.Free(b)

	testalloc.WantError(t, "both preferences", errorOf(f.NewPool("", alloc.Managed(alloc.PreferHost, alloc.PreferDevice))), alloc.ErrInvalid)
	testalloc.WantError(t, "sleep", errorOf(f.NewPool("", alloc.Managed(), alloc.Sleepable())), alloc.ErrUnsupported)
	testalloc.WantError(t, "a graph pool", errorOf(capture.NewPool(f.Allocator, "", alloc.Managed())), alloc.ErrUnsupported)
	none := testalloc.OpenParts(t, sim.Config{NoManagedMemory: true}, alloc.Config{})
	testalloc.WantError(t, "a device with none", errorOf(none.NewPool("", alloc.Managed())), alloc.ErrUnsupported)
}

func TestIdleManagedSegmentIsNotStranded(t *testing.T) {
	f := testalloc.Open(t, testdevice.Sim(t, sim.Config{}), alloc.Config{Limit: 64 * MiB})
	s := f.Lease()
	f.Free(allocIn(f, s, 32*MiB))
	f.Sync(s)
	failure, ok := errors.AsType[*alloc.OutOfMemoryError](errorOf(s.Alloc(128 * MiB)))
	if !ok {
		t.Fatal("a request over the limit did not run out of memory")
	}
	testalloc.Equal(t, "the cached bytes", failure.Stats.Cached, 32*MiB)
	testalloc.Equal(t, "the stranded bytes", failure.Stranded, 0)
}
