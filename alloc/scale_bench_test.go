package alloc_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

// A state fills an allocator in one way, using two streams, and returns the
// buffers that it leaves live.
type state struct {
	name string
	fill func(f fixture, s, other alloc.Stream) []alloc.Buffer
}

var states = []state{
	{"10-buffers", func(f fixture, s, _ alloc.Stream) []alloc.Buffer { return f.allocMany(s, 10, 256) }},
	{"100000-buffers", func(f fixture, s, _ alloc.Stream) []alloc.Buffer {
		return append(f.allocMany(s, 5000, MiB+256), f.allocMany(s, 95000, 256)...)
	}},
	{"100000-shared", func(f fixture, s, other alloc.Stream) []alloc.Buffer {
		buffers := f.allocMany(s, 100000, 256)
		for _, b := range buffers {
			f.On(other, b)
		}
		return buffers
	}},
	{"1000-holes", func(f fixture, s, _ alloc.Stream) []alloc.Buffer { return f.scatter(s, 1000, 3*MiB) }},
	{"10000-pending", func(f fixture, s, _ alloc.Stream) []alloc.Buffer {
		if f.sim == nil {
			f.tb.Skip("a GPU cannot unpin or free plain memory beside a held stream")
		}
		held := f.Lease()
		f.Hold(held)
		for _, b := range f.allocMany(s, 10000, 256) {
			f.On(held, b)
			f.Free(b)
		}
		return f.allocMany(s, 10, 256)
	}},
	{"1000-streams", func(f fixture, _, _ alloc.Stream) (buffers []alloc.Buffer) {
		for range 1000 {
			s := f.Lease()
			defer func() { f.Must(s.Release()) }()
			buffers = append(buffers, f.Alloc(s, 256))
			f.Free(f.Alloc(s, 256))
		}
		return buffers
	}},
	{"1000-pools", func(f fixture, s, _ alloc.Stream) (buffers []alloc.Buffer) {
		for i := range 1000 {
			pool := f.pool(fmt.Sprint(i))
			buffers = append(buffers, f.allocIn(pool, s, 256))
			f.Free(f.allocIn(pool, s, 256))
		}
		return buffers
	}},
}

type call struct {
	name string
	run  func() error
}

// calls returns the package's calls, each with whatever undoes it. They are in
// an order that leaves lasting changes, such as FreeAddress's table, till last.
func (f fixture) calls(s, other alloc.Stream) (calls []call, cleanUp func()) {
	ctx, pool, sleeper := context.Background(), f.pool("p"), f.pool("sleeper", alloc.Sleepable())
	b, host, asleep := f.Alloc(s, KiB), f.pin(KiB), f.allocIn(sleeper, other, KiB)
	shared, event := f.allocIn(f.pool("plain", alloc.PlainSegments()), s, KiB), f.record(s)
	foreign, destroy := f.foreignStream()
	var addresses []cuda.DevicePtr
	for b := range f.Snapshot().All().Buffers() {
		if errOf(f.Lookup(cuda.DevicePtr(b.Addr))) == nil {
			addresses = append(addresses, cuda.DevicePtr(b.Addr))
		}
	}
	free := func(b alloc.Buffer, err error) error { return errors.Join(err, b.Free()) }
	release := func(s alloc.Stream, err error) error { return errors.Join(err, s.Release()) }
	closePool := func(p *alloc.Pool, err error) error { return errors.Join(err, p.Close()) }
	noError := func(run func()) func() error { return func() error { run(); return nil } }
	next, turn, reserved := 0, [2]alloc.Stream{s, other}, f.Stats().Reserved

	return []call{
			{"Alloc+Free", func() error { return free(s.Alloc(KiB)) }},
			{"AllocAligned+Free", func() error { return free(s.AllocAligned(KiB, 4*KiB)) }},
			{"Pool.Alloc+Free", func() error { return free(pool.Alloc(s, KiB)) }},
			{"Scope+Alloc+Keep", func() error {
				return s.Scope(func(scope *alloc.Scope) error { scope.Keep(b); return errOf(s.Alloc(KiB)) })
			}},
			{"Alloc+On-other+Free", func() error {
				b, err := s.Alloc(KiB)
				return free(b, errors.Join(err, errOf(b.On(other))))
			}},
			{"Alloc-miss+Free", func() error { // the streams take the memory from each other
				turn[0], turn[1] = turn[1], turn[0]
				return free(turn[0].Alloc(2 * GiB))
			}},
			{"Alloc-fails", func() error { f.wantOutOfMemory(s.Alloc(1 << 40)); return nil }},
			{"On", func() error { return errOf(b.On(s)) }},
			{"Slice+Size", func() error { return errOf(b.Slice(0, b.Size())) }},
			{"SetLabel", func() error { return b.SetLabel("label") }},
			{"Export", func() error { return errOf(shared.Export()) }},
			{"Lookup", func() error { next += 7919; return errOf(f.Lookup(addresses[next%len(addresses)])) }},
			{"AllocPinned+Free", func() error { return f.pin(KiB).Free() }},
			{"Pinned.Bytes+On", func() error { return errors.Join(errOf(host.Bytes()), errOf(host.On(s))) }},
			{"TrimPinned", func() error { return errOf(f.TrimPinned(0)) }},
			{"Stream+Release", func() error { return release(f.Stream(ctx)) }},
			{"Stream-priority+Release", func() error { return release(f.Stream(ctx, alloc.Priority(-1))) }},
			{"Adopt+Release", func() error { return release(f.Adopt(foreign)) }},
			{"Do", func() error { return f.Do(func() error { return nil }) }},
			{"Stream.Do", func() error { return s.Do(func(cuda.Stream) error { return nil }) }},
			{"Capturing", func() error { return errOf(s.Capturing()) }},
			{"Sync", func() error { return s.Sync(ctx) }},
			{"Record+Stream.Wait", func() error { return other.Wait(f.record(s)) }},
			{"Event.Done+Wait", func() error { return errors.Join(errOf(event.Done()), event.Wait(ctx)) }},
			{"NewPool+Close", func() error { return closePool(f.NewPool("new")) }},
			{"Pool.Share+Close", func() error { return closePool(pool.Share()) }},
			{"Pool.SetLimit", func() error { return pool.SetLimit(GiB) }},
			{"Pool.Stats", noError(func() { pool.Stats() })},
			{"Pool.Sleep+Wake", func() error { return errors.Join(sleeper.Sleep(ctx, alloc.DiscardContents), sleeper.Wake()) }},
			{"Stats", noError(func() { f.Stats() })},
			{"Snapshot", noError(func() { f.Snapshot() })},
			{"ResetPeaks", noError(f.ResetPeaks)},
			{"Available", func() error { return errOf(f.Available()) }},
			{"SetLimit", func() error { return f.SetLimit(0) }},
			{"Trim", func() error { return errOf(f.Trim(0)) }},
			{"Reserve+Trim", func() error { return errors.Join(f.Reserve(reserved+64*MiB), errOf(f.Trim(0))) }},
			{"SetStacks", func() error { return f.SetStacks(alloc.NoStacks) }},
			{"SetHistory", func() error { return errors.Join(f.SetHistory(1000), f.SetHistory(0)) }},
			{"Alloc+FreeAddress", func() error {
				b, allocErr := s.Alloc(KiB)
				p, onErr := b.On(s)
				return errors.Join(allocErr, onErr, f.FreeAddress(p))
			}},
		}, func() {
			f.Free(b, asleep, shared)
			f.Must(host.Free())
			destroy()
		}
}

