package segments_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/segments"
)

func TestIndexFindsTheSegmentAroundAnAddress(t *testing.T) {
	const stride = 100
	index, random := segments.NewIndex[int](), rand.New(rand.NewPCG(1, 2))
	var model [200]*segments.Segment[int]
	for range 2000 {
		if i := random.IntN(len(model)); model[i] == nil {
			span := segments.Span{Addr: cuda.DevicePtr(i * stride), Size: 1 + random.Int64N(stride)}
			model[i] = &segments.Segment[int]{Span: span, Pool: pools.ID(i), Owner: i}
			index.Insert(model[i])
		} else {
			index.Delete(model[i])
			model[i] = nil
		}
		p := random.IntN(len(model) * stride)
		want := model[p/stride]
		if want != nil && int64(p%stride) >= want.Size {
			want = nil
		}
		if got := index.Find(cuda.DevicePtr(p)); got != want {
			t.Fatalf("address %d is in %+v, want %+v", p, got, want)
		}
	}
	want := slices.DeleteFunc(model[:], func(s *segments.Segment[int]) bool { return s == nil })
	if !slices.Equal(slices.Collect(index.All()), want) || index.Len() != len(want) {
		t.Errorf("the index lists %d segments, want these %d in order", index.Len(), len(want))
	}
	if index.Clear(); index.Len() != 0 {
		t.Errorf("%d segments after Clear", index.Len())
	}
}
