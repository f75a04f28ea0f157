package heap

import (
	"time"
)

// An open capture holds the buffers that other streams free, until its next call into the allocator
// shows that it does not use them. A grace is the time that a demand waits for that call. It is
// bounded, since the call never comes if the demand is made by the capture's own goroutine.
type grace struct{ end time.Time }

// await pauses briefly if the demand could fit once the held bytes are let go, and reports
// whether it paused.
func (g *grace) await(st *State, d Demand, only *Pool, held int64) (waited bool, err error) {
	const nap = time.Millisecond
	if held == 0 {
		return false, nil
	}
	if g.end.IsZero() {
		g.end = time.Now().Add(st.patience)
	}
	if all, _ := withinReach(st, d, only); d.Size > all+held || !time.Now().Before(g.end) {
		return false, nil
	}
	return true, st.pause(d, nil, nap) // poll, since a capture lets go during a cache hit, which wakes nobody
}

// heldDuringCapture returns the freed bytes that are held, or 0 if no open capture could let any go.
func heldDuringCapture(st *State) (bytes int64) {
	if h := st.heap; !h.Device.Watched() || !h.Captures.MayLetGo() {
		return 0
	}
	st.index.each(func(c *Cache) {
		_, held := c.Parked()
		bytes += held
	})
	return bytes
}
