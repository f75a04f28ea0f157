package cublas

import (
	"encoding/binary"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

func TestMissingLibrary(t *testing.T) {
	if _, err := load("libcublas.so.0"); !errors.Is(err, ErrNoLibrary) {
		t.Errorf("got error %v, want ErrNoLibrary", err)
	}
}

func TestBadSizesNeverReachTheLibrary(t *testing.T) {
	var h Handle // a call into it would panic
	if h.Sgemm(1, 0, 1, 1, 0, 0, 0, 0) == nil || h.SetWorkspace(0, -1) == nil {
		t.Error("a bad size was accepted")
	}
}

func TestSgemmIsRowMajor(t *testing.T) {
	f := testalloc.Open(t, testdevice.GPU(t), alloc.Config{})
	s := f.Lease()
	// a is 2×3, b is 3×4 and c is 2×4.
	data, err := binary.Append(nil, binary.NativeEndian, []float32{
		1, 2, 3, 4, 5, 6,
		1, 0, 0, 1, 0, 1, 0, 1, 0, 0, 1, 1,
		1, 0, 0, 0, 0, 0, 0, 2,
	})
	f.Must(err)
	matrices := f.Alloc(s, int64(len(data)))
	defer f.Free(matrices)
	a := f.On(s, matrices)
	b, c := a.Add(4*6), a.Add(4*18)
	got, want := make([]float32, 8), []float32{102, 4, 6, 12, 8, 10, 12, 230}
	f.Must(s.Do(func(raw cuda.Stream) error {
		h, err := Open()
		f.Must(err)
		f.Must(errors.Join(f.Driver().MemcpyHtoDAsync(a, data, raw), h.SetStream(raw), h.Sgemm(2, 4, 3, 2, a, b, 100, c)))
		result, err := f.Device.Read(raw, c, 4*8)
		f.Must(errors.Join(err, h.Close()))
		if err := h.SetStream(raw); err == nil || !strings.Contains(err.Error(), "NOT_INITIALIZED") {
			t.Errorf("using a closed handle: got error %v", err)
		}
		_, err = binary.Decode(result, binary.NativeEndian, got)
		return err
	}))
	if !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
