package heap

// Closing has three steps, between which the caller waits for the device and closes
// the allocator's other parts.

// Shut makes every later call fail with cause.
func (st *State) Shut(cause error) {
	st.heap.shut(cause)
	st.heap.Device.Alerts.Inc()
}

// AwaitCallers waits until no call is inside [State.Unlocked].
func (st *State) AwaitCallers() {
	for st.heap.outside > 0 {
		st.heap.returned.Wait()
	}
}

// Empty releases the pages and addresses, and forgets every pool. All work must have
// finished. It returns the releases that may wait for the device, which the caller
// makes without the lock.
func (st *State) Empty() (releases []func() error) {
	for _, p := range st.Pools {
		p.EachCache((*Cache).Close)
	}
	for _, annex := range st.Annexes {
		annex.Close()
	}
	st.Home.Close()
	st.releaseHome(st.Home.Range.Bindings(st.Home.Range.Backed))
	st.Home.Range.Close()
	for s := range st.Arenas.Index.All() {
		if s.Owner.Arena.Whole {
			st.IdlePlain = append(st.IdlePlain, s.Span)
		}
	}
	for _, span := range st.IdlePlain {
		releases = append(releases, func() error { return st.heap.Device.Driver.MemFree(span.Addr) })
	}
	st.Store.Close()
	st.Arenas.Index.Clear()
	clear(st.Pools)
	st.IdlePlain, st.donors = nil, donors{}
	return releases
}
