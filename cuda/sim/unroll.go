package sim

import "github.com/gpumem/gpumem/cuda"

// An unrolling is one launch of a graph, laid out in the lanes of a stream.
type unrolling struct {
	driver *Driver
	stream *stream
	flags  cuda.InstantiateFlags
	now    moment
	steps  []step
}

// unroll returns the steps of a launch on s. The stream's later work follows them all.
func (d *Driver) unroll(s *stream, x *exec) []step {
	u := unrolling{driver: d, stream: s, flags: x.flags, now: d.tick(), steps: make([]step, 0, len(x.nodes)+1)}
	u.place(x.nodes, s.point().clock)
	for _, l := range s.branches {
		s.clock = l.seal(s.clock)
	}
	return u.steps
}

// place adds a graph's nodes after start, and returns the end of each.
func (u *unrolling) place(nodes []*node, start clock) []clock {
	starts, ends := make([]clock, len(nodes)), make([]clock, len(nodes))
	for i, n := range nodes {
		after := start
		for _, earlier := range n.follows {
			if earlier.data == cuda.EdgeFull {
				after = after.join(ends[earlier.from.index])
			} else {
				after = after.join(starts[earlier.from.index])
			}
		}
		starts[i] = after
		if n.child != nil {
			for _, end := range u.place(n.child.nodes, after) {
				after = after.join(end)
			}
			ends[i] = after
			continue
		}
		l := u.laneAfter(after)
		by := u.stream.newActor(n.task, l, after, u.now)
		by.inGraph = true
		if u.flags&cuda.InstantiateNodePriority != 0 {
			by.priority = n.priority
		}
		u.steps = append(u.steps, step{n.task, by})
		ends[i] = l.seal(after)
		for _, earlier := range n.follows {
			if earlier.overlap {
				ends[i] = ends[i].join(ends[earlier.from.index])
			}
		}
	}
	return ends
}

// laneAfter returns a lane whose work all precedes c, so that joining it adds no order.
func (u *unrolling) laneAfter(c clock) *lane {
	s := u.stream
	precedes := func(l *lane) bool { return l.last == nil || l.last.seen != 0 || c.includes(l.last) }
	if precedes(s.lane) {
		return s.lane
	}
	for _, l := range s.branches {
		if precedes(l) {
			return l
		}
	}
	l := u.driver.newLane()
	s.branches = append(s.branches, l)
	return l
}
