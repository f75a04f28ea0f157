package core

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// Close waits for all work and gives everything back to the driver. If buffers were still
// live, it returns a snapshot from just before their release.
//
// If ctx ends while work is still queued, Close changes nothing. Releasing memory can also block, on
// other code's streams. If ctx ends at that stage, the releases go on in the background.
func (a *Allocator) Close(ctx context.Context) (*snapshot.Snapshot, error) {
	if err := fault.RequireContext(ctx); err != nil {
		return nil, err
	}
	if ctx.Done() == nil {
		return a.close()
	}
	for _, f := range a.heap.Device.Fences() {
		if f.Wait(ctx) != nil && ctx.Err() != nil { // close deals with any other error
			return nil, context.Cause(ctx)
		}
	}
	var leaks *snapshot.Snapshot
	done := make(chan error, 1)
	go func() {
		var err error
		leaks, err = a.close()
		done <- err
	}()
	select {
	case err := <-done:
		return leaks, err
	case <-ctx.Done():
		return nil, fmt.Errorf("gpumem: the allocator goes on closing in the background: %w", context.Cause(ctx))
	}
}

func (a *Allocator) close() (leaks *snapshot.Snapshot, err error) {
	a.heap.Inspect(func(st *heap.State) {
		if err = st.Shut(fault.ErrClosed); err == nil {
			leaks, err = a.dismantle(st)
		}
	})
	return leaks, err
}

func (a *Allocator) dismantle(st *heap.State) (leaks *snapshot.Snapshot, err error) {
	device, work := a.heap.Device, append(a.heap.AllWork(), st.PeerWork()...)
	defer device.Withdraw()
	st.Unlocked(func() {
		err = a.awaitWork(work)
		a.host.AwaitCallers()
	})
	st.AwaitCallers()
	releases := a.sleeper.Close(st)
	if stats := a.stats(st); stats.Live+stats.PinnedLive > 0 {
		leaks = a.beginSnapshot(st)()
	}
	st.RestartHistory(0)
	if err != nil {
		return leaks, fmt.Errorf("gpumem: memory stays reserved, since work may still be using it: %w", err)
	}
	device.Close()
	releases = append(releases, a.imports.Empty(st)...)
	for _, attached := range a.attachments {
		releases = append(releases, attached.Detach)
	}
	releases = append(releases, a.graphs.Empty(st)...)
	releases = append(releases, st.Empty()...)
	st.Unlocked(func() {
		device.UndoAll(releases)
		a.host.Close()
		a.heap.Leases.Close()
	})
	return leaks, errors.Join(device.Failure(), device.Disconnect())
}

// awaitWork returns nil once no work can touch memory any more.
func (a *Allocator) awaitWork(work timeline.Fences) error {
	device := a.heap.Device
	for _, f := range work {
		if f.Wait(context.Background()) == nil {
			continue
		}
		device.Undo(func() error {
			if f.Line.Retired() || f.Line.IsWhole() { // it has no handle
				return f.Wait(context.Background())
			}
			err := device.Driver.StreamSynchronize(f.Line.Raw)
			if f.Line.Adopted && errors.Is(err, cuda.ErrInvalidHandle) {
				return device.AwaitEveryStream() // its owner destroyed it before its release
			}
			return err
		})
		if err := device.Failure(); err != nil && !timeline.Sticky(err) {
			return err
		}
	}
	return nil
}
