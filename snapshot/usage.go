package snapshot

import "github.com/gpumem/gpumem/pools"

// Usage accounts for every reserved byte: Reserved is the sum of the fields from
// Live to Idle.
type Usage struct {
	Reserved int64
	// Live is what the buffers that are not freed asked for, and Padding what
	// rounding added to them.
	Live, Padding int64
	// Pending, Held and Scratch are the bytes in those states.
	Pending, Held, Scratch int64
	// Stranded is free, but shares a page or a plain segment with blocks in use, so
	// the driver cannot have it back. Idle is the rest of what is free.
	Stranded, Idle int64
	// Asleep is what the buffers of sleeping pools asked for. It is not reserved.
	Asleep int64
	// Spilled is the requested bytes of live buffers that lie in the host's memory. It is not part of Reserved
	// either.
	Spilled int64
}

// Plus returns the sum of two usages.
func (u Usage) Plus(v Usage) Usage {
	return Usage{
		u.Reserved + v.Reserved, u.Live + v.Live, u.Padding + v.Padding, u.Pending + v.Pending, u.Held + v.Held,
		u.Scratch + v.Scratch, u.Stranded + v.Stranded, u.Idle + v.Idle, u.Asleep + v.Asleep, u.Spilled + v.Spilled,
	}
}

// Usage returns the sum of UsageByPool.
func (s Selection) Usage() (total Usage) {
	for _, u := range s.UsageByPool() {
		total = total.Plus(u)
	}
	return total
}

// UsageByPool accounts for the selected memory of each pool that has any.
func (s Selection) UsageByPool() map[pools.ID]Usage {
	byPool := map[pools.ID]Usage{}
	for _, seg := range s.segments {
		if pool, _ := s.snap.FindPool(seg.Pool); seg.Kind == Spilled && !pool.Asleep {
			byPool[seg.Pool] = byPool[seg.Pool].Plus(Usage{Spilled: seg.requested()})
			continue
		}
		var in [Scratch + 1]int64
		var backed int64
		for b := range seg.Backed() {
			in[b.State] += b.Size
			if b.State == Live {
				backed += b.Requested
			}
		}
		byPool[seg.Pool] = byPool[seg.Pool].Plus(Usage{
			Reserved: seg.Reserved, Live: backed, Padding: in[Live] - backed, Pending: in[Pending], Held: in[Held],
			Scratch: in[Scratch], Idle: in[Idle], Asleep: seg.requested() - backed,
		})
	}
	for id, stranded := range s.searchObstacles().stranded {
		byPool[id] = byPool[id].Plus(Usage{Stranded: stranded, Idle: -stranded})
	}
	return byPool
}