// BenchmarkScale times each call with the allocator small and large in one way at
// a time. The simulator's own cost is included, and can grow too.
func BenchmarkScale(b *testing.B) {
	for _, device := range []struct {
		name string
		open func(testing.TB) *testdevice.Device
	}{
		{"sim", func(tb testing.TB) *testdevice.Device {
			return testdevice.Sim(tb, sim.Config{HostPointerForRegisteredMem: true})
		}},
		{"gpu", testdevice.GPU},
	} {
		for _, state := range states {
			b.Run(device.name+"/"+state.name, func(b *testing.B) {
				f := open(b, device.open(b), alloc.Config{})
				s, other := f.Lease(), f.Lease()
				live := state.fill(f, s, other)
				defer f.Free(live...)
				calls, cleanUp := f.calls(s, other)
				defer cleanUp()
				for _, c := range calls {
					b.Run(c.name, func(b *testing.B) { repeat(b, c.run) })
				}
			})
		}
	}
}

func repeat(b *testing.B, run func() error) {
	err := errors.Join(run(), run()) // to warm up
	for b.Loop() {
		if runErr := run(); runErr != nil {
			err = runErr
		}
	}
	if err != nil {
		b.Fatal(err)
	}
}

// BenchmarkOpenFillClose times an allocator's whole life, for each buffer in it.
func BenchmarkOpenFillClose(b *testing.B) {
	for _, n := range []int{1000, 100000} {
		b.Run(fmt.Sprintf("sim/%d-buffers", n), func(b *testing.B) {
			d := testdevice.Sim(b, sim.Config{})
			repeat(b, func() error {
				f := open(b, d, alloc.Config{})
				f.Free(f.allocMany(f.Lease(), n, 4*KiB)...)
				return f.Close()
			})
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*n), "ns/buffer")
		})
	}
}

// Small buffers lie in one long segment, and most addresses in these are far from any block's start.
func BenchmarkLookupInsideBuffers(b *testing.B) {
	const size = 700 * KiB
	for _, n := range []int{1000, 100000} {
		b.Run(fmt.Sprintf("sim/%d-buffers", n), func(b *testing.B) {
			f := open(b, testdevice.Sim(b, sim.Config{Memory: 80 * GiB}), alloc.Config{})
			s, next := f.Lease(), 0
			live := f.allocMany(s, n, size)
			defer f.Free(live...)
			repeat(b, func() error {
				next += 7919
				return errOf(f.Lookup(f.On(s, live[next%n]).Add(size - 1)))
			})
		})
	}
}
