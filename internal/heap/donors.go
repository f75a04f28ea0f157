package heap

// Donors decides which caches give up idle memory. Its methods run under the heap's lock.
type Donors interface {
	// Sweep returns to the backings the idle memory whose work has finished. It passes over
	// one cache, whose lock the caller may hold. all is as in [State.SweepAll].
	Sweep(except *Cache, all bool)
	// Missed tells of a request that a cache could not serve alone.
	Missed(*Cache)
	// Neighbours returns the caches whose unfinished memory c may be able to take with no
	// wait. The slice is good until the next call.
	Neighbours(c *Cache, all bool) []*Cache
	// Take moves about size bytes from a neighbour to c, whose lock the caller holds.
	Take(c, donor *Cache, size int64) (took bool)
}

// Sweep returns to the backings the idle memory whose work has finished. It leaves busy
// caches their slack, and looks at only a few of them.
func (st *State) Sweep() { st.Donors.Sweep(nil, false) }

// SweepAll is Sweep that looks at every donor, and leaves no slack.
func (st *State) SweepAll() { st.Donors.Sweep(nil, true) }
