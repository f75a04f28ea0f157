//go:build gorgonia

package gorgonia_test

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"testing"
	"unsafe"

	"gorgonia.org/cu"
	"gorgonia.org/tensor"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/interop/gorgonia"
	"github.com/gpumem/gpumem/transfer"
)

const doublePTX = `
.version 7.0
.target sm_70
.address_size 64
.entry twice(.param .u64 p_x)
{
	.reg .u32 i;
	.reg .u64 x;
	.reg .f32 value;
	ld.param.u64 x, [p_x];
	mov.u32 i, %ctaid.x;
	mad.wide.u32 x, i, 4, x;
	ld.global.f32 value, [x];
	add.f32 value, value, value;
	st.global.f32 [x], value;
	ret;
}`

// program is what a user of cu has: a context of its own on a locked thread, a
// stream and a kernel. No test skips, since cu exits at start-up with no GPU.
type program struct {
	tb     testing.TB
	a      *alloc.Allocator
	stream cu.Stream
	kernel cu.Function
}

func start(tb testing.TB) *program {
	p := &program{tb: tb}
	runtime.LockOSThread()
	tb.Cleanup(runtime.UnlockOSThread)
	ctx, err := cu.Device(0).MakeContext(cu.SchedAuto)
	p.must(err)
	tb.Cleanup(func() { p.must(ctx.Destroy()) })
	p.stream, err = cu.MakeStream(cu.NonBlocking)
	p.must(err)
	module, err := cu.LoadData(doublePTX)
	p.must(err)
	p.kernel, err = module.Function("twice")
	p.must(err)
	p.a, err = gorgonia.Open(ctx, alloc.Config{})
	p.must(err)
	tb.Cleanup(func() { p.must(p.a.Close()) })
	return p
}

func (p *program) must(err error) {
	p.tb.Helper()
	if err != nil {
		p.tb.Fatal(err)
	}
}

func (p *program) adopt(stream cu.Stream, options ...alloc.StreamOption) alloc.Stream {
	s, err := gorgonia.Adopt(p.a, stream, options...)
	p.must(err)
	return s
}

func (p *program) double(stream cu.Stream, x cu.DevicePtr, count int) error {
	return p.kernel.Launch(count, 1, 1, 1, 1, 1, 0, stream, []unsafe.Pointer{unsafe.Pointer(&x)})
}

func (p *program) want(got []float32, want ...float32) {
	p.tb.Helper()
	if !slices.Equal(got, want) {
		p.tb.Errorf("got %v, want %v", got, want)
	}
}

func TestKernelOfCuOnOurMemory(t *testing.T) {
	p := start(t)
	for _, stream := range []cu.Stream{p.stream, cu.NoStream} {
		s := p.adopt(stream)
		values := []float32{1, 2, 3}
		x, err := gorgonia.MemAlloc(s, 12)
		p.must(err)
		p.must(gorgonia.Do(s, func(same cu.Stream) error {
			if same != stream {
				t.Errorf("Do gave stream %v for %v", same, stream)
			}
			return errors.Join(
				cu.MemcpyHtoDAsync(x, unsafe.Pointer(&values[0]), 12, stream), p.double(stream, x, 3),
				stream.Synchronize(), cu.MemcpyDtoH(unsafe.Pointer(&values[0]), x, 12))
		}))
		p.want(values, 2, 4, 6)
		p.must(gorgonia.MemFree(p.a, x))
		testalloc.WantError(t, "freeing twice", gorgonia.MemFree(p.a, x), alloc.ErrUnknownAddress)
		p.must(s.Release())
	}
}

func TestKernelOfCuInAGraph(t *testing.T) {
	p := start(t)
	s, err := p.a.Stream(t.Context())
	p.must(err)
	x, err := s.Alloc(8)
	p.must(err)
	pool, err := capture.NewPool(p.a, "graphs")
	p.must(err)
	graph, err := capture.Run(t.Context(), s, pool, func(*capture.Scope) error {
		address, err := gorgonia.On(x, s)
		return errors.Join(err, gorgonia.Do(s, func(stream cu.Stream) error { return p.double(stream, address, 2) }))
	})
	p.must(err)
	values := []float32{1, 3}
	_, err = transfer.Upload(t.Context(), s, x, values)
	p.must(errors.Join(err, graph.Launch(s), graph.Launch(s), transfer.Download(t.Context(), s, values, x), x.Free()))
	p.want(values, 4, 12)
}

func TestZeroContextIsRefused(t *testing.T) {
	_, err := gorgonia.Open(cu.CUContext{}, alloc.Config{})
	testalloc.WantError(t, "opening", err, alloc.ErrInvalid)
}

func deviceTensor(e gorgonia.Engine, kind tensor.Dtype, shape ...int) *tensor.Dense {
	return tensor.New(tensor.WithEngine(e), tensor.Of(kind), tensor.WithShape(shape...))
}

func (p *program) read(e gorgonia.Engine, x tensor.Memory) []float32 {
	p.tb.Helper()
	values := make([]float32, x.MemSize()/4)
	p.must(e.Memcpy(tensor.New(tensor.WithBacking(values)), x))
	return values
}

