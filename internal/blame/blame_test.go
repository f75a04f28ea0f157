package blame_test

import (
	"testing"

	"github.com/gpumem/gpumem/internal/blame"
	"github.com/gpumem/gpumem/snapshot"
)

func TestEachCauseHasItsBytesAndARemedy(t *testing.T) {
	const mib = 1 << 20
	for want, c := range map[string]struct {
		request, outside int64
		usage            snapshot.Usage
	}{
		"it is larger than the whole limit of 100MiB":                         {101, 0, snapshot.Usage{}},
		"90MiB of live data left no room for it":                              {20, 0, snapshot.Usage{Reserved: 95 * mib, Live: 90 * mib, Stranded: 5 * mib}},
		"of fragmentation: 30MiB was free, but stranded between live buffers": {20, 0, snapshot.Usage{Reserved: 100 * mib, Live: 70 * mib, Idle: 30 * mib}},
		"40MiB was pending: freed, but still waiting for other streams":       {20, 0, snapshot.Usage{Reserved: 100 * mib, Live: 60 * mib, Pending: 40 * mib}},
		"graphs kept 40MiB":                      {20, 0, snapshot.Usage{Reserved: 100 * mib, Live: 60 * mib, Held: 10 * mib, Scratch: 30 * mib}},
		"50MiB was in use outside the allocator": {20, 50, snapshot.Usage{Reserved: 40 * mib, Live: 40 * mib}},
	} {
		s := blame.Of(snapshot.Failure{
			Request: snapshot.Request{Size: c.request * mib}, Bound: snapshot.DeviceSize, Limit: 100 * mib, Outside: c.outside * mib, Usage: c.usage,
		})
		if got := s.Because(blame.Mebibytes); got != want || s.Cause.Remedy() == "" {
			t.Errorf("got %q with the remedy %q, want %q", got, s.Cause.Remedy(), want)
		}
	}
}
