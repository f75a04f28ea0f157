package share

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
)

// AddPeer lets another device use all present and future memory of an allocator. After a failure
// the peer may have access to part of the memory, and the call can be tried again.
func AddPeer(peer cuda.Device, graphs *graph.Set, imports *Imports) error {
	h := imports.heap
	return h.Exclusive(func(st *heap.State) (err error) {
		if slices.Contains(h.Device.Access(), peer) {
			return nil
		}
		st.Unlocked(func() { err = h.Device.AdmitPeer(peer) }) // this may have to create the peer's context
		if err = cmp.Or(err, h.Err()); err == nil && !slices.Contains(h.Device.Access(), peer) {
			err = grant(st, peer, graphs, imports)
		}
		if err != nil {
			return fmt.Errorf("gpumem: add peer %d: %w", peer, err)
		}
		return nil
	})
}

// grant opens every mapping to a peer.
func grant(st *heap.State, peer cuda.Device, graphs *graph.Set, imports *Imports) error {
	device := st.Heap().Device
	return device.Do(func() error {
		err := st.HomeRange().Grant(peer)
		for _, g := range graphs.Describe(st) {
			if err == nil && g.Range != nil {
				err = g.Range.Grant(peer)
			}
		}
		for _, a := range st.Caches() {
			if err == nil && a.Role == heap.Elastic {
				err = a.Sparse.Grant(peer)
			}
		}
		for m := range imports.open {
			for addr, size := range runs(m.mappings) {
				if err == nil {
					err = device.Driver.MemSetAccess(addr, size, []cuda.Device{peer})
				}
			}
		}
		if err == nil {
			device.AddAccess(peer)
		}
		return err
	})
}
