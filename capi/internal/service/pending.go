//go:build linux

package service

import (
	"fmt"
	"os"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// These are the calls that the allocator does not have yet. Each is refused by name.

func notYet(what string) error { return fmt.Errorf("%w: %s", alloc.ErrUnsupported, what) }

type (
	graphPool struct{ *capture.Pool }
	place     struct{}
	pageFiles struct {
		Files        []*os.File
		Sizes        []int64
		Offset, Size int64
	}
)

func newGraphPool(a *alloc.Allocator, name string) (poolHandle, error) {
	p, err := capture.NewPool(a, name)
	return &graphPool{p}, err
}
func (*graphPool) Alloc(s alloc.Stream, size int64) (alloc.Buffer, error) {
	if capturing, _ := s.Capturing(); !capturing {
		return alloc.Buffer{}, notYet("allocating from a graph pool outside a capture")
	}
	return s.Alloc(size)
}
func (*graphPool) PlaceOf(alloc.Buffer) (place, error)       { return place{}, notYet("checkpoints") }
func (*graphPool) AllocAt(place) (alloc.Buffer, error)       { return alloc.Buffer{}, notYet("checkpoints") }
func (*graphPool) ReleaseInputs() error                      { return notYet("checkpoints") }
func exportPages(alloc.Buffer) (pageFiles, error)            { return pageFiles{}, notYet("sharing") }
func (*device) ImportPages(pageFiles) (*alloc.Import, error) { return nil, notYet("sharing") }
func (*device) AddPeer(cuda.Device) error                    { return notYet("late peer access") }
func (d *device) SnapshotOf(ids ...pools.ID) *snapshot.Snapshot {
	all, only := d.Snapshot(), &snapshot.Snapshot{}
	for _, id := range ids {
		one := all.Only(id)
		only.Pools, only.Segments = append(only.Pools, one.Pools...), append(only.Segments, one.Segments...)
	}
	return only
}
