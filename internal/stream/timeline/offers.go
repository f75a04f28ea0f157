package timeline

import (
	"cmp"
	"slices"
)

// Offers helps a request choose which freed memory to wait for. It sums the memory by the set of
// streams whose work must finish first, and each such sum is an offer. The request should wait for
// as few streams as possible, because any stream may be stuck.
type Offers struct {
	all   []offer
	index map[OfferKey]int
}

type offer struct {
	key     OfferKey
	streams int64
	bytes   int64
}

// An OfferKey identifies a set of streams. It is a hash: a collision would make the choice poorer,
// but no less safe.
type OfferKey uint64

// streamsOfWholeDevice is how many streams a wait for the whole device counts as. It is large, so
// that any wait for single streams is preferred.
const streamsOfWholeDevice = 1 << 20

// KeyOf returns the key and the number of the streams whose fences have not passed.
func KeyOf(fences ...Fence) (key OfferKey, streams int64) {
	for _, f := range fences {
		if !f.Passed() {
			mixed := (uint64(f.Line.ID) + 1) * 0x9e3779b97f4a7c15
			key, streams = key+OfferKey(mixed^mixed>>29), streams+1
			if f.NeedsWholeDevice() {
				streams += streamsOfWholeDevice
			}
		}
	}
	return key, streams
}

// Add adds memory that waits for fences.
func (o *Offers) Add(bytes int64, fences ...Fence) {
	key, streams := KeyOf(fences...)
	i, ok := o.index[key]
	if !ok {
		if o.index == nil {
			o.index = map[OfferKey]int{}
		}
		i, o.all = len(o.all), append(o.all, offer{key: key, streams: streams})
		o.index[key] = i
	}
	o.all[i].bytes += bytes
}

// Choose picks offers until they cover need bytes or run out. It starts with the offers that cover
// the most of need per stream waited for.
func (o *Offers) Choose(need int64) map[OfferKey]bool {
	need = max(need, 1)
	best := slices.SortedStableFunc(slices.Values(o.all), func(x, y offer) int {
		return cmp.Or(cmp.Compare(min(y.bytes, need)*x.streams, min(x.bytes, need)*y.streams), cmp.Compare(y.bytes, x.bytes))
	})
	chosen := map[OfferKey]bool{}
	for ; need > 0 && len(best) > 0; best = best[1:] {
		chosen[best[0].key], need = true, need-best[0].bytes
	}
	return chosen
}