func TestTensors(t *testing.T) {
	p := start(t)
	e := gorgonia.NewEngine(p.adopt(p.stream))
	x := deviceTensor(e, tensor.Float32, 2, 2)
	p.must(e.Memcpy(x, tensor.New(tensor.WithBacking([]float32{1, 2, 3, 4}))))
	clone := x.Clone().(*tensor.Dense)
	p.must(p.double(p.stream, cu.DevicePtr(x.Uintptr()), 4))
	p.want(p.read(e, x), 2, 4, 6, 8)
	host := tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(2, 2))
	p.must(tensor.Copy(host, clone))
	p.want(host.Float32s(), 1, 2, 3, 4)

	row, err := x.Slice(tensor.S(1))
	p.must(err)
	p.must(e.Memset(row, float32(7)))
	p.want(p.read(e, x), 2, 4, 7, 7)
	e.Memclr(row)
	p.want(p.read(e, x), 2, 4, 0, 0)

	address := x.Uintptr()
	p.must(e.Free(x, 16))
	again := deviceTensor(e, tensor.Float32, 4)
	if again.Uintptr() != address {
		t.Errorf("the freed tensor's memory was not reused")
	}
	p.want(p.read(e, again), 0, 0, 0, 0)
	p.must(errors.Join(e.Free(again, 16), e.Free(clone, 16)))
}

func TestMemsetOfEachWidth(t *testing.T) {
	p := start(t)
	e := gorgonia.NewEngine(p.adopt(p.stream))
	for _, value := range []any{true, int16(-2), float32(1.5), 1<<40 + 3, complex(1, 2)} {
		want := tensor.New(tensor.Of(tensor.New(tensor.FromScalar(value)).Dtype()), tensor.WithShape(5))
		p.must(want.Memset(value))
		x := deviceTensor(e, want.Dtype(), 5)
		p.must(e.Memset(x, value))
		got, err := e.Accessible(x)
		p.must(errors.Join(err, e.Free(x, 0)))
		if got := got.(*tensor.Dense).Uint8s(); !slices.Equal(got, want.Raw) {
			t.Errorf("filling with %v gave %x, want %x", value, got, want.Raw)
		}
	}
}

func TestEngineRefusesMisuse(t *testing.T) {
	p := start(t)
	s := p.adopt(p.stream)
	e := gorgonia.NewEngine(s)
	x, freed := deviceTensor(e, tensor.Float32, 2, 2), deviceTensor(e, tensor.Float32, 2, 2)
	p.must(errors.Join(e.Memset(x, float32(5)), e.Free(freed, 16)))
	firstRow, err := x.Slice(tensor.S(0))
	p.must(err)
	column, err := x.Slice(nil, tensor.S(0))
	p.must(err)
	foreign, err := cu.MemAlloc(16)
	p.must(err)
	for _, test := range []struct {
		doing     string
		err, want error
	}{
		{"filling with another type", e.Memset(x, 1.0), alloc.ErrInvalid},
		{"filling with nil", e.Memset(x, nil), alloc.ErrInvalid},
		{"filling a strided view", e.Memset(column, float32(1)), alloc.ErrUnsupported},
		{"copying too few bytes", e.Memcpy(x, tensor.Ones(tensor.Float32, 3)), alloc.ErrBounds},
		{"copying another type", e.Memcpy(x, tensor.Ones(tensor.Int32, 4)), alloc.ErrInvalid},
		{"copying a freed tensor", e.Memcpy(x, freed), alloc.ErrUnknownAddress},
		{"copying cu's memory", e.Memcpy(x, foreign), alloc.ErrUnknownAddress},
		{"freeing a view", e.Free(firstRow, 8), alloc.ErrView},
		{"freeing twice", e.Free(freed, 16), alloc.ErrUnknownAddress},
	} {
		testalloc.WantError(t, test.doing, test.err, test.want)
	}
	p.want(p.read(e, x), 5, 5, 5, 5)
	p.must(e.Free(x, 16))

	stale, err := e.Alloc(16)
	p.must(errors.Join(err, e.Free(stale, 16)))
	reused, err := e.Alloc(16)
	p.must(err)
	testalloc.WantError(t, "freeing a stale Memory", e.Free(stale, 16), alloc.ErrFreed)
	p.must(e.Free(reused, 16))
}

// BenchmarkAllocFree times one allocation and its free. cu serves small sizes from
// a 2 MiB block, so one buffer of the size stays live, as in a running program.
func BenchmarkAllocFree(b *testing.B) {
	ours := func(options ...alloc.StreamOption) func(*program) func(int64) error {
		return func(p *program) func(int64) error {
			s := p.adopt(p.stream, options...)
			return func(size int64) error {
				x, err := gorgonia.MemAlloc(s, size)
				if err != nil {
					return err
				}
				return gorgonia.MemFree(p.a, x)
			}
		}
	}
	for _, variant := range []struct {
		name    string
		prepare func(*program) (allocAndFree func(size int64) error)
	}{
		{"cu", func(*program) func(int64) error {
			return func(size int64) error {
				x, err := cu.MemAlloc(size)
				if err != nil {
					return err
				}
				return cu.MemFree(x)
			}
		}},
		{"adopted", ours()},
		{"never-captured", ours(alloc.NeverCaptured())},
		{"zeroing-engine", func(p *program) func(int64) error {
			e := gorgonia.NewEngine(p.adopt(p.stream, alloc.NeverCaptured()))
			return func(size int64) error {
				mem, err := e.Alloc(size)
				if err != nil {
					return err
				}
				return e.Free(mem, size)
			}
		}},
	} {
		for _, size := range []int64{4 << 10, 4 << 20, 64 << 20} {
			b.Run(fmt.Sprintf("%s/%dKiB", variant.name, size>>10), func(b *testing.B) {
				p := start(b)
				_, err := cu.MemAlloc(size) // goes with the context
				p.must(err)
				allocAndFree := variant.prepare(p)
				p.must(allocAndFree(size))
				b.ReportAllocs()
				for b.Loop() {
					if err := allocAndFree(size); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}
