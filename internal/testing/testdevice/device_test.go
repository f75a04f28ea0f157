package testdevice_test

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

func must(tb testing.TB, errs ...error) {
	tb.Helper()
	if err := errors.Join(errs...); err != nil {
		tb.Fatal(err)
	}
}

// setUp returns a stream and size bytes of device memory.
func setUp(tb testing.TB, d *testdevice.Device, size int64) (cuda.Stream, cuda.DevicePtr) {
	tb.Helper()
	d.Enter()
	s, streamErr := d.Driver.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
	p, allocErr := d.Driver.MemAlloc(size)
	must(tb, streamErr, allocErr)
	tb.Cleanup(func() { must(tb, d.Driver.MemFree(p), d.Driver.StreamDestroy(s)) })
	return s, p
}

func TestKernelsTransformAPattern(t *testing.T) {
	for _, size := range []int64{16, 4016, 1 << 30} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
				s, a := setUp(t, d, 2*size+8)
				b, table := a.Add(size), a.Add(2*size)
				must(t, d.Fill(s, a, size, 7), d.Add(s, b, a, size, 10), d.Add(s, b, b, size, 100),
					d.StorePointer(s, table, b), d.AddIndirect(s, a, table, size, 1000),
					d.Bandwidth(s, b, a, size), d.Check(s, b, size, 1117))
				got, err := d.Read(s, b, min(size, 5000))
				must(t, err)
				if wrong := d.WrongWords(); wrong != 0 || !bytes.Equal(got, testdevice.Pattern(int64(len(got)), 1117)) {
					t.Errorf("%d wrong words; the bytes start % x", wrong, got[:16])
				}
			})
		})
	}
}

func TestCheckCountsWrongWords(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		const size = 1 << 16
		s, p := setUp(t, d, size)
		for _, damage := range []struct{ offset, size, wrong int64 }{
			{0, 0, 0}, {5, 1, 1}, {7, 2, 2}, {1001, 8000, 2001}, {0, size, size / 4},
		} {
			must(t, d.Fill(s, p, size, 1))
			if damage.size > 0 {
				must(t, d.Driver.MemsetD8Async(p.Add(damage.offset), 0x55, damage.size, s))
			}
			must(t, d.Add(s, p, p, size, 2), d.Check(s, p, size, 3), d.Driver.StreamSynchronize(s))
			if wrong := d.WrongWords(); wrong != damage.wrong {
				t.Errorf("%+v: counted %d", damage, wrong)
			}
		}
		if d.Fill(s, p.Add(2), 8, 0) == nil || d.Fill(s, p, 6, 0) == nil || d.AddIndirect(s, p, p.Add(4), 8, 0) == nil {
			t.Error("a misaligned range was accepted")
		}
	})
}

func TestHoldStopsOneStream(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		held, p := setUp(t, d, 64)
		other, q := setUp(t, d, 64)
		resume := d.Hold(held)
		must(t, d.Fill(held, p, 64, 1), d.Fill(other, q, 64, 2), d.Driver.StreamSynchronize(other))
		if done, err := d.Driver.StreamQuery(held); done || err != nil {
			t.Errorf("StreamQuery of a held stream = %v, %v", done, err)
		}
		resume()
		must(t, d.Check(held, p, 64, 1), d.Driver.StreamSynchronize(held))
	})
}

// recorder collects the failures of a test that is meant to fail.
type recorder struct {
	testing.TB
	log strings.Builder
}

func (r *recorder) Error(args ...any)                 { fmt.Fprintln(&r.log, args...) }
func (r *recorder) Errorf(format string, args ...any) { fmt.Fprintf(&r.log, format, args...) }

func TestSimFailsACarelessTest(t *testing.T) {
	var r recorder
	t.Run("careless", func(t *testing.T) {
		r.TB = t
		d := testdevice.Sim(&r, sim.Config{Lazy: true})
		s, p := setUp(t, d, 64)
		_, err := d.Driver.EventCreate(0)
		must(t, err, d.Fill(s, p, 64, 1), d.Check(cuda.StreamLegacy, p, 64, 2))
	})
	for _, want := range []string{"race", "events: 1", "16 wrong words"} {
		if !strings.Contains(r.log.String(), want) {
			t.Errorf("no %q in:\n%s", want, &r.log)
		}
	}
}

func BenchmarkBandwidth(b *testing.B) {
	const size = 1 << 30
	d := testdevice.GPU(b)
	s, p := setUp(b, d, 2*size)
	b.SetBytes(2 * size)
	for b.Loop() {
		must(b, d.Bandwidth(s, p, p.Add(size), size), d.Driver.StreamSynchronize(s))
	}
}
