package report

import (
	"encoding/json"
	"io"

	"github.com/gpumem/gpumem/internal/blame"
	"github.com/gpumem/gpumem/snapshot"
)

type summary struct {
	Pools    []poolSums       `json:"pools"`
	Verdicts []verdictSummary `json:"verdicts"`
	// The changes are nil without Options.Old.
	PoolChanges []change `json:"pool_changes,omitzero"`
	SiteChanges []change `json:"site_changes,omitzero"`
}

type poolSums struct {
	ID        snapshot.Pair `json:"id"`
	Device    int           `json:"device"`
	Name      string        `json:"name,omitzero"`
	Asleep    bool          `json:"asleep,omitzero"`
	Reserved  int64         `json:"reserved_bytes"`
	Allocated int64         `json:"allocated_bytes"`
	Requested int64         `json:"requested_bytes"`
	Idle      int64         `json:"idle_bytes"`
	Stranded  int64         `json:"stranded_bytes"`
	Pending   int64         `json:"pending_bytes"`
	Held      int64         `json:"held_bytes"`
	Scratch   int64         `json:"scratch_bytes"`
}

type verdictSummary struct {
	Device  int         `json:"device"`
	Text    string      `json:"text"`
	Cause   blame.Cause `json:"cause,omitzero"`
	Request int64       `json:"failed_bytes,omitzero"`
	Limit   int64       `json:"limit_bytes,omitzero"`
}

type change struct {
	Device    int    `json:"device"`
	Name      string `json:"name"`
	Live      int64  `json:"live_bytes"`
	Reserved  int64  `json:"reserved_bytes,omitzero"`
	Estimated bool   `json:"estimated,omitzero"`
}

// JSON writes an object with the sums of each pool, each device's verdict, and any
// changes. docs/formats.md lists its keys.
func (o Options) JSON(w io.Writer, snaps ...*snapshot.Snapshot) error {
	devices, err := o.devices(snaps)
	if err != nil {
		return err
	}
	all := summary{Pools: []poolSums{}}
	if len(o.Old) > 0 {
		all.PoolChanges, all.SiteChanges = []change{}, []change{}
	}
	for _, d := range devices {
		all.add(d)
	}
	out := json.NewEncoder(w)
	out.SetIndent("", "  ")
	return out.Encode(all)
}

func (s *summary) add(d *device) {
	index, byPool, v := d.whole.Device.Index, d.memory.ByPool(), d.verdict()
	for _, pool := range d.part.Pools {
		m := byPool[pool.ID]
		s.Pools = append(s.Pools, poolSums{
			pool.Pair(), index, pool.Name, pool.Asleep, m.Reserved(), m.Live(), m.Requested(),
			m.Bytes(snapshot.Idle), d.byPool[pool.ID].Stranded, m.Bytes(snapshot.Pending), m.Bytes(snapshot.Held), m.Bytes(snapshot.Scratch),
		})
	}
	s.Verdicts = append(s.Verdicts, verdictSummary{index, v.Headline, v.Cause, v.Request, v.Limit})
	if d.old == nil {
		return
	}
	for _, c := range d.poolChanges() {
		s.PoolChanges = append(s.PoolChanges, change{Device: index, Name: c.title, Live: c.now.Live - c.old.Live, Reserved: c.now.Reserved - c.old.Reserved})
	}
	for _, c := range d.siteChanges() {
		s.SiteChanges = append(s.SiteChanges, change{Device: index, Name: c.name, Live: c.bytes(), Estimated: c.estimated()})
	}
}
