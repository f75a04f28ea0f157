package sleep

import (
	"slices"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/segments"
)

// The system may put two pinned regions side by side, and one copy cannot span both.
func TestCopiesAreJoinedOnlyWithinAChunk(t *testing.T) {
	const device, host, size = cuda.DevicePtr(1 << 30), cuda.DevicePtr(1 << 40), 256
	first, second := new(chunk), new(chunk)
	saved := hostCopy{places: map[arena.Content]place{}}
	var all []arena.Content
	for i, ch := range []*chunk{first, first, second} {
		all = append(all, arena.Content{Span: segments.Span{Addr: device.Add(int64(i) * size), Size: size}})
		saved.places[all[i]] = place{chunk: ch, addr: host.Add(int64(i) * size)}
	}
	want := transfers{{segments.Span{Addr: device, Size: 2 * size}, host}, {all[2].Span, host + 2*size}}
	if got := saved.present(all); !slices.Equal(got, want) {
		t.Errorf("got the copies %v, want %v", got, want)
	}
}
